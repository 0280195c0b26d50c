"""Tiles and prefetches where loops stop at run-time sizes."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from support.decisions import AVX512

import hlow
from hlow.backends.cpu.build import lower
from hlow.compiler.varying.bounds import bounded
from hlow.hlo import sizes
from hlow.passes.padding import pad_to_bounds
from hlow.passes.pipeline import run_passes


def exported(function, *shapes):
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(x), np.float32) for x in shapes]
    return jax.export.export(jax.jit(function))(*specs)


def first_launch(program, bounds, machine=AVX512):
    module = pad_to_bounds(bounded(hlow.parse(program), bounds), limits_loops=True).module
    return lower(run_passes(module, machine), machine).plan.kernels[0].schedule.launches[0]


def layer_and_its_total(x, w):
    y = jax.nn.relu(x @ w)
    return y, y.sum(0)


def test_a_callers_rows_are_fetched_ahead_by_their_real_length():
    launch = first_launch(exported(jax.nn.softmax, "n, m"), {"n": 8192, "m": 8192})
    assert [str(each.ahead) for nest in launch.nests for each in nest.prefetches] == ["m", "0"]


@pytest.mark.parametrize("cores", [1, 2, 16])
def test_a_short_sum_after_a_matmul_has_two_tiles_whatever_the_cores(cores):
    program = exported(layer_and_its_total, "n, 256", "256, 64")
    tiling = first_launch(program, {"n": 512}, replace(AVX512, cores=cores)).tiles_that_run
    (n,) = sizes.symbols_in(tiling.extents)
    assert tiling.summed == (0,)
    assert [sizes.substitute(tiling.sizes[0], {n: rows}) for rows in (3, 40, 64)] == [12, 24, 36]


def test_a_sum_in_halves_adds_each_row_once():
    run = hlow.compile(exported(layer_and_its_total, "n, 256", "256, 64"))
    rng = np.random.default_rng(0)
    for rows in 512, 1, 12, 13, 40, 64, 67, 131, 300:
        x, w = rng.normal(size=(rows, 256)).astype("f"), rng.normal(size=(256, 64)).astype("f")
        np.testing.assert_allclose(run(x, w)[1], np.maximum(x.astype("d") @ w, 0).sum(0), 1e-4, 1e-4)


@pytest.mark.parametrize("threads", [2, 3])
def test_tiles_that_are_claimed_in_batches_each_run(threads):
    run = hlow.compile(exported(jax.nn.softmax, "n, m"), threads=threads)
    for rows in 4099, 1031, 129:
        x = np.random.default_rng(rows).normal(size=(rows, 600))
        np.testing.assert_allclose(run(x.astype("f")), np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)
