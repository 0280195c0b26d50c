"""Dots and convolutions on the CPU, against XLA."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.cpu_targets import MACHINES, compile_for
from support.guard_pages import run_guarded
from support.oracle import assert_identical
from support.random_contractions import random_convolution, random_einsum, random_use, whole

import hlow


def check(seed):
    rng = np.random.default_rng(seed)
    product, shapes = (random_einsum if seed % 2 else random_convolution)(rng)
    dtype = rng.choice([np.float32] * 4 + [np.float64] + [np.int32] * (seed % 2))
    function, arguments = random_use(rng, product, *(whole(rng, shape, dtype) for shape in shapes))
    with jax.enable_x64():
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
        want = [np.asarray(x) + 0 for x in jax.tree.leaves(lowered.compile()(*arguments))]
    got = compile_for(MACHINES[seed // 2 % len(MACHINES)], hlow.parse(lowered))(*arguments)
    assert_identical([x + 0 for x in jax.tree.leaves(got)], want)


@pytest.mark.parametrize(
    "types", [(np.int8, np.int8), (np.uint8, np.int8), (np.int16, np.int16), (np.uint16, np.int8)]
)
@pytest.mark.parametrize("depth", [3, 64, 601])
def test_narrow_integers_over_their_whole_range(types, depth):
    rng = np.random.default_rng(depth)
    x, w = (
        rng.integers(np.iinfo(t).min, np.iinfo(t).max, s, t, True)
        for t, s in zip(types, [(50, depth), (depth, 37)])
    )
    x[0], w[:, 0] = np.iinfo(x.dtype).min, np.iinfo(w.dtype).min
    lowered = jax.jit(lambda x, w: x.astype(np.int32) @ w.astype(np.int32)).lower(x, w)
    for machine in MACHINES[:2]:
        assert_identical(
            compile_for(machine, hlow.parse(lowered))(x, w), (x.astype(int) @ w).astype(np.int32)
        )


@pytest.mark.parametrize("seed", range(8))
def test_large_images_are_padded_tile_by_tile(seed):
    rng = np.random.default_rng(seed)
    shape, strides = (
        [(5, 61, 47, 33), (1, 150, 171, 16), (40, 30, 1, 400), (2, 12, 700, 24)][seed % 4],
        (1 + seed % 3, 1),
    )
    x, w = (
        whole(rng, shape, np.float32),
        whole(rng, (2 + seed % 2, min(shape[2], 3), shape[3], 20 + seed), np.float32),
    )
    padding = [(seed % 3, 1), (2, 2) if shape[2] > 1 or seed % 2 else (0, 4)]

    def convolve(x, w):
        return jnp.maximum(
            lax.conv_general_dilated(x, w, strides, padding, None, None, ("NHWC", "HWIO", "NHWC")), 0
        )

    lowered = jax.jit(convolve).lower(x, w)
    module, machine = hlow.parse(lowered), MACHINES[seed // 2]
    assert_identical(run_guarded(module, machine, [x, w], at_end=seed % 2), lowered.compile()(x, w))
    assert compile_for(machine, module, threads=1).memory.temp_bytes < x.nbytes


@pytest.mark.parametrize("images", [5, 6, 10, 20])
@pytest.mark.parametrize("l2_bytes", [1 << 19, 2 << 20])
def test_tiles_fit_the_cache_when_images_divide_unevenly_among_cores(images, l2_bytes):
    x, w = np.zeros((images, 56, 56, 33), np.float32), np.zeros((3, 3, 33, 20), np.float32)
    layout = "NHWC", "HWIO", "NHWC"
    convolve = jax.jit(lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout) + 1)
    machine = replace(MACHINES[1], l2_bytes=l2_bytes, cores=2)
    assert compile_for(machine, hlow.parse(convolve.lower(x, w)), threads=1).memory.temp_bytes < l2_bytes


@pytest.mark.parametrize("seed", range(72))
def test_random_contractions(seed):
    check(seed)


@pytest.mark.parametrize("rows", [2, 9, 33, 56])
@pytest.mark.parametrize("machine", range(len(MACHINES)))
def test_a_few_rows_stream_past_a_large_factor(rows, machine):
    rng = np.random.default_rng(rows)
    x, w = whole(rng, (rows, 701), np.float32), whole(rng, (701, 1000 + rows), np.float32)
    module = hlow.parse(jax.jit(jnp.matmul).lower(x, w))
    (got,) = run_guarded(module, MACHINES[machine], [x, w], at_end=rows % 2)
    assert_identical(got + 0, (x.astype(np.float64) @ w).astype(np.float32) + 0)


@pytest.mark.parametrize(
    "size, taps, dilation, padding",
    [
        ((20, 17), (2, 2), (2, 2), [(1, 1), (1, 1)]),
        ((20, 17), (4, 3), (2, 2), [(2, 2), (1, 2)]),
        ((9, 7), (10, 4), (5, 4), [(0, 3), (13, 0)]),
        ((9, 7), (5, 8), (5, 4), [(4, 11), (2, 7)]),
        ((150,), (40,), (20,), [(29, 29)]),
    ],
)
def test_transposed_convolutions(size, taps, dilation, padding):
    rng = np.random.default_rng(0)
    x, w = whole(rng, (3, 24, *size), np.float32), whole(rng, (19, 24, *taps), np.float32)
    spread = jax.jit(lambda x, w: lax.conv_general_dilated(x, w, [1] * len(size), padding, dilation))
    assert_identical(hlow.compile(spread.lower(x, w))(x, w) + 0, np.asarray(spread(x, w)) + 0)


@pytest.mark.parametrize(
    "layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")], ids=["channels last", "planes"]
)
@pytest.mark.parametrize(
    "inputs, outputs, groups, stride",
    [(3, 3, 1, 1), (3, 3, 3, 1), (9, 2, 1, 1), (20, 20, 20, 2), (40, 36, 2, 2), (32, 32, 8, 1)],
)
def test_few_and_grouped_features_with_their_gradients(layout, inputs, outputs, groups, stride):
    rng = np.random.default_rng(inputs)
    sizes = {"N": 5, "C": inputs, "H": 13, "W": 37}, {"O": outputs, "I": inputs // groups, "H": 3, "W": 2}
    x, w = (whole(rng, [size[axis] for axis in order], np.float32) for size, order in zip(sizes, layout))

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (stride, stride), "SAME", None, None, layout, groups)

    def with_gradients(x, w):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(jnp.sign(y))

    lowered = jax.jit(with_gradients).lower(x, w)
    got = run_guarded(hlow.parse(lowered), MACHINES[outputs % 4], [x, w], at_end=stride % 2)
    assert_identical([each + 0 for each in got], [np.asarray(each) + 0 for each in lowered.compile()(x, w)])


def test_a_grouped_convolution_runs_in_register_tiles(tmp_path):
    x, w = np.ones((2, 9, 9, 64), np.float32), np.ones((3, 3, 32, 64), np.float32)
    grouped = jax.jit(
        lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"), 2)
    )
    assert (hlow.compile(grouped.lower(x, w), dump=tmp_path)(x, w) == 288).all()
    assert "call @matmul" in next(tmp_path.rglob("*kernels.txt")).read_text()
