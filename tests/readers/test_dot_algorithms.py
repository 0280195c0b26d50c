"""A dot's algorithm, in every form of input, against the specification in float64 and against XLA."""

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jaxlib import _hlo

import hlow
from hlow.hlo import ops

PRESETS = lax.DotAlgorithmPreset
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((5, 40), np.float32), RNG.standard_normal((40, 7), np.float32)


def through(dtype):
    return lambda x: x.astype(dtype).astype(np.float64)


def tf32(x):
    """Eleven significant bits, with ties to even."""
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


WHOLE, BF16, F16 = through(np.float64), through(ml_dtypes.bfloat16), through(np.float16)
# HLO's name: StableHLO's types and number of products, and what is left of a factor.
ALGORITHMS = {
    "dot_any_f8_any_f8_f32": ("f8E5M2", "f32", 1, through(ml_dtypes.float8_e5m2)),
    "dot_any_f8_any_f8_f32_fast_accum": ("f8E5M2", "f32", 1, through(ml_dtypes.float8_e5m2)),
    "dot_f16_f16_f16": ("f16", "f16", 1, F16),
    "dot_f16_f16_f32": ("f16", "f32", 1, F16),
    "dot_bf16_bf16_bf16": ("bf16", "bf16", 1, BF16),
    "dot_bf16_bf16_f32": ("bf16", "f32", 1, BF16),
    "dot_bf16_bf16_f32_x3": ("bf16", "f32", 3, WHOLE),
    "dot_bf16_bf16_f32_x6": ("bf16", "f32", 6, WHOLE),
    "dot_bf16_bf16_f32_x9": ("bf16", "f32", 9, WHOLE),
    "dot_tf32_tf32_f32": ("tf32", "f32", 1, tf32),
    "dot_tf32_tf32_f32_x3": ("tf32", "f32", 3, WHOLE),
    "dot_f32_f32_f32": ("f32", "f32", 1, WHOLE),
    "dot_f64_f64_f64": ("f64", "f64", 1, WHOLE),
}


def hlo(name, element="f32"):
    return f"""HloModule m
ENTRY main {{
  x = {element}[5,40] parameter(0)
  y = {element}[40,7] parameter(1)
  ROOT d = {element}[5,7] dot(x, y), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, algorithm={name}
}}"""


def proto(name):
    return _hlo.hlo_module_from_text(hlo(name)).as_serialized_hlo_module_proto()


def stablehlo(name):
    factor, total, products, _ = ALGORITHMS[name]
    return f"""func.func @main(%x: tensor<5x40xf32>, %y: tensor<40x7xf32>) -> tensor<5x7xf32> {{
  %0 = stablehlo.dot_general %x, %y, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT],
    algorithm = <lhs_precision_type = {factor}, rhs_precision_type = {factor}, accumulation_type = {total},
    lhs_component_count = 1, rhs_component_count = 1, num_primitive_operations = {products},
    allow_imprecise_accumulation = false> : (tensor<5x40xf32>, tensor<40x7xf32>) -> tensor<5x7xf32>
  return %0 : tensor<5x7xf32>
}}"""


def assert_is_product(got, x, y):
    """As near as a sum in f32 comes."""
    assert (abs(got - x @ y) <= 2.0**-21 * (abs(x) @ abs(y))).all()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_factors_are_rounded_to_the_stated_type(name):
    rounded = ALGORITHMS[name][-1]
    for form in (hlo, proto, stablehlo):
        assert_is_product(hlow.compile(form(name), "reference")(X, Y), rounded(X), rounded(Y))
    assert_is_product(hlow.compile(hlo(name))(X, Y), rounded(X), rounded(Y))


def test_a_sum_in_f64_keeps_what_f32_would_lose():
    x, y = np.zeros((5, 40), np.float32), np.ones((40, 7), np.float32)
    x[:, 0], x[:, 1:-1], x[:, -1] = 2.0**30, 1, -(2.0**30)
    assert (hlow.compile(stablehlo("dot_f64_f64_f64"))(x, y) == 38).all()


def test_the_parts_of_complex_factors_are_rounded():
    x, y = (X + 1j * X[::-1]).astype(np.complex64), (Y + 1j * Y[::-1]).astype(np.complex64)
    got = hlow.compile(hlo("dot_bf16_bf16_f32", "c64"))(x, y)
    assert_is_product(got, *(BF16(z.real) + 1j * BF16(z.imag) for z in (x, y)))


@pytest.mark.parametrize(
    "preset",
    ["F16_F16_F16", "BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "F32_F32_F32", "F64_F64_F64"],
)
def test_the_presets_that_xla_takes_on_a_cpu(preset):
    def function(x, y):
        return lax.dot(x, y, precision=PRESETS[preset])

    # XLA's CPU does not round f32 factors to bf16, so these have no more bits.
    x, y = (BF16(z).astype(np.float32) if preset == "BF16_BF16_F32" else z for z in (X, Y))
    tolerance = 2.0**-10 if preset == "F16_F16_F16" else 2.0**-20
    difference = abs(hlow.jit(function)(x, y) - np.asarray(jax.jit(function)(x, y)))
    assert (difference <= tolerance * (abs(x) @ abs(y))).all()


def test_an_algorithm_outlasts_varying_sizes_and_a_saved_file(tmp_path):
    (rows,) = jax.export.symbolic_shape("rows")
    function = jax.jit(lambda x, y: lax.dot(x, y, precision=PRESETS.BF16_BF16_F32))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct((rows, 40), np.float32), Y)
    hlow.compile(exported).save(tmp_path / "m.hlow")
    for target in ("cpu", "reference"):
        assert_is_product(hlow.load(tmp_path / "m.hlow", target)(X[:3], Y), BF16(X[:3]), BF16(Y))


@pytest.mark.parametrize("form", [hlo, proto, stablehlo])
def test_relaxed_numerics_must_leave_it_alone(form):
    (dot,) = (node for node in hlow.parse(form("dot_f32_f32_f32")).nodes if node.op is ops.DOT)
    assert dot.attrs["precision"] == ("highest", "highest")


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        (
            "lhs_precision_type = bf16",
            "lhs_precision_type = i8",
            "lhs_precision_type must be a float, not i8",
        ),
        ("accumulation_type = f32,", "", "lacks accumulation_type"),
        ("rhs_component_count = 1", "rhs_component_count = 0", "rhs_component_count must be a positive"),
        ("operations = 1", "operations = 5", "no algorithm of 5 primitive operations"),
        ("accumulation = false", "accumulation = 2", "must be true or false"),
        ("[DEFAULT, DEFAULT]", "[HIGH, DEFAULT]", "the precision must be DEFAULT"),
    ],
)
def test_a_malformed_algorithm_is_refused(old, new, complaint):
    with pytest.raises(hlow.HlowError, match=complaint):
        hlow.parse(stablehlo("dot_bf16_bf16_f32").replace(old, new))


def test_an_unknown_name_or_number_is_refused():
    with pytest.raises(hlow.HlowError, match=r"(?s):5.*unknown algorithm dot_f9"):
        hlow.parse(hlo("dot_f9"))
    with pytest.raises(hlow.HlowError, match="%d in main: unknown algorithm 99"):
        hlow.parse(proto("dot_bf16_bf16_f32_x9").replace(b"\x00\x00\x10\x0d", b"\x00\x00\x10\x63"))


GROUPS = np.int32([2, 3])
# The instruction, and its result from the rounded factors.
LARGER_OPS = {
    "ragged rows": (
        """g = f32[2,40,7] broadcast(y), dimensions={1,2}
        ROOT d = f32[5,7] ragged-dot(x, g, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={1},
        lhs_ragged_dims={0}, rhs_group_dims={0}""",
        lambda x, y: x @ y,
    ),
    "ragged sum": (
        """ROOT d = f32[2,5,7] ragged-dot(x, y, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={0},
        lhs_ragged_dims={1}""",
        lambda x, y: np.stack([x[:, :2] @ y[:2], x[:, 2:5] @ y[2:5]]),
    ),
    "scaled": (
        """s = f32[1,2] constant({{2, 2}}) none = f32[] constant(1)
        ROOT d = f32[5,7] scaled-dot(x, y, s, none), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
        lambda x, y: 2 * x @ y,
    ),
}


@pytest.mark.parametrize("name", LARGER_OPS)
def test_ragged_and_scaled_dots_have_algorithms_too(name):
    instruction, expected = LARGER_OPS[name]
    text = f"""HloModule m
    ENTRY main {{
      x = f32[5,40] parameter(0) y = f32[40,7] parameter(1) sizes = s32[2] parameter(2)
      {instruction}, algorithm=dot_bf16_bf16_f32
    }}"""
    np.testing.assert_allclose(hlow.compile(text)(X, Y, GROUPS), expected(BF16(X), BF16(Y)), atol=1e-5)
    with pytest.raises(hlow.HlowError, match="unknown algorithm"):
        hlow.parse(text.replace("dot_bf16", "dot_f9"))
