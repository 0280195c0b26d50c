"""Special functions as formulas of table ops. Narrow floats are computed in f32."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps

from hlow.hlo import build, dtypes, ops
from hlow.hlo.formulas import special_tables as tables
from hlow.hlo.formulas.expression import Term, apply, stack, where, widened
from hlow.hlo.inference.arrays import require, same
from hlow.hlo.ir import Node

# The positive zero of digamma in two parts, the first of which is exact in f32.
_DIGAMMA_ROOT = (1.4616321325302124, 1.2438149938918909e-08)
_ASYMPTOTIC_FROM = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B(2), B(4), ...
_EULER_MACLAURIN = [bernoulli / math.factorial(2 * j) for j, bernoulli in enumerate(_BERNOULLI, 1)]


def _check_floats(*operands: Node) -> None:
    shape = same([x.array for x in operands], {}, None)
    require(shape.dtype.is_float, f"it takes floating-point elements, not {shape.dtype}")


def _on_floats(formula: Callable[..., Term]) -> Callable[..., Node]:
    @wraps(formula)
    def builder(*operands: Node) -> Node:
        _check_floats(*operands)
        return formula(*(Term(x).to(widened(x.dtype)) for x in operands)).to(operands[0].dtype).node

    return builder


def _fitted(table: tables.Table, v: Term) -> Term:
    """Horner's rule, with each lane choosing the coefficients of its own piece."""
    pieces = table[v.dtype.bits]
    within = [v < end for end, _, _ in pieces[:-1]]

    def choose(values: list[float]) -> Term:
        chosen = v.like(values[-1])
        for condition, value in zip(reversed(within), reversed(values[:-1])):
            chosen = where(condition, value, chosen)
        return chosen

    t = v - choose([centre for _, centre, _ in pieces])
    count = max(len(terms) for _, _, terms in pieces)
    columns = zip(*[(0.0,) * (count - len(terms)) + terms for _, _, terms in pieces])
    total = choose(list(next(columns)))
    for column in columns:
        total = apply(ops.FMA, total, t, choose(list(column)))
    return total


def _is_whole(x: Term) -> Term:
    return x.equals(apply(ops.FLOOR, x))


def _is_even(x: Term) -> Term:
    return _is_whole(x * 0.5)


def _fraction(x: Term) -> Term:
    """The exact distance from the nearest whole number, with its sign."""
    return x - apply(ops.ROUND_NEAREST_EVEN, x)


@_on_floats
def erfc(x: Term) -> Term:
    a = apply(ops.MINIMUM, abs(x), 10.5 if x.dtype.bits == 32 else 27.5)  # where the result is already 0
    u = a / (a + 3)
    scaled = apply(ops.FMA, u, _fitted(tables.ERFC, u), 1) / (a + a + 1)
    # The exponential would magnify the rounding of a^2, so what that drops is applied apart.
    square = a * a
    dropped = apply(ops.FMA, a, a, -square)
    tail = (scaled - scaled * dropped) * apply(ops.EXPONENTIAL, -square)
    return where(x < 0, 2 - tail, tail)


@_on_floats
def erf_inv(x: Term) -> Term:
    v = apply(ops.SQRT, 4 - apply(ops.LOG, (1 - x) * (1 + x)))
    return x * where(abs(x).equals(1), math.inf, _fitted(tables.ERF_INV, v))


@_on_floats
def bessel_i1e(x: Term) -> Term:
    a = abs(x)
    ratio = where(a.equals(math.inf), apply(ops.SIGN, x), x / (a + 1))
    return _fitted(tables.BESSEL_I1E, 4 / (a + 4)) * ratio / apply(ops.SQRT, a + 1)


def _lgamma(x: Term) -> Term:
    reflect = x < 0.5
    y = where(reflect, 1 - x, x)
    log, inverse = apply(ops.LOG, y), 1 / y
    near = (y - 1) * (y - 2) / (y + 1) * _fitted(tables.LGAMMA, log)
    correction = inverse * _fitted(tables.LGAMMA_TAIL, inverse * inverse) + (math.log(2 * math.pi) - 1) / 2
    value = where(y < _ASYMPTOTIC_FROM, near, apply(ops.FMA, y - 0.5, log - 1, correction))
    distance = abs(_fraction(x))
    sine = where(distance < 1e-10, distance, apply(ops.SINE, distance * math.pi) / math.pi)
    value = where(reflect, -apply(ops.LOG, sine) - value, value)
    return where(reflect & _is_whole(x), math.inf, value)


def _digamma(x: Term) -> Term:
    reflect = x < 0.5
    y = where(reflect, 1 - x, x)
    log, inverse = apply(ops.LOG, y), 1 / y
    near = (y - _DIGAMMA_ROOT[0] - _DIGAMMA_ROOT[1]) / y * _fitted(tables.DIGAMMA, log)
    far = log - inverse * (0.5 + inverse * _fitted(tables.DIGAMMA_TAIL, inverse * inverse))
    value = where(y < _ASYMPTOTIC_FROM, near, far)
    value = where(reflect, value - math.pi / apply(ops.TAN, _fraction(x) * math.pi), value)
    return where(reflect & _is_whole(x), math.nan, value)


def _zeta_of_positive(s: Term, q: Term) -> Term:
    """The first terms of the sum, and the Euler-Maclaurin formula for the others."""
    terms, corrections = (5, 4) if s.dtype.bits == 32 else (10, 8)
    a = q + terms
    series = s.like(_EULER_MACLAURIN[corrections - 1])
    for j in range(corrections - 1, 0, -1):
        series = series * ((s + (2 * j - 1)) / a * ((s + 2 * j) / a)) + _EULER_MACLAURIN[j - 1]
    power = apply(ops.POWER, a, 1 - s)
    total = where(power.equals(0), 0, power * (1 / (s - 1) + (0.5 + series * s / a) / a))
    exponent = -s
    for k in reversed(range(terms)):
        total = total + apply(ops.POWER, q + k, exponent)
    return total


def _zeta(s: Term, q: Term) -> Term:
    # For q < 0, the terms left of zero are the difference of two more sums.
    negative, floor = q <= 0, apply(ops.FLOOR, q)
    starts = stack([where(negative, q - floor, q), (floor + 1) - q, 1 - q], 0)
    sums = _zeta_of_positive(s.repeated(0, 3), starts)
    right, left = sums.at(0, 0), sums.at(0, 1) - sums.at(0, 2)
    value = where(negative, right + where(_is_even(s), left, -left), right)
    value = where(negative & _is_whole(q), where(_is_even(s), math.inf, s.like(math.nan)), value)
    value = where((s < 1) | (negative & ~_is_whole(s)), math.nan, value)
    return where(s.equals(1), math.inf, value)


lgamma, digamma, zeta = _on_floats(_lgamma), _on_floats(_digamma), _on_floats(_zeta)


@_on_floats
def polygamma(n: Term, x: Term) -> Term:
    factorial = apply(ops.ROUND_NEAREST_EVEN, apply(ops.EXPONENTIAL, _lgamma(n + 1)))
    value = where(_is_even(n), -factorial, factorial) * _zeta(n + 1, x)
    return where((n < 0) | ~_is_whole(n), math.nan, where(n.equals(0), _digamma(x), value))


def next_after(start: Node, goal: Node) -> Node:
    _check_floats(start, goal)
    dtype = start.dtype
    require(f"u{dtype.bits}" in dtypes.BY_NAME, f"it does not take elements of type {dtype}")
    x, y = Term(start).to(widened(dtype)), Term(goal).to(widened(dtype))
    bits, goal_bits = (Term(node).viewed_as(dtypes.unsigned(dtype.bits)) for node in (start, goal))
    sign = 1 << dtype.bits - 1
    step = where((x < y) ^ (x < 0), bits + 1, bits - 1)
    if dtype.name.endswith("fnuz"):  # there, the pattern of -0 is NaN
        step = where(step.equals(sign), 0, step)
    step = where(x.equals(0), goal_bits & sign | 1, step)
    step = where(x.differs(x), bits, where(x.equals(y) | y.differs(y), goal_bits, step))
    return step.viewed_as(dtype).node


def is_infinite(x: Node, sign: int = 0) -> Node:
    """Whether x is the infinity of this sign, or either one for 0."""
    _check_floats(x)
    wide = Term(x).to(widened(x.dtype))
    return (wide.equals(sign * math.inf) if sign else abs(wide).equals(math.inf)).node


def conjugate(z: Node) -> Node:
    if not z.dtype.is_complex:
        return z
    return build.make(ops.COMPLEX, build.make(ops.REAL, z), build.make(ops.NEGATE, build.make(ops.IMAG, z)))


def _swap_parts(z: Node) -> Node:
    return build.make(ops.COMPLEX, build.make(ops.IMAG, z), build.make(ops.REAL, z))


def atan(x: Node) -> Node:
    if x.dtype.is_complex:  # atan(z) = -i atanh(iz), and atanh is odd and commutes with conjugation
        return _swap_parts(build.make(ops.ATANH, _swap_parts(x)))
    _check_floats(x)
    return build.make(ops.ATAN2, x, build.full_like(x, 1))


def exp2(x: Node) -> Node:
    if not x.dtype.is_complex:
        _check_floats(x)
    return build.make(ops.POWER, build.full_like(x, 2), x)


@_on_floats
def _real_log2(x: Term) -> Term:
    value = apply(ops.LOG, x) * (1 / math.log(2))
    mantissa = x.viewed_as(dtypes.unsigned(x.dtype.bits)) & (1 << int(x.limits.nmant)) - 1
    return where(mantissa.equals(0), apply(ops.ROUND_NEAREST_EVEN, value), value)


def log2(x: Node) -> Node:
    """Exact on normal powers of two."""
    if not x.dtype.is_complex:
        return _real_log2(x)
    log = apply(ops.LOG, Term(x))
    return apply(ops.COMPLEX, *(apply(part, log) / math.log(2) for part in (ops.REAL, ops.IMAG))).node
