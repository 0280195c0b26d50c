"""f32 products on bf16 units: their errors against float64, and where they are chosen."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX512, ZEN_5, Decisions, array

import hlow
from hlow.hlo import ops

AMX = replace(AVX512, chip="sapphirerapids", features=AVX512.features | {"amx-tile", "amx-bf16"})
ROUNDED, SPLIT = ["factors rounded to bf16"], ["3 products of bf16 parts"]
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((192, 256), np.float32), RNG.standard_normal((256, 256), np.float32)


def assert_error_below(got, fraction):
    """Of the sum of the terms' sizes."""
    error = abs(got - X.astype(float) @ W) / (abs(X) @ abs(W))
    assert fraction / 200 < error.max() < fraction


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    "precision, machine, rewrites, fraction",
    [("default", ZEN_5, ROUNDED, 2**-7), ("high", AMX, SPLIT, 2**-14)],
)
def test_the_error(relaxed, is_constant, precision, machine, rewrites, fraction):
    def function(x, w):
        return jnp.dot(x, W if is_constant else w, precision=precision)

    got, used = relaxed(function, X, W, machine=machine)
    assert used == rewrites
    assert_error_below(got, fraction)


def test_three_products_keep_an_infinity(relaxed):
    x = X.copy()
    x[0, 0], x[1, 0] = np.inf, np.nan
    got, used = relaxed(partial(jnp.dot, precision="high"), x, W, machine=AMX)
    assert used == SPLIT and np.isfinite(got[2:]).all() and np.isnan(got[1]).all()
    np.testing.assert_array_equal(got[0], np.inf * W[0])


@pytest.mark.parametrize(
    "rows, precision, dtype, machine",
    [
        (192, "default", np.float32, AVX512),  # no unit
        (192, "high", np.float32, ZEN_5),  # twice as quick is not enough for three
        (192, "highest", np.float32, AMX),
        (192, ("default", "highest"), np.float32, AMX),
        (192, lax.DotAlgorithmPreset.F32_F32_F32, np.float32, AMX),
        (192, "default", jnp.bfloat16, ZEN_5),  # there already
        (1, "default", np.float32, AMX),
        (8, "default", np.float32, ZEN_5),  # rounding the weights takes longer than multiplying
    ],
)
def test_what_is_left_alone(rows, precision, dtype, machine):
    arguments = array(rows, 256, dtype=dtype), array(256, 256, dtype=dtype)
    function = partial(lax.dot, precision=precision)
    assert not Decisions(function, *arguments, machine=machine, relaxed=True).relaxations


def test_constant_weights_are_rounded_once_and_activations_once_a_call():
    decisions = Decisions(lambda x: x @ W, X, machine=ZEN_5, relaxed=True)
    assert [shape.partition("[")[0] for shape in decisions.constants] == ["bf16"]
    (matmul,) = (each for each in decisions.strategies if hasattr(each, "left"))
    assert matmul.matmul.unit.instruction == "vdpbf16ps"
    assert matmul.left.copy is None and matmul.right.copy is None


def test_a_strided_convolution(relaxed):
    image, taps = (
        RNG.standard_normal((1, 32, 15, 15), np.float32),
        RNG.standard_normal((64, 32, 3, 3), np.float32),
    )
    got, used = relaxed(lambda x: lax.conv(x, taps, (2, 2), "VALID"), image, machine=ZEN_5)
    windows = np.lib.stride_tricks.sliding_window_view(image.astype(float), (3, 3), (2, 3))[:, :, ::2, ::2]
    exact, sizes = (np.einsum("nihwab,oiab->nohw", f(windows), f(taps)) for f in (np.asarray, abs))
    assert used == ROUNDED and (abs(got - exact) <= 2**-7 * sizes).all()


def _gradient_of_filter(x, w):
    return jax.grad(lambda w: (lax.conv(x, w, (1, 1), "SAME", precision="highest") ** 2).sum())(w)


def _ragged(x, w):
    return lax.ragged_dot(x, w, jnp.array([30, 34]), precision="highest")


@pytest.mark.parametrize(
    "function, shapes",
    [
        (partial(jnp.einsum, "abk,kcd->dbca", precision="highest"), [(8, 32, 64), (64, 8, 32)]),
        (_gradient_of_filter, [(2, 32, 16, 16), (32, 32, 3, 3)]),
        (
            partial(lax.conv_transpose, strides=(2, 2), padding="SAME", precision="highest"),
            [(1, 9, 9, 32), (3, 3, 32, 32)],
        ),
        (_ragged, [(64, 128), (2, 128, 128)]),
    ],
)
def test_a_precision_outlasts_every_pass(function, shapes):
    lowered = jax.jit(function).trace(*(array(*dims) for dims in shapes)).lower(lowering_platforms=("tpu",))
    module = Decisions(lowered.as_text(), machine=ZEN_5, relaxed=True).module
    precisions = {node.attrs["precision"] for node in module.nodes if node.op in (ops.DOT, ops.CONVOLUTION)}
    assert precisions == {("highest", "highest")}


def test_a_precision_outlasts_padding():
    from hlow.passes.padding import pad_to_bounds

    (side,) = jax.export.symbolic_shape("side", constraints=["side <= 16"])
    exported = jax.export.export(jax.jit(_gradient_of_filter))(array(2, 8, side, side), array(8, 8, 3, 3))
    module, _ = pad_to_bounds(hlow.parse(exported))
    assert {node.attrs["precision"] for node in module.nodes if node.op is ops.DOT} == {
        ("highest", "highest")
    }
