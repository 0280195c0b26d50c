"""Arithmetic on integers wider than 64 bits, held as lists of i64 limbs, lowest first."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, Value

Limbs = Sequence[Value]
_LOW_HALF = (1 << 32) - 1


def _carry(b: Builder, relation: str, x: Value, y: Value) -> Value:
    return b.cast("zext", b.compare(relation, x, y), I64)


def add(b: Builder, x: Limbs, y: Limbs, carry: Value | None = None) -> list[Value]:
    carry, result = b.constant(0) if carry is None else carry, []
    for left, right in zip(x, y):
        partial = left + right
        result.append(partial + carry)
        carry = _carry(b, "ult", partial, left) | _carry(b, "ult", result[-1], partial)
    return result


def subtract(b: Builder, x: Limbs, y: Limbs) -> list[Value]:
    return add(b, x, [~limb for limb in y], b.constant(1))


def _high_product(x: Value, y: Value) -> Value:
    (x_low, x_high), (y_low, y_high) = ((v & _LOW_HALF, v >> 32) for v in (x, y))
    middle = x_high * y_low + (x_low * y_low >> 32)
    return x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & _LOW_HALF) >> 32)


def multiply(b: Builder, x: Limbs, y: Limbs) -> list[Value]:
    zero = b.constant(0)
    total = [zero] * len(x)
    for place, limb in enumerate(x):
        if limb is not zero:
            total = add(b, total, [zero] * place + [limb * other for other in y])
            total = add(b, total, [zero] * (place + 1) + [_high_product(limb, other) for other in y])
    return total


def shift(b: Builder, how: str, x: Limbs, amount: int) -> list[Value]:
    """shl, lshr or ashr."""
    above = b.op("ashr", x[-1], 63) if how == "ashr" else b.constant(0)
    padded = [b.constant(0)] * len(x) + list(x) + [above] * (len(x) + 1)
    first, bits = divmod(64 * len(x) + (-amount if how == "shl" else amount), 64)
    return [
        padded[n] >> bits | padded[n + 1] << 64 - bits if bits else padded[n]
        for n in range(first, first + len(x))
    ]
