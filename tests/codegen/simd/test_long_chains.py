"""Long sums and running totals stay accurate, and only combiners that commute are reordered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib import _hlo
from support.gpu_targets import UNCHECKED
from support.pass_checks import nodes_of

import hlow
from hlow.hlo import ops
from hlow.hlo.combiners import can_reorder
from hlow.passes.expand import expand

TARGETS = ["cpu", "cpu:x86-64", UNCHECKED]


def lowered(function, *arguments):
    return hlow.parse(jax.jit(function).lower(*arguments).as_text())


def run(function, target, *arguments):
    return jax.tree.map(np.asarray, hlow.compile(lowered(function, *arguments), target)(*arguments))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("dims", "axis"), [((1_000_003,), 0), ((70_001, 19), 0), ((3, 20_011, 2), 1), ((140, 9001), 1)], ids=str
)
def test_a_running_sum_of_equal_terms(dims, axis, reverse, target):
    x = np.full(dims, 0.1, np.float32)
    want = np.cumsum(x, axis, np.float64)
    got = run(lambda x: lax.cumsum(x, axis, reverse), target, x)
    np.testing.assert_allclose(got, np.flip(want, axis) if reverse else want, rtol=3e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dims", [(100_003,), (20_001, 9)], ids=str)
def test_other_running_totals(dims, target):
    x = np.random.default_rng(0).uniform(0, 2e-7, dims).astype(np.float32)
    logs, products = run(lambda x: (lax.cumlogsumexp(x), lax.cumprod(1 + x)), target, x)
    np.testing.assert_allclose(logs, np.logaddexp.accumulate(x.astype(np.float64)), atol=1e-5)
    np.testing.assert_allclose(products, np.cumprod(1 + x, 0, np.float64), rtol=2e-7)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dims", [(3_000_001,), (200_001, 5)], ids=str)
def test_a_sum_of_equal_terms(dims, target):
    x = np.full(dims, 0.1, np.float32)
    np.testing.assert_allclose(run(lambda x: x.sum(0), target, x), x.sum(0, np.float64), rtol=3e-6)


@pytest.mark.parametrize(("dtype", "start"), [(jnp.bfloat16, 0), (np.float32, 8)])
def test_two_sums_in_one_reduce(dtype, start):
    def both(x):
        return lax.reduce((x, 2 * x), (dtype(start),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), [0])

    x = np.full(1 << 20, 0.1, dtype)
    total = x.astype(np.float64).sum()
    np.testing.assert_allclose(np.float64(run(both, "cpu", x)), [start + total, start + 2 * total], rtol=3e-6)


@pytest.mark.parametrize("target", [*TARGETS, "reference"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_total_keeps_its_terms_in_order(reverse, target):
    """The combiner keeps the first term that is not zero."""
    x = np.where(np.arange(300) % 7 == 3, np.arange(300), 0).astype(np.float32)
    padding = [(0, 299) if reverse else (299, 0)]

    def first(x):
        return lax.reduce_window(x, 0.0, lambda a, b: jnp.where(a != 0, a, b), [300], [1], padding)

    windows = [x[n:] if reverse else x[: n + 1] for n in range(300)]
    assert run(first, target, x).tolist() == [next(filter(None, window), 0) for window in windows]


@pytest.mark.parametrize("target", [*TARGETS, "reference"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("dims", "axis"), [((64,), 0), ((300_000,), 0), ((70, 200), 1), ((500, 33), 0)], ids=str
)
def test_argmax_and_argmin_find_the_first_nan(dims, axis, dtype, target):
    rng = np.random.default_rng(1)
    x = rng.integers(-3, 4, dims).astype(dtype)
    x[rng.random(dims) < 4 / dims[axis]] = np.nan
    got = run(lambda x: (jnp.argmax(x, axis), jnp.argmin(x, axis)), target, x)
    np.testing.assert_array_equal(got, (x.argmax(axis), x.argmin(axis)))


def keeping(wins):
    def combine(left, right):
        return jax.tree.map(lambda a, b: lax.select(wins(*left, *right), a, b), left, right)

    return lambda x: lax.reduce(
        (x, lax.iota(np.int32, len(x))), (x.dtype.type(-9), np.int32(0)), combine, [0]
    )


@pytest.mark.parametrize(
    ("function", "dtype", "is_reordered"),
    [
        (jnp.argmax, np.float32, True),
        (jnp.argmin, np.int8, True),
        (jnp.argmax, np.bool_, True),
        (keeping(lambda x, i, y, j: (x > y) | ((x == y) & (i > j))), np.int32, True),
        (keeping(lambda x, i, y, j: x > y), np.int32, False),  # Ties go to the right.
        (keeping(lambda x, i, y, j: (x > y) | ((x == y) & (i < j))), np.float32, True),
        (keeping(lambda x, i, y, j: ~(x <= y) | ((x == y) & (i < j))), np.float32, False),  # NaNs go left.
        (keeping(lambda x, i, y, j: (x > y) | (i > j)), np.int32, False),
        (keeping(lambda x, i, y, j: (x > y + 1) | ((x == y) & (i < j))), np.int32, False),
    ],
)
def test_only_a_combiner_that_commutes_is_reordered(function, dtype, is_reordered):
    x = np.random.default_rng(2).integers(0, 5, 999).astype(dtype)
    if dtype is np.float32:
        x[[100, 601]] = np.nan
    module = expand(lowered(function, x))
    assert all(map(can_reorder, nodes_of(module, ops.REDUCE))) == is_reordered
    np.testing.assert_array_equal(run(function, "cpu", x), jax.jit(function)(x))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("is_associative", [False, True])
def test_a_scan_is_regrouped_only_if_it_says_that_it_may_be(is_associative, reverse):
    text = f"""HloModule m
    step {{
      x = f32[2] parameter(0)
      carry = f32[2] parameter(1)
      s = f32[2] add(x, carry)
      ROOT t = (f32[2], f32[2]) tuple(s, s)
    }}
    ENTRY e {{
      x = f32[2,100000] parameter(0)
      start = f32[2] constant({{0, 3}})
      ROOT r = (f32[2,100000], f32[2]) scan(x, start), dimensions={{1}}, num_carries=1, to_apply=step,
        is_associative={str(is_associative).lower()}, is_reverse={str(reverse).lower()}
    }}"""
    x = np.full((2, 100_000), 0.1, np.float32)
    terms = np.concatenate([np.float32([[0], [3]]), x], 1)
    want = np.cumsum(terms, 1, np.float64 if is_associative else np.float32)[:, 1:]
    for source in (text, _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()):
        totals, last = hlow.compile(source)(x)
        np.testing.assert_allclose(totals, want[:, ::-1] if reverse else want, rtol=3e-6)
        np.testing.assert_allclose(last, want[:, -1], rtol=3e-6)


@pytest.mark.parametrize("target", TARGETS)
def test_an_argmax_that_a_nan_resets_gives_what_it_would_in_order(target):
    def combine(left, right):  # as TensorFlow's
        (x, i), (y, j) = left, right
        return lax.select(x >= y, x, y), lax.select(x == y, lax.min(i, j), lax.select(x >= y, i, j))

    def argmax(x):
        places = lax.broadcasted_iota(np.int32, x.shape, 1)
        return lax.reduce((x, places), (np.float32(-np.inf), np.int32(0)), combine, [1])

    x = np.random.default_rng(3).integers(0, 90, (7, 300)).astype(np.float32)
    x[1, 0] = x[2, -1] = x[3, [5, 250]] = x[4] = x[5, 9] = np.nan
    x[5, 10:] = x[6] = -np.inf
    starts = [0, 1, 299, 251, 299, 10, 0]
    places = [start + row[start:].argmax() for row, start in zip(x, starts)]
    np.testing.assert_array_equal(run(argmax, target, x), (x[range(7), places], places))
    assert all(map(can_reorder, nodes_of(expand(lowered(argmax, x)), ops.REDUCE)))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_running_product_stays_zero_after_a_zero(dtype):
    x = np.full((20_000, 16), 2, dtype)
    x[0] = 0
    assert not run(lax.cumprod, "cpu", x).any()
