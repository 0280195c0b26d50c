"""Index arithmetic against brute force. A wrong bound here would let a kernel drop a test that it needs."""

import random

import numpy as np
import pytest

from hlow.nests import index as ix
from hlow.nests.index import Quotient, Var


def value_of(index, values):
    total = index.offset
    for atom, factor in index.terms.items():
        term = value_of(atom.dividend, values) // atom.divisor if isinstance(atom, Quotient) else values[atom]
        assert atom.low <= np.min(term) and np.max(term) <= atom.high
        total = total + factor * term
    return total


def every_point(variables):
    return dict(zip(variables, np.indices([variable.extent for variable in variables])))


def random_index(rng, points, depth):
    """An index, and its value at every point by Python's own arithmetic."""
    if not depth:
        variable = rng.choice(list(points))
        return ix.of(variable), points[variable]
    x, xs = random_index(rng, points, depth - 1)
    y, ys = random_index(rng, points, rng.randrange(depth))
    n, divisor = rng.randint(-9, 9), rng.choice([1, 2, 3, 4, 6, 8, 12])
    return rng.choice(
        [
            lambda: (x + y, xs + ys),
            lambda: (x - y, xs - ys),
            lambda: (x * divisor + y, xs * divisor + ys),
            lambda: (x + n, xs + n),
            lambda: (n - x, n - xs),
            lambda: (x * n, xs * n),
            lambda: (x // divisor, xs // divisor),
            lambda: (x % divisor, xs % divisor),
        ]
    )()


def samples(seed):
    rng = random.Random(seed)
    for _ in range(300):
        points = every_point([Var(rng.choice([1, 2, 3, 4, 6, 8, 13])) for _ in range(3)])
        yield rng, points, *random_index(rng, points, rng.randint(1, 6))


@pytest.mark.parametrize("seed", range(8))
def test_values_bounds_strides_and_tests_hold_at_every_point(seed):
    for _, points, index, expected in samples(seed):
        assert np.all(value_of(index, points) == expected), index
        assert index.low <= expected.min() and expected.max() <= index.high, index
        assert np.all((value_of(ix.simplest_test(index), points) < 0) == (expected < 0)), index
        for axis, variable in enumerate(points):
            if (stride := index.stride(variable)) is not None:
                assert np.all(np.diff(expected, axis=axis) == stride), index


@pytest.mark.parametrize("seed", range(4))
def test_substituting_is_evaluating_at_another_point(seed):
    for rng, points, index, _ in samples(seed):
        variable = rng.choice(list(points))
        inner, values = random_index(rng, points, 2)
        moved = index.substitute({variable: inner % variable.extent})
        expected = value_of(index, {**points, variable: values % variable.extent})
        assert np.all(value_of(moved, points) == expected), index
        assert moved.low <= np.min(expected) and np.max(expected) <= moved.high, index


@pytest.mark.parametrize("rows, columns", [(2, 2), (6, 4), (7, 9)])
def test_taking_an_index_apart_and_putting_it_together_cancels(rows, columns):
    flat, row, column = ix.of(Var(rows * columns)), ix.of(Var(rows)), ix.of(Var(columns))
    assert flat // columns * columns + flat % columns == flat
    assert ((row * columns + column) // columns, (row * columns + column) % columns) == (row, column)
