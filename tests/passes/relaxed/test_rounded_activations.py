"""Integer weights with activations rounded to 8 bits: what is recognised, the errors, and the decisions."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import AVX512, ZEN_5, Decisions, array

import hlow
from hlow.hlo import build, dtypes
from hlow.hlo.ir import Computation
from hlow.passes.relaxed.dequantisations import dequantisation_of
from hlow.reference import evaluate

VNNI = replace(AVX512, features=AVX512.features | {"avx512vnni"})
ROWS, DEPTH, COLUMNS = 96, 256, 192
RNG = np.random.default_rng(0)
# Each row has a size of its own, and a few elements are far larger than the rest.
X = (RNG.standard_t(3, (ROWS, DEPTH)) * 10.0 ** RNG.integers(-6, 6, (ROWS, 1))).astype(np.float32)


def codes(dtype, *dims):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, dims, dtype, endpoint=True)


def scales(*dims, dtype=np.float32):
    return RNG.uniform(-1, 1, dims).astype(dtype)


def wide(x):
    return x.astype(np.float32)


def nibbles(xp, packed, scale):
    unpacked = xp.concatenate([packed & 15, packed >> 4], axis=-1).astype(np.int8) - 8
    return (wide(unpacked) * wide(scale)).reshape(COLUMNS, DEPTH).T


def words(xp, packed, scale, zero):
    unpacked = ((packed[:, None] >> np.arange(0, 32, 4, np.int32)[:, None]) & 15).reshape(-1, 64, COLUMNS)
    return (scale * wide(unpacked - zero.astype(np.int32))).reshape(DEPTH, COLUMNS)


GROUPS = COLUMNS, DEPTH // 32
# The weights as [depth, columns], what they are made from, and the size of a group.
FORMATS = {
    "plain": (lambda xp, c: wide(c), [codes(np.int8, DEPTH, COLUMNS)], DEPTH),
    "by tensor": (lambda xp, c: (wide(c) - 128) / 50, [codes(np.uint8, DEPTH, COLUMNS)], DEPTH),
    "by channel": (
        lambda xp, c, s, z: (wide(c.astype(np.int32) - z) * s).T,
        [codes(np.uint8, COLUMNS, DEPTH), scales(COLUMNS, 1), codes(np.uint8, COLUMNS, 1)],
        DEPTH,
    ),
    "repeated scales": (
        lambda xp, c, s: -(xp.repeat(s, 128, 0) * wide(c)),
        [codes(np.int8, DEPTH, COLUMNS), scales(2, COLUMNS)],
        128,
    ),
    "with minima": (
        lambda xp, c, s, m: (m - wide(c) * s).reshape(COLUMNS, DEPTH).T,
        [codes(np.uint8, *GROUPS, 32), scales(*GROUPS, 1), scales(*GROUPS, 1)],
        32,
    ),
    "nibbles": (nibbles, [codes(np.uint8, *GROUPS, 16), scales(*GROUPS, 1, dtype=np.float16)], 32),
    "words": (
        words,
        [codes(np.int32, DEPTH // 8, COLUMNS), scales(4, 1, COLUMNS), codes(np.uint8, 4, 1, COLUMNS) & 15],
        64,
    ),
}


def assert_within_half_a_step(got, x, weights, group):
    steps = abs(x.astype(float)).reshape(len(x), -1, group).max(-1).repeat(group, 1) / 127
    assert (abs(got - x.astype(float) @ weights) <= 0.501 * steps @ abs(weights)).all()
    # Errors of either sign mostly cancel, and a bias would not.
    assert (abs(got - x.astype(float) @ weights) <= 2 * np.sqrt(steps**2 @ weights.astype(float) ** 2)).all()


def rewrite(group):
    how = "by row" if group == DEPTH else f"in groups of {group}"
    return [f"activations rounded to int8 {how}, for integer weights"]


@pytest.mark.parametrize("name", FORMATS)
def test_each_spelling(relaxed, name):
    decode, stored, group = FORMATS[name]
    got, used = relaxed(lambda x, *stored: x @ decode(jnp, *stored), X, *stored, machine=VNNI)
    assert used == rewrite(group)
    assert_within_half_a_step(got, X, decode(np, *stored), group)


def test_weights_on_the_left_of_a_batch_with_two_axes_of_depth(relaxed):
    c, s, z = codes(np.int8, 4, 2, COLUMNS, 64), scales(4, 2, COLUMNS, 1), scales(4, 2, 1, 1)
    x = X.reshape(2, 6, 8, 4, 64)
    got, used = relaxed(lambda x, c: jnp.einsum("gbnk,bijgk->bnij", c * s + z, x), x, c, machine=VNNI)
    assert used == rewrite(64)
    for b, weights in enumerate((c * s + z).transpose(1, 0, 3, 2).reshape(2, DEPTH, COLUMNS)):
        assert_within_half_a_step(got[b].reshape(COLUMNS, -1).T, x[b].reshape(-1, DEPTH), weights, 64)


@pytest.mark.parametrize("name", ["by channel", "nibbles"])
def test_rows_that_are_zero_or_not_finite(relaxed, name):
    (decode, stored, group), x = FORMATS[name], X.copy()
    x[0], x[1, 40], x[2, 40], x[3], x[4, :32] = 0, np.nan, -np.inf, np.inf, 0
    got, used = relaxed(lambda x, *stored: x @ decode(jnp, *stored), x, *stored, machine=VNNI)
    assert used and (got[0] == 0).all() and not np.isfinite(got[1:4]).any()
    assert_within_half_a_step(got[4:], x[4:], decode(np, *stored), group)


@pytest.mark.parametrize("name", ["by channel", "with minima", "nibbles", "words"])
def test_neither_codes_nor_partial_sums_are_stored(name):
    decode, stored, _ = FORMATS[name]
    decisions = Decisions(lambda x, *stored: x @ decode(jnp, *stored), X, *stored, machine=VNNI, relaxed=True)
    assert "vpdpbusd" in {
        each.matmul.unit.instruction for each in decisions.strategies if hasattr(each, "left")
    }
    made = [leaf for run in decisions.runs for leaf in build.arrays_of(run.node)]
    assert max(x.array.size for x in made) <= ROWS * DEPTH


@pytest.mark.parametrize("name", ["by channel", "with minima"])
def test_constant_codes_are_packed_at_compile_time(name):
    decode, (c, *others), _ = FORMATS[name]
    decisions = Decisions(
        lambda x, *others: x @ decode(jnp, jnp.asarray(c), *others), X, *others, machine=VNNI, relaxed=True
    )
    (matmul,) = (x for x in decisions.strategies if hasattr(x, "left") and not x.matmul.unit.is_float)
    assert matmul.right.packed_at is None


@pytest.mark.parametrize(
    "function, rows, dtype",
    [
        (lambda x, c, s: x @ (c * s[:1]), 1, np.int8),
        (lambda x, c, s: x @ (c * s), ROWS, np.int8),  # a scale for each weight
        (lambda x, c, s: x @ (c * s[:1]), ROWS, np.int16),
        (lambda x, c, s: x @ wide(c - 3), ROWS, np.int32),
        (lambda x, c, s: x @ jnp.square(wide(c)), ROWS, np.int8),
        (lambda x, c, s: x @ (s[:1] / c), ROWS, np.int8),
        (lambda x, c, s: jnp.dot(x, wide(c), precision="high"), ROWS, np.int8),
        (lambda x, c, s: X @ wide(c), ROWS, np.int8),
    ],
)
def test_what_is_left_alone(function, rows, dtype):
    arguments = array(rows, DEPTH), array(DEPTH, COLUMNS, dtype=dtype), array(DEPTH, COLUMNS)
    assert not Decisions(function, *arguments, machine=VNNI, relaxed=True).relaxations


def test_a_sum_that_could_overflow_is_left_alone():
    arguments = array(32, 1 << 17), array(1 << 17, 256, dtype=np.uint8)
    assert not Decisions(lambda x, c: x @ wide(c), *arguments, machine=VNNI, relaxed=True).relaxations


def test_whole_rows_beat_a_bf16_unit():
    decode, stored, group = FORMATS["by channel"]
    decisions = Decisions(
        lambda x, *stored: x @ decode(jnp, *stored), X, *stored, machine=ZEN_5, relaxed=True
    )
    assert decisions.relaxations == rewrite(group)


def test_rows_that_vary():
    (decode, stored, group), (rows,) = FORMATS["by channel"], jax.export.symbolic_shape("rows")
    function = jax.jit(lambda x, *stored: x @ decode(jnp, *stored))
    executable = hlow.compile(jax.export.export(function)(array(rows, DEPTH), *stored), relaxed=True)
    for count in (1, 37, ROWS):
        assert_within_half_a_step(executable(X[:count], *stored), X[:count], decode(np, *stored), group)


def random_view(rng, x):
    axis = int(rng.integers(x.rank))
    match rng.integers(5):
        case 0:
            return build.transpose(x, rng.permutation(x.rank).tolist())
        case 1:
            start = int(rng.integers(x.dims[axis]))
            return build.slice_along(x, axis, start, x.dims[axis], int(rng.choice([1, 1, 2])))
        case 2:
            return build.concatenate([x, x], axis)
    dims, left = [], x.array.size
    for _ in range(rng.integers(3)):
        dims.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
        left //= dims[-1]
    return build.reshape(x, (*dims, left))


def test_random_views_keep_the_value_and_claim_only_true_runs():
    longest = 0
    for seed in range(400):
        rng = np.random.default_rng(seed)
        dims = rng.choice([2, 3, 4, 6], 3).tolist()
        axes = [axis for axis in range(3) if rng.random() < 0.5]
        integers = build.convert(build.constant(rng.integers(-9, 9, dims), dtypes.S8), dtypes.F32)
        sizes = [dims[axis] for axis in axes]
        scale = build.constant(1 + rng.permutation(int(np.prod(sizes))).reshape(sizes), dtypes.F32)
        x = build.instruction("multiply", integers, build.broadcast(scale, dims, axes))
        for _ in range(rng.integers(1, 3)):
            x = random_view(rng, x)
        found = dequantisation_of(x)
        value, integers, scale = evaluate(Computation("c", [], build.tuple_([x, *found[:2]])), [])
        np.testing.assert_array_equal(value, integers * scale)
        for axis in range(x.rank):
            runs = np.moveaxis(scale, axis, -1).reshape(-1, found.run(axis))
            assert (runs == runs[:, :1]).all(), seed
            longest = max(longest, found.run(axis))
    assert longest > 36
