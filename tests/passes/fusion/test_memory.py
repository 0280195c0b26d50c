"""Fusion keeps large temporaries few and short-lived."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import AVX512, Decisions, array

import hlow

MIB = 1 << 20


def compiled(function, *arguments):
    return hlow.compile(jax.jit(function).lower(*arguments))(*arguments)


def test_histograms_work_out_their_own_indices():
    def pairs(*columns):
        return [jnp.bincount(a.astype(np.int32) * 12 + b, length=144) for a in columns for b in columns]

    columns = np.random.default_rng(0).integers(0, 12, (3, 500_000), np.uint8)
    assert Decisions(pairs, *columns, machine=AVX512).plan.arena_bytes < MIB / 10
    want = [np.bincount(a * 12 + b, minlength=144) for a in columns for b in columns]
    np.testing.assert_array_equal(compiled(pairs, *columns), want)


def test_siblings_do_not_all_wait_to_be_read():
    def medians(x):
        return sum(jnp.sort(jnp.sin(x * n))[len(x) // 2] for n in range(1, 25)), x[0]

    assert Decisions(medians, array(MIB), machine=AVX512).plan.arena_bytes <= 10 * 4 * MIB


def laplacian(u):
    return u[1:-1, 2:] + u[1:-1, :-2] + u[2:, 1:-1] + u[:-2, 1:-1] - 4 * u[1:-1, 1:-1]


@pytest.mark.parametrize("side, is_stored", [(100, True), (800, False)])
def test_a_stencil_is_recomputed_once_it_leaves_the_cache(side, is_stored):
    gradient = jax.grad(lambda u: (laplacian(u) ** 2).sum())
    u = np.random.default_rng(0).integers(-9, 9, (side, side)).astype(np.float32)
    assert bool(Decisions(gradient, u, machine=AVX512).plan.arena_bytes) == is_stored
    np.testing.assert_array_equal(compiled(gradient, u), laplacian(np.pad(2 * laplacian(u), 2)))


def test_scores_are_not_stored_for_having_joined_the_projections():
    def layer(x, weights):
        q, k, v = (jnp.einsum("btd,dhe->bthe", jnp.tanh(x), w) for w in weights)
        return jax.nn.dot_product_attention(q, k, v)

    decisions = Decisions(layer, array(16, 128, 96), [array(96, 12, 8)] * 3, machine=AVX512)
    assert decisions.plan.arena_bytes < 16 * 12 * 128 * 128 * 4 / 3


def test_a_sum_over_batch_and_sequence_is_cut_along_both():
    def step(x, w):
        y = x @ w
        return (y - y.max(-1, keepdims=True)).sum((0, 1))

    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, dims).astype(np.float32) for dims in [(3, 1001, 32), (32, 256)])
    tiling = Decisions(step, x, w, machine=AVX512).runs[0].schedule.launches[0].tiling
    assert tiling.summed == (0, 1)
    np.testing.assert_array_equal(compiled(step, x, w), step(x, w))
