"""XLA's `scaled-dot`, and the composite that JAX writes for it, against NumPy in float64."""

import jax
import numpy as np
import pytest
from jaxlib import _hlo
from support.oracle import assert_close, assert_identical, run_xla

import hlow
from hlow.hlo import dtypes


def program(*shapes, result="f32[2,3,5]"):
    parameters = "".join(f"  p{n} = {shape} parameter({n})\n" for n, shape in enumerate(shapes))
    operands = ", ".join(f"p{n}" for n in range(len(shapes)))
    dims = "lhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_batch_dims={0}, rhs_contracting_dims={1}"
    return f"HloModule m\nENTRY e {{\n{parameters}  ROOT r = {result} scaled-dot({operands}), {dims}\n}}"


def samples(module):
    """Every type holds these values, and bf16 their products."""
    rng = np.random.default_rng(0)
    choices = [[-6, -1.5, -0.5, 0, 1, 3]] * 2 + [[0.5, 1, 2, 4]] * 2
    return [
        rng.choice(each, p.dims).astype(p.dtype.numpy) for each, p in zip(choices, module.entry.parameters)
    ]


def scaled(x, scales):
    if not scales.shape:
        return x.astype(float)
    return x.astype(float) * np.kron(scales.astype(float), np.ones(np.floor_divide(x.shape, scales.shape)))


@pytest.mark.parametrize(
    "shapes",
    [
        ("f8e4m3fn[2,3,64]", "f8e5m2[2,64,5]", "f8e8m0fnu[2,3,2]", "f8e8m0fnu[2,2,5]"),
        ("f4e2m1fn[2,3,64]", "f4e2m1fn[2,64,5]", "f8e4m3fn[2,3,4]", "f8e4m3fn[2,4,5]"),
        ("bf16[2,3,64]", "f4e2m1fn[2,64,5]", "bf16[]", "f8e8m0fnu[2,2,5]"),
        ("f8e4m3fn[2,3,64]", "f16[2,64,5]", "f32[1,1,8]", "bf16[2,2,1]"),
    ],
    ids=["mxfp8", "nvfp4", "weights only", "wide scales"],
)
def test_text_and_protos(shapes):
    text = program(*shapes)
    module = hlow.parse(text)
    a, b, a_scales, b_scales = arguments = samples(module)
    want = (scaled(a, a_scales) @ scaled(b, b_scales)).astype(np.float32)
    assert_identical(hlow.compile(text)(*arguments), want)
    assert_identical(
        hlow.compile(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())(*arguments), want
    )
    assert_identical(run_xla(module, arguments), want)


def test_jax_scaled_dot():
    def product(a, b, a_scales, b_scales):
        dims = ((2,), (1,)), ((0,), (0,))
        return jax.lax.scaled_dot(a, b, lhs_scale=a_scales, rhs_scale=b_scales, dimension_numbers=dims)

    shapes = "f8e4m3fn[2,3,64]", "f4e2m1fn[2,64,5]", "f8e8m0fnu[2,3,2]", "f8e8m0fnu[2,2,5]"
    a, b, a_scales, b_scales = arguments = samples(hlow.parse(program(*shapes)))
    want = (scaled(a, a_scales) @ scaled(b, b_scales)).astype(dtypes.BF16.numpy)
    assert_close(hlow.jit(product)(*arguments), want, tolerance=0)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (["f8e8m0fnu[2,3,3]", "bf16[]"], r"left scales, f8e8m0fnu\[2,3,3\], must divide"),
        (["bf16[]", "f8e8m0fnu[2,2]"], "right scales"),
        (["f8e8m0fnu[2,3,0]", "bf16[]"], "left scales"),
        (["c64[2,3,2]", "bf16[]"], "cannot have scales of type c64"),
        (["bf16[]"], "takes 4 arrays"),
    ],
)
def test_malformed_scales(scales, message):
    with pytest.raises(hlow.HlowError, match=rf":\d+:\d+: .*{message}"):
        hlow.parse(program("f8e4m3fn[2,3,64]", "f8e4m3fn[2,64,5]", *scales))
