"""Integers that are known at run time: as parts of an index, and as the numbers of rows, lines and tasks."""

from collections.abc import Mapping

from hlow.kernel.ir import I64, Value
from hlow.nests.index import Atom, Index

Environment = Mapping[Atom, Index]  # each variable, as an index over run-time integers


class RunTime(Atom):
    """A scalar, a vector, or a ramp, which is a scalar plus each lane's number."""

    def __init__(self, value: Value, low: int, high: int, is_ramp: bool) -> None:
        self.value, self.low, self.high, self.is_ramp = value, low, high, is_ramp


def run_time(value: Value, low: int, high: int, is_ramp: bool = False) -> Index:
    return Index({RunTime(value, low, high, is_ramp): 1})


def divide(x: Value, divisor: int) -> tuple[Value, Value]:
    """The quotient and remainder of a number that is not negative."""
    if divisor == 1:
        return x, x.builder.constant(0, x.type)
    quotient = x.builder.op("udiv", x, divisor)
    return quotient, x - quotient * divisor


def wide(x: Value) -> Value:
    return x.builder.resize(x, I64, False)
