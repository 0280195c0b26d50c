"""Correctly rounded f64 arithmetic out of integer instructions, for machines that lack it."""

from __future__ import annotations

import math

from hlow.kernel.builder import Builder
from hlow.kernel.ir import F64, I64, I128, Value
from hlow.kernel.math.floats import bits_of

_SIGN = -1 << 63
_FRACTION_BITS, _BIAS = 52, 1023


def _is_ordinary(b: Builder, x: Value) -> Value:
    size = b.op("fabs", x)
    return (size > 0) & (size < math.inf)


def _unpack(b: Builder, x: Value) -> tuple[Value, Value]:
    """|x| as m 2^e, with bit 52 the highest of m. For zero, m is zero."""
    field, fraction = bits_of(b, x) >> _FRACTION_BITS & 0x7FF, bits_of(b, x) & (1 << _FRACTION_BITS) - 1
    digits = b.select(field.eq(0), fraction, fraction | 1 << _FRACTION_BITS)
    shift = b.op("ctlz", digits) - 11
    return digits << shift, b.op("smax", field, 1) - shift - (_BIAS + _FRACTION_BITS)


def _shift_sticky(b: Builder, x: Value, count: Value) -> Value:
    """Shifts right, and sets the lowest bit if a one was lost. The highest bit of x is clear."""
    count = b.resize(b.op("umin", count, x.type.bits - 1), x.type, False)
    kept = x >> count
    return kept | b.resize((kept << count).ne(x), x.type, False)


def _pack(b: Builder, sign: Value, digits: Value, exponent: Value) -> Value:
    """Rounds digits 2^exponent. The digits are positive, and have at least 55 bits if the last is sticky."""
    shift = b.op("ctlz", digits) - 1
    field = exponent - shift + (62 + _BIAS)
    digits = _shift_sticky(b, digits << shift, b.op("smax", 1 - field, 0))
    rounded = digits + (digits >> 10 & 1) + 0x1FF >> 10
    finite = (b.op("smax", field - 1, 0) << _FRACTION_BITS) + rounded
    return b.reinterpret(sign & _SIGN | b.select(field > 2 * _BIAS, 0x7FF << _FRACTION_BITS, finite), F64)


def _special(b: Builder, sign: Value, is_nan: Value, is_infinite: Value) -> Value:
    size = b.select(is_infinite, b.constant(math.inf, F64), 0.0)
    return b.select(is_nan, math.nan, b.op("copysign", size, b.reinterpret(sign, F64)))


def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    sign, (x_size, y_size) = bits_of(b, x) ^ bits_of(b, y), (b.op("fabs", v) for v in (x, y))
    with b.if_(~(_is_ordinary(b, x) & _is_ordinary(b, y))):
        is_infinite = x_size.eq(math.inf) | y_size.eq(math.inf)
        is_nan = x.ne(x) | y.ne(y) | is_infinite & (x.eq(0) | y.eq(0))
        b.return_(_special(b, sign, is_nan, is_infinite) + z)
    with b.if_(~(b.op("fabs", z) < math.inf)):
        b.return_(z + z)
    (x_digits, x_exponent), (y_digits, y_exponent), (z_digits, z_exponent) = (
        _unpack(b, v) for v in (x, y, z)
    )
    x_wide, y_wide, z_wide = (b.resize(v, I128, False) for v in (x_digits, y_digits, z_digits))
    # Both terms end near bit 124, so one loses bits only if it is too small to cancel the other.
    product_exponent = x_exponent + y_exponent - 20
    z_exponent = b.select(z.eq(0), product_exponent, z_exponent - 72)
    exponent = b.op("smax", product_exponent, z_exponent)
    product = _shift_sticky(b, x_wide * y_wide << 20, exponent - product_exponent)
    addend = _shift_sticky(b, z_wide << 72, exponent - z_exponent)
    total = b.select(sign ^ bits_of(b, z) < 0, product - addend, product + addend)
    b.return_if(total.eq(0), 0.0)
    size = b.select(total < 0, -total, total)
    excess = b.op("smax", 65 - b.resize(b.op("ctlz", size), I64, False), 0)
    digits = b.resize(_shift_sticky(b, size, excess), I64, False)
    return _pack(b, b.select(total < 0, ~sign, sign), digits, exponent + excess)


def multiply(b: Builder, x: Value, y: Value) -> Value:
    return fma(b, x, y, b.constant(-0.0, F64))


def divide(b: Builder, x: Value, y: Value) -> Value:
    sign, (x_size, y_size) = bits_of(b, x) ^ bits_of(b, y), (b.op("fabs", v) for v in (x, y))
    with b.if_(~(_is_ordinary(b, x) & _is_ordinary(b, y))):
        b.return_(_special(b, sign, ~((x_size < y_size) | (x_size > y_size)), x_size > y_size))
    (x_digits, x_exponent), (divisor, y_exponent) = _unpack(b, x), _unpack(b, y)
    rest, quotient = b.variable(x_digits), b.variable(0)
    with b.loop(0, 58):
        left = rest.get()
        quotient.set(quotient.get() << 1 | b.resize(left >= divisor, I64, False))
        rest.set(b.select(left >= divisor, left - divisor, left) << 1)
    return _pack(
        b, sign, quotient.get() | b.resize(rest.get().ne(0), I64, False), x_exponent - y_exponent - 57
    )


def square_root(b: Builder, x: Value) -> Value:
    with b.if_(~((x > 0) & (x < math.inf))):
        b.return_(b.select(x < 0, math.nan, x + x))
    digits, exponent = _unpack(b, x)
    # The radicand is digits 2^60 at an even exponent, and gives up two bits a step.
    pending, rest, root = b.variable(digits << (exponent & 1) + 10), b.variable(0), b.variable(0)
    with b.loop(0, 57):
        left, trial = rest.get() << 2 | pending.get() >> 62, root.get() << 2 | 1
        pending.set(pending.get() << 2)
        rest.set(b.select(left >= trial, left - trial, left))
        root.set(root.get() << 1 | b.resize(left >= trial, I64, False))
    sticky = b.resize(rest.get().ne(0), I64, False)
    return _pack(b, b.constant(0), root.get() | sticky, b.op("ashr", exponent, 1) - 30)
