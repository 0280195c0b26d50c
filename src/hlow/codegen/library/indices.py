"""Arithmetic on the numbers of rows, lines and tasks."""

from hlow.kernel.ir import I64, Value


def divide(x: Value, divisor: int) -> tuple[Value, Value]:
    """The quotient and remainder of a number that is not negative."""
    if divisor == 1:
        return x, x.builder.constant(0, x.type)
    quotient = x.builder.op("udiv", x, divisor)
    return quotient, x - quotient * divisor


def wide(x: Value) -> Value:
    return x.builder.resize(x, I64, False)
