"""Elementwise ops. No rule reads a node's dimensions, so a scalar computation runs on whole arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import ml_dtypes
import numpy as np

from hlow.hlo import dtypes, ops
from hlow.hlo.attributes import COMPARISONS
from hlow.hlo.ir import Node, Op
from hlow.reference.values import (
    Array,
    complex_from,
    convert,
    from_bits,
    make_odd,
    native,
    to_bits,
    total_order_key,
    two_sum,
    type_of,
    widen,
)

Rule = Callable[..., Array]


def _exact(function: Rule) -> Rule:
    return lambda node, *operands: convert(function(*map(native, operands)), node.dtype)


def _in_64_bits(function: Rule) -> Rule:
    return lambda node, *operands: convert(function(*map(widen, operands)), node.dtype)


def _on_bits(function: Rule) -> Rule:
    """For function(width, *encodings) of integers."""
    return lambda node, *operands: from_bits(function(node.dtype.bits, *map(to_bits, operands)), node.dtype)


def _multiply(a: Array, b: Array) -> Array:
    if a.dtype.kind != "c":
        return a * b
    return complex_from(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":
        return widen(a) / widen(b)
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


def _remainder(a: Array, b: Array) -> Array:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _fma(node: Node, a: Array, b: Array, c: Array) -> Array:
    if node.dtype is dtypes.F64:
        return np.vectorize(_fma_of_doubles, otypes=[np.float64])(a, b, c)
    return convert(make_odd(*two_sum(widen(a) * widen(b), widen(c))), node.dtype)


def _fma_of_doubles(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _mulhi(node: Node, a: Array, b: Array) -> Array:
    a, b = widen(a), widen(b)
    if node.dtype.bits < 64:
        return convert((a * b) >> node.dtype.bits, node.dtype)
    return np.asarray((a.astype(object) * b.astype(object)) >> 64, node.dtype.numpy)


def maximum(a: Array, b: Array) -> Array:
    """NaN wins, +0 beats -0, and complex numbers order by their real parts first."""
    if a.dtype.kind != "f":
        return np.maximum(a, b)
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def minimum(a: Array, b: Array) -> Array:
    return -maximum(-a, -b) if a.dtype.kind == "f" else np.minimum(a, b)


def _sign(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.where(x == 0, x, np.sign(x))
    size = abs(widen(x))
    return np.where(size == 0, 0, complex_from(x.real / size, x.imag / size))


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _shift_right_arithmetic(width: int, x: Array, amount: Array) -> Array:
    signed = widen(from_bits(x, dtypes.signed(width)))
    return signed >> np.minimum(amount, width - 1).astype(np.int64)


def _count_leading_zeros(width: int, x: Array) -> Array:
    for step in range(width.bit_length() - 1):
        x = x | (x >> (1 << step))
    return np.asarray(width - np.bitwise_count(x))


def _compare(node: Node, a: Array, b: Array) -> Array:
    key = total_order_key if node.attrs["total_order"] else native
    return COMPARISONS[node.attrs["direction"]](key(a), key(b))


def _select(node: Node, condition: Array, if_true: Array, if_false: Array) -> Array:
    return np.where(condition, if_true, if_false)


def _reduce_precision(node: Node, x: Array) -> Array:
    exponent_bits, mantissa_bits = node.attrs["exponent_bits"], node.attrs["mantissa_bits"]
    if node.dtype.bits < 16:
        x = convert(x, dtypes.F32)
    source = ml_dtypes.finfo(x.dtype)
    bits, dropped = to_bits(x), int(source.nmant) - mantissa_bits
    if dropped > 0:
        last_kept = (bits >> dropped) & 1
        bits = (bits + last_kept + ((1 << (dropped - 1)) - 1)) >> dropped << dropped
    rounded = widen(from_bits(bits, type_of(x)))
    if exponent_bits < source.nexp:
        bias = (1 << (exponent_bits - 1)) - 1
        rounded = np.where(abs(rounded) < 2.0 ** (1 - bias), np.copysign(0, rounded), rounded)
        rounded = np.where(abs(rounded) >= 2.0 ** (bias + 1), np.copysign(np.inf, rounded), rounded)
    # Without a mantissa there is no encoding of NaN.
    return convert(np.where(np.isnan(x), widen(x) if mantissa_bits else np.inf, rounded), node.dtype)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        # NumPy takes the square root for a lone exponent of 0.5, which differs at -0 and -inf.
        halves = (exponent == 0.5) & ((base == 0) | (base == -np.inf)) & (base.dtype.kind == "f")
        return np.power(np.where(halves, abs(base), base), exponent)
    negative = exponent < 0
    powers = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (abs(base) != 1), 0, powers)


def _log1p(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy forms 1 + x first, which loses a small real part.
    near = complex_from(0.5 * np.log1p(x.real * (2 + x.real) + x.imag**2), np.arctan2(x.imag, 1 + x.real))
    return np.where(abs(x) < 0.5, near, np.log(complex_from(1 + x.real, x.imag)))


def _logistic(x: Array) -> Array:
    return np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def _cbrt(x: Array) -> Array:
    return np.cbrt(abs(x)) * np.exp(1j * np.angle(x) / 3) if x.dtype.kind == "c" else np.cbrt(x)


def _atan2(y: Array, x: Array) -> Array:
    if x.dtype.kind == "c":
        return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))
    return np.arctan2(y, x)


def _erf(x: Array) -> Array:
    from scipy.special import erf

    return erf(x)


_EXACT: dict[Op, Rule] = {
    ops.ADD: np.add,
    ops.SUBTRACT: np.subtract,
    ops.MULTIPLY: _multiply,
    ops.DIVIDE: _divide,
    ops.REMAINDER: _remainder,
    ops.MAXIMUM: maximum,
    ops.MINIMUM: minimum,
    ops.CLAMP: lambda low, x, high: minimum(maximum(x, low), high),
    ops.NEGATE: np.negative,
    ops.SIGN: _sign,
    ops.FLOOR: np.floor,
    ops.CEIL: np.ceil,
    ops.ROUND_NEAREST_AFZ: _round_away,
    ops.ROUND_NEAREST_EVEN: np.rint,
    ops.AND: np.bitwise_and,
    ops.OR: np.bitwise_or,
    ops.XOR: np.bitwise_xor,
    ops.NOT: np.invert,
    ops.ABS: lambda x: abs(widen(x) if x.dtype.kind == "c" else x),
    ops.REAL: np.real,
    ops.IMAG: np.imag,
    ops.COMPLEX: complex_from,
    ops.IS_FINITE: np.isfinite,
}

_IN_64_BITS: dict[Op, Rule] = {
    ops.SQRT: np.sqrt,
    ops.EXPONENTIAL: np.exp,
    ops.EXPONENTIAL_MINUS_ONE: np.expm1,
    ops.LOG: np.log,
    ops.LOG_PLUS_ONE: _log1p,
    ops.LOGISTIC: _logistic,
    ops.POWER: _power,
    ops.RSQRT: lambda x: 1 / np.sqrt(x),
    ops.CBRT: _cbrt,
    ops.SINE: np.sin,
    ops.COSINE: np.cos,
    ops.TAN: np.tan,
    ops.TANH: np.tanh,
    ops.ATAN2: _atan2,
    ops.ERF: _erf,
    ops.ASIN: np.arcsin,
    ops.ACOS: np.arccos,
    ops.SINH: np.sinh,
    ops.COSH: np.cosh,
    ops.ASINH: np.arcsinh,
    ops.ACOSH: np.arccosh,
    ops.ATANH: np.arctanh,
}

_ON_BITS: dict[Op, Rule] = {
    ops.SHIFT_LEFT: lambda width, x, amount: np.where(amount < width, x << amount, 0),
    ops.SHIFT_RIGHT_LOGICAL: lambda width, x, amount: np.where(amount < width, x >> amount, 0),
    ops.SHIFT_RIGHT_ARITHMETIC: _shift_right_arithmetic,
    ops.POPCNT: lambda width, x: np.bitwise_count(x),
    ops.COUNT_LEADING_ZEROS: _count_leading_zeros,
}

RULES: dict[Op, Rule] = {
    **{op: _exact(function) for op, function in _EXACT.items()},
    **{op: _in_64_bits(function) for op, function in _IN_64_BITS.items()},
    **{op: _on_bits(function) for op, function in _ON_BITS.items()},
    ops.FMA: _fma,
    ops.MULHI: _mulhi,
    ops.COMPARE: _compare,
    ops.SELECT: _select,
    ops.CONVERT: lambda node, x: convert(x, node.dtype),
    ops.REDUCE_PRECISION: _reduce_precision,
}
