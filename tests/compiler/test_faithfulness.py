"""Kinds of fault that other compilers have had, each with an answer from NumPy or worked by hand."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.oracle import assert_identical

import hlow


def compiled(function, *arguments):
    return hlow.compile(jax.jit(function, keep_unused=True).lower(*arguments))(*arguments)


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


@pytest.mark.parametrize(
    "rule", [lambda v: 0 * v, lambda v: v + 0, lambda v: v - v, lambda v: v / v, lambda v: (v + 1) - 1]
)
def test_identities_of_real_numbers_are_not_applied(rule):
    x = np.float32([np.inf, np.nan, -0.0, 1e-10, -7, -np.inf])
    with np.errstate(all="ignore"):
        want = rule(x)
    got = compiled(rule, x)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_a_product_is_rounded_before_it_is_added_to():
    x = np.full(100, 1 + 2.0**-12, np.float32)
    assert not compiled(lambda x, square: x * x - square, x, x * x).any()


def test_narrow_floats_round_after_every_op():
    big, small = np.array([[512.0], [1.0]], ml_dtypes.bfloat16)
    assert compiled(lambda a, b: (a + b) - a, big, small) == 0


def test_subnormals_survive_arithmetic_beside_a_contraction():
    x = np.full((64, 64), 2.0**-140, np.float32)
    _, doubled = compiled(lambda x, w: (w @ w, (w @ w) * 0 + (x + x)), x, integers(64, 64))
    assert (doubled == np.float32(2.0**-139)).all()


@pytest.mark.parametrize(
    "shape, axis",
    [((4_000_000,), 0), ((2_000_000, 2), 0), ((3, 1_500_000), 1), ((900, 40), 0), ((300, 301, 33), (0, 1))],
)
def test_long_sums_do_not_drift(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(compiled(lambda x: x.sum(axis), x), x.sum(axis, float), rtol=2e-6)


def test_long_dot_products_do_not_drift():
    x = np.full((16, 400_000), 0.1, np.float32)
    np.testing.assert_allclose(compiled(lambda x: x @ x.T, x), 400_000 * float(x[0, 0]) ** 2, rtol=2e-5)


@pytest.mark.parametrize("length", [9, 5000])
@pytest.mark.parametrize("shift", [-3, 3])
def test_an_update_reads_the_values_from_before_it(length, shift):
    source, target = (slice(3, None), slice(-3))[:: 1 if shift < 0 else -1]
    want = x = integers(length, 4)
    for _ in range(21):
        want, before = want.copy(), want
        want[target] = before[source] - 1
    assert_identical(
        compiled(lambda x: lax.fori_loop(0, 21, lambda _, v: v.at[target].set(v[source] - 1), x), x), want
    )


@pytest.mark.parametrize("start", [-(2**31), -1, 7, 8, 2**31 - 1])
def test_every_dynamic_index_is_clamped(start):
    x, at = integers(10, 3), int(np.clip(start, 0, 7))
    options = {"allow_negative_indices": False}
    window, patched = compiled(
        lambda x, i: (
            lax.dynamic_slice(x, (i, 0), (3, 3), **options),
            lax.dynamic_update_slice(x, jnp.full((3, 3), 50.0), (i, 0), **options),
        ),
        x,
        np.int32(start),
    )
    assert_identical(window, x[at : at + 3])
    assert_identical(patched, np.concatenate([x[:at], np.full((3, 3), np.float32(50)), x[at + 3 :]]))


def test_scatter_drops_what_is_out_of_range():
    rows = np.int32([2, 99, 2, 2**31 - 1, -(2**31), 0])
    got = compiled(lambda rows: jnp.zeros((3, 40)).at[rows].add(1), rows)
    assert_identical(got, np.float32([1, 0, 2])[:, None].repeat(40, 1))


def test_the_later_of_two_overlapping_windows_wins():
    numbers = lax.ScatterDimensionNumbers((0,), (), (0,))
    columns = np.float32([[1, 10], [2, 20], [3, 30]])
    got = compiled(lambda at, x: lax.scatter(jnp.zeros(5), at, x, numbers), np.int32([[0], [1]]), columns)
    assert_identical(got, np.float32([1, 10, 20, 30, 0]))


@pytest.mark.parametrize("size", [3, 5, 6, 7, 12])
def test_lanes_beyond_the_end_stay_out_of_a_sum_of_quotients(size):
    x = np.arange(1, size + 1, dtype=np.float32)
    assert compiled(lambda x, y: (x / y).sum(), 2 * x, x) == 2 * size


def test_floor_division_of_mixed_signs():
    x, y = np.int32([-7, 7, -7, 7, -(2**31) + 1, 0]), np.int32([2, -2, -2, 2, 10, -5])
    assert_identical(compiled(lambda x, y: (x // y, x % y, x // 4), x, y), (x // y, x % y, x // 4))


def test_values_with_two_readers_are_not_recomputed_without_end():
    def shuffle(x, xp=jnp):
        for _ in range(80):
            x = xp.maximum(xp.roll(x, 1) - 1, x[::-1] - 2)
        return x

    x = integers(50)
    assert_identical(compiled(shuffle, x), shuffle(x, np))


def test_indices_past_two_to_the_31():
    def far_sum(x):
        position = lax.broadcasted_iota(jnp.uint32, (2**16 + 3, 2**15), 0)
        return jnp.where(position >= 2**16, x, 0).reshape(-1)[2**31 - 5 :].sum()

    assert compiled(far_sum, np.int32(1)) == 3 * 2**15


def test_loops_and_branches_inside_a_short_loop():
    def steps_to_one(total, start):
        def step(state):
            n, count = state
            return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        count = lax.while_loop(lambda state: state[0] > 1, step, (start, 0))[1]
        return lax.switch(start - 2, [lambda: total, lambda: -total, lambda: total + count]), count

    total, counts = compiled(lambda x: lax.scan(steps_to_one, 0, x), np.int32([27, 1, 3, 6, 2, 7]))
    assert list(counts) == [111, 0, 7, 8, 1, 16] and total == -111 + 8 + 16


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.int8, ml_dtypes.bfloat16])
@pytest.mark.parametrize("count", [700, 40_003])
def test_long_scatters_of_single_elements(dtype, count):
    rng = np.random.default_rng(count)
    x, updates = integers(30, 11).astype(dtype), integers(count, seed=1).astype(dtype)
    rows, columns = rng.integers(0, 33, count, np.int32), rng.integers(0, 11, count, np.int32)
    last, largest = compiled(
        lambda x, i, j, u: (x.at[i, j].set(-u), x.at[i, j].max(u)), x, rows, columns, updates
    )
    fits, want_last, want_largest = rows < 30, x.copy(), x.copy()
    for i, j, update in zip(rows[fits], columns[fits], updates[fits]):
        want_last[i, j], want_largest[i, j] = -update, max(want_largest[i, j], update)
    np.testing.assert_array_equal(last, want_last)
    np.testing.assert_array_equal(largest, want_largest)
