"""Symbolic sizes: their arithmetic against Python's, their ranges, their text, and solving for them."""

import itertools
import operator

import numpy as np
import pytest

import hlow
from hlow.hlo import dtypes, sizes, symbolic
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import NeedsFixedSize

A, B = sizes.symbol("a", 1, 6), sizes.symbol("b", 0, 7)
_STEPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.maximum, max),
    (sizes.minimum, min),
    (lambda x, y: x // sizes.maximum(y, 1), lambda x, y: x // max(y, 1)),
    (lambda x, y: x % sizes.maximum(y, 1), lambda x, y: x % max(y, 1)),
]


@pytest.mark.parametrize("seed", range(20))
def test_random_formulas_have_their_values_and_stay_in_their_ranges(seed):
    rng, points = np.random.default_rng(seed), list(itertools.product(range(1, 7), range(8)))
    for _ in range(10):
        pool = [(A, [a for a, _ in points]), (B, [b for _, b in points])]
        pool += [(n, [n] * len(points)) for n in rng.integers(-3, 9, 2).tolist()]
        for _ in range(5):
            (x, xs), (y, ys) = (pool[n] for n in rng.integers(len(pool), size=2))
            on_sizes, on_numbers = _STEPS[rng.integers(len(_STEPS))]
            size, expected = on_sizes(x, y), list(map(on_numbers, xs, ys))
            symbols = sizes.symbols_in([A, B])
            assert [sizes.substitute(size, dict(zip(symbols, point))) for point in points] == expected
            assert sizes.least(size) <= min(expected) and max(expected) <= sizes.greatest(size)
            pool.append((size, expected))


def test_equal_sizes_have_one_spelling():
    assert (
        (A * B + A) // (B + 1) == A and (A - 3) // 2 + 1 == (A - 1) // 2 and (A // 2 + 1) // 2 == (A + 2) // 4
    )
    assert A - A == 0 and type(A - A) is int and 2 * A % 2 == 0


def test_only_what_the_ranges_decide_is_answered():
    assert A * B >= B and A // 2 <= A and bool(A)
    for needs_a_number in (
        int,
        float,
        range,
        np.zeros,
        bool,
        lambda x: x > 3,
        lambda x: x / 2,
        lambda x: 0.5 * x,
    ):
        with pytest.raises(NeedsFixedSize):
            needs_a_number(B)


TEXT = """HloModule m, symbols={n:1..8}, sizes={"n","2*n+1"}

ENTRY %main {
  %x = f32[$0] parameter(0)
  %zero = f32[] constant(0)
  ROOT %y = f32[$1] pad(%x, %zero), padding=$0_1
}
"""


def test_text_reads_back():
    assert str(hlow.parse(TEXT)) == TEXT


@pytest.mark.parametrize("formula", ["m", "n**2", "__import__('os')", "n+", "1.5", "(" * 500])
def test_a_bad_formula_is_refused(formula):
    with pytest.raises(hlow.HlowError, match="no formula"):
        hlow.parse(TEXT.replace("2*n+1", formula))


def test_symbols_are_read_off_shapes_in_any_order():
    shapes = [ArrayShape(dtypes.F32, (A * B,)), ArrayShape(dtypes.F32, (2 * A + 1, 3))]
    values = symbolic.solve(shapes, [(12,), (7, 3)], str)
    assert {symbol.name: value for symbol, value in values.items()} == {"a": 3, "b": 4}
    for given, complaint in (([(13,), (7, 3)], r"with a = 3 and b = 4"), ([(7,), (15, 3)], "at most 6")):
        with pytest.raises(hlow.HlowError, match=complaint):
            symbolic.solve(shapes, given, str)


def test_halving_again_and_again_keeps_a_size_short():
    size = n = sizes.symbol("n", 1)
    for _ in range(12):
        size = sizes.maximum((size + sizes.maximum(2 * ((size + 1) // 2) + 1 - size, 0) - 3) // 2 + 1, 0)
    assert size == (n + 4095) // 4096
