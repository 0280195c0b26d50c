"""Conditions on sizes. A truth is 1 or 0 where the symbols' ranges decide, and else a `Condition`."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from hlow.hlo.sizes import greatest, least, maximum, minimum


class Condition(NamedTuple):
    kind: Literal["nonnegative", "zero", "not", "and"]
    operands: tuple[Any, ...]  # a size for the first two kinds, and conditions for the others


Truth = Condition | int


def at_least(a: int, b: int) -> Truth:
    if least(a - b) < 0 <= greatest(a - b):
        return Condition("nonnegative", (a - b,))
    return int(least(a - b) >= 0)


def equal(a: int, b: int) -> Truth:
    if a != b and least(a - b) <= 0 <= greatest(a - b):
        return Condition("zero", (min(a - b, b - a, key=repr),))
    return int(a == b)


def negation(truth: Truth) -> Truth:
    match truth:
        case Condition("nonnegative", (size,)):
            return at_least(-1, size)
        case Condition("not", (inner,)):
            return inner
        case Condition():
            return Condition("not", (truth,))
    return 1 - truth


def both(a: Truth, b: Truth) -> Truth:
    if isinstance(a, int):
        return b if a else 0
    if isinstance(b, int):
        return a if b else 0
    return Condition("and", tuple(sorted((a, b), key=repr)))


def either(a: Truth, b: Truth) -> Truth:
    return negation(both(negation(a), negation(b)))


def differ(a: Truth, b: Truth) -> Truth:
    return either(both(a, negation(b)), both(negation(a), b))


def compare(direction: str, a: int, b: int) -> Truth:
    if direction in ("EQ", "NE"):
        return equal(a, b) if direction == "EQ" else negation(equal(a, b))
    larger, smaller = (a, b) if direction in ("GE", "GT") else (b, a)
    return at_least(larger, smaller + (direction in ("GT", "LT")))


def indicator(truth: Truth) -> int:
    """A size that is 1 where the condition holds, and 0 elsewhere."""
    match truth:
        case Condition("nonnegative", (size,)):
            return minimum(maximum(size + 1, 0), 1)
        case Condition("zero", (size,)):
            return 1 - minimum(abs(size), 1)
        case Condition("not", (inner,)):
            return 1 - indicator(inner)
        case Condition(_, (a, b)):
            return minimum(indicator(a), indicator(b))
    assert not isinstance(truth, Condition)
    return truth


def choose(truth: Truth, if_true: int, if_false: int) -> int:
    if isinstance(truth, Condition) and truth.kind == "nonnegative":
        (size,) = truth.operands
        if if_true - if_false in (size, size + 1):
            return maximum(if_true, if_false)
        if if_false - if_true in (size, size + 1):
            return minimum(if_true, if_false)
    return if_false + indicator(truth) * (if_true - if_false)
