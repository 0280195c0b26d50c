"""Kernels for AMX, on its model and on the host's own unit if it has one. Most run between guard pages."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import amx
from support.cpu_targets import compile_for
from support.guard_pages import run_guarded
from support.random_contractions import random_convolution, random_einsum, random_use, whole

import hlow
from hlow.compiler.varying.bounds import bounded
from hlow.hlo import dtypes
from hlow.hlo.iteration import CONTRACTIONS
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.pipeline import run_passes
from hlow.target import cpu

PAIRS = [("bf16", "bf16"), ("s8", "s8"), ("u8", "s8"), ("f16", "f16"), ("s8", "u8"), ("u8", "u8")]


@pytest.fixture(params=["model", "chip"] if cpu.host().has("amx-tile") else ["model"])
def machine(request):
    if request.param == "chip":
        yield cpu.host()
    else:
        with amx.modelled() as modelled:
            yield modelled


def factor(rng, shape, name):
    """Any order of a sum of these is exact."""
    dtype = dtypes.BY_NAME[name]
    if dtype.is_float:
        return rng.integers(-15, 16, shape).astype(dtype.numpy)
    return rng.integers(np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max, shape, dtype.numpy, True)


def widened(product):
    return lambda *xs: product(*(jnp.astype(x, np.int32 if x.dtype.kind in "iu" else np.float32) for x in xs))


def assert_takes_tiles(module, machine):
    nodes = [x for each in run_passes(module, machine).computations for x in each.nodes]
    products = [x for x in nodes if x.op in CONTRACTIONS]
    lacks_unit = not machine.has("amx-fp16") and products[0].operands[0].dtype is not dtypes.BF16
    assert all(unit_of(x, machine).tile_side for x in products) or lacks_unit and products[0].dtype.is_float


def guarded(function, machine, *arguments):
    module = hlow.parse(jax.jit(function).lower(*arguments).as_text())
    assert_takes_tiles(module, machine)
    (first,), (last,) = (run_guarded(module, machine, arguments, at_end) for at_end in (False, True))
    np.testing.assert_array_equal(first, last)
    return last


def exact(spec, x, w):
    return np.einsum(spec, x.astype(np.float64), w.astype(np.float64), optimize=True)


SHAPES = [(64, 128, 64), (37, 133, 23), (100, 1000, 77), (17, 2500, 48), (33, 96, 300), (129, 66, 12)]
LAYOUTS = ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "constant"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dots_with_every_kind_of_tail(machine, shape, layout):
    number = SHAPES.index(shape) + LAYOUTS.index(layout)
    rng, sizes = np.random.default_rng(number), dict(zip("mkn", shape))
    spec = LAYOUTS[0] if layout == "constant" else layout
    x, w = (
        factor(rng, [sizes[d] for d in term], name)
        for term, name in zip((spec[:2], spec[3:5]), PAIRS[number % 6])
    )
    product = widened(lambda x, w: jnp.einsum(spec, x, w))
    got = (
        guarded(lambda x: product(x, w), machine, x)
        if layout == "constant"
        else guarded(product, machine, x, w)
    )
    np.testing.assert_array_equal(got, exact(spec, x, w))


@pytest.mark.parametrize("name", ["bf16", "f16"])
def test_sums_round_as_f32_does(machine, name):
    x, w = np.random.default_rng(0).random((2, 40, 1400)).astype(dtypes.BY_NAME[name].numpy)
    got = guarded(widened(lambda x, w: x @ w.T), machine, x, w)
    np.testing.assert_allclose(got, exact("mk,nk->mn", x, w), rtol=8 * 2.0**-23)


def test_an_infinity_or_a_nan_reaches_only_its_own_sums(machine):
    x, w = np.ones((45, 70), jnp.bfloat16), np.ones((70, 41), jnp.bfloat16)
    x[3, 69], x[44, 0], w[68, 40], w[0, 15] = np.inf, np.nan, np.inf, np.nan
    expected = (x.astype(np.float64)[:, :, None] * w.astype(np.float64)).sum(1)
    np.testing.assert_array_equal(guarded(widened(jnp.dot), machine, x, w), expected)


@pytest.mark.parametrize(
    "name, side, channels, features, taps, stride, layout",
    [
        ("bf16", 14, 64, 64, 3, 1, "constant"),
        ("s8", 35, 32, 40, 3, 1, "HWIO"),
        ("bf16", 7, 160, 96, 3, 1, "constant"),
        ("bf16", 19, 21, 33, 3, 2, "HWIO"),
        ("u8", 20, 128, 48, 3, 1, "OIHW"),
        ("bf16", 12, 100, 32, 3, 1, "OIHW"),
        ("s8", 18, 72, 64, 1, 2, "constant"),
    ],
)
def test_convolutions(machine, name, side, channels, features, taps, stride, layout):
    rng, order = np.random.default_rng(side), "OIHW" if layout == "OIHW" else "HWIO"
    x, w = factor(rng, (2, side, side, channels), name), factor(rng, (taps, taps, channels, features), name)
    padding, numbers = [(taps // 2, taps // 2)] * 2, ("NHWC", order, "NHWC")
    convolve = widened(
        lambda x, w: lax.conv_general_dilated(x, w, (stride, stride), padding, None, None, numbers)
    )
    stored = w.transpose(3, 2, 0, 1).copy() if layout == "OIHW" else w
    got = (
        guarded(lambda x: convolve(x, w), machine, x)
        if layout == "constant"
        else guarded(convolve, machine, x, stored)
    )
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), *padding, (0, 0)]), (taps, taps), (1, 2)
    )
    np.testing.assert_array_equal(got, exact("nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], w))


@pytest.mark.parametrize("sizes", [{"b": 1, "t": 1}, {"b": 3, "t": 37}, {"b": 2, "t": 90}], ids=str)
def test_rows_columns_and_depth_that_vary(machine, sizes):
    rng = np.random.default_rng(0)
    w = whole(rng, (64, 64), jnp.bfloat16)

    def attend(x):
        keys = widened(jnp.dot)(x, w).astype(x.dtype)
        scores = widened(lambda x, keys: jnp.einsum("btd,bsd->bts", x, keys))(x, keys)
        return widened(jnp.matmul)(jnp.sign(scores).astype(x.dtype), x)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 64"), jnp.bfloat16)
    module = bounded(hlow.parse(jax.export.export(jax.jit(attend))(spec)), {"b": 3, "t": 100})
    x = whole(rng, (sizes["b"], sizes["t"], 64), jnp.bfloat16)
    (got,) = run_guarded(module, machine, [x], True, sizes)
    scores = exact("btd,bsd->bts", x, exact("btd,de->bte", x, w))
    np.testing.assert_array_equal(got, exact("bts,bsd->btd", np.sign(scores), x))
    assert machine is cpu.host() or amx.counter("products").value


@pytest.mark.parametrize("rows, depth, columns", [(200, 1400, 330), (24, 20000, 24), (600, 4096, 64)])
def test_bits_depend_on_neither_threads_nor_cores(machine, rows, depth, columns):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in ((rows, depth), (depth, columns)))
    lowered = jax.jit(widened(jnp.dot)).lower(x, w)
    few, many = (compile_for(replace(machine, cores=n), lowered, threads=n // 2)(x, w) for n in (2, 32))
    np.testing.assert_array_equal(few, many)
    np.testing.assert_allclose(few, exact("mk,kn->mn", x, w), atol=4 * 2.0**-23 * depth)


def check_random_contraction(machine, seed):
    rng = np.random.default_rng(seed)
    product, shapes = (random_einsum if seed % 4 else random_convolution)(rng)
    names = PAIRS[rng.integers(len(PAIRS))]
    x, w = (
        abs(whole(rng, shape, int)).astype(dtypes.BY_NAME[name].numpy) for shape, name in zip(shapes, names)
    )
    function, arguments = random_use(rng, widened(product), x, w)
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    got = run_guarded(hlow.parse(lowered.as_text()), machine, arguments, seed % 2 == 0)
    for ours, theirs in zip(got, jax.tree.leaves(lowered.compile()(*arguments)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("seed", range(12))
def test_random_contractions(machine, seed):
    check_random_contraction(machine, seed)


@pytest.mark.parametrize("left, right", PAIRS)
def test_a_nest_that_takes_no_tiles_multiplies_their_words_in_vectors(left, right):
    rng = np.random.default_rng(0)
    x, w = factor(rng, (20, 70), left), factor(rng, (70, 40), right)
    with amx.modelled() as machine, mock.patch("hlow.schedule.simd.launches.tile_product", return_value=None):
        np.testing.assert_array_equal(guarded(widened(jnp.dot), machine, x, w), exact("mk,kn->mn", x, w))
    assert amx.counter("products").value == 0


def test_even_tiles_are_shaped_once_for_many_panels_and_no_product_is_wasted():
    x, w = np.ones((64, 256), np.int8), np.ones((256, 128), np.int8)
    with amx.modelled() as machine:
        compile_for(machine, jax.jit(widened(jnp.dot)).lower(x, w))(x, w)
    assert amx.counter("configurations").value == 1
    assert amx.counter("products").value == 64 * 256 * 128 / (16 * 64 * 16)
