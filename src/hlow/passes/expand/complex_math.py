"""Complex functions in real arithmetic.

Each is accurate to a few units in the last place of its result's larger part, overflows only where its
result does, and takes the side of a branch cut from the sign of zero, as C does. The inverse functions and
tanh follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.formulas.expression import Term, apply, copy_sign, where

INF = math.inf


class Complex(NamedTuple):
    re: Term
    im: Term


def choose(condition: Term, if_true: tuple[Term | float, Term | float], if_false: Complex) -> Complex:
    return Complex(where(condition, if_true[0], if_false.re), where(condition, if_true[1], if_false.im))


def _is_infinite(x: Term) -> Term:
    return abs(x).equals(INF)


def _is_zero(z: Complex) -> Term:
    return z.re.equals(0) & z.im.equals(0)


def _larger_part(z: Complex) -> Term:
    """Infinite if either part is, even beside a NaN."""
    return where(_is_infinite(z.re) | _is_infinite(z.im), INF, apply(ops.MAXIMUM, abs(z.re), abs(z.im)))


def _size_and_excess(z: Complex) -> tuple[Term, Term]:
    """(s, e) such that |z|² = s² (1 + e), with e at most 1."""
    size = _larger_part(z)
    ratio = where(size.equals(0) | size.equals(INF), 0, apply(ops.MINIMUM, abs(z.re), abs(z.im)) / size)
    return size, ratio * ratio


def _scale(z: Complex, factor: Term) -> Complex:
    return Complex(z.re * factor, z.im * factor)


def _swap(z: Complex) -> Complex:
    """i times the conjugate. For odd f that is real on the real axis, swap(f(swap(z))) = f(iz) / i."""
    return Complex(z.im, z.re)


def _one(z: Complex) -> Complex:
    return Complex(z.re.like(1), z.re.like(0))


def add(z: Complex, w: Complex) -> Complex:
    return Complex(z.re + w.re, z.im + w.im)


def subtract(z: Complex, w: Complex) -> Complex:
    return Complex(z.re - w.re, z.im - w.im)


def negate(z: Complex) -> Complex:
    return Complex(-z.re, -z.im)


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def _headroom(z: Complex) -> Term:
    """A power of two that brings z away from both ends of the range."""
    size, limits = _larger_part(z), z.re.limits
    lift = where(size < float(limits.tiny / limits.eps), float(limits.eps) ** -2, size.like(1))
    return where(size > float(limits.max) / 4, 0.25, lift)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method: divide through by the larger part of w."""
    z_scale, w_scale = _headroom(z), _headroom(w)
    (a, b), (c, d) = _scale(z, z_scale), _scale(w, w_scale)
    # Multiplying both by -i puts the larger part of w first.
    turn = abs(c) < abs(d)
    (a, b), (c, d) = choose(turn, (b, -a), Complex(a, b)), choose(turn, (d, -c), Complex(c, d))
    ratio = where(_is_infinite(c), 0, d / c)
    denominator = where(_is_infinite(c), c, c + d * ratio)
    quotient = Complex((a + b * ratio) / denominator, (b - a * ratio) / denominator)
    quotient = _scale(quotient, w_scale / z_scale)

    lost = quotient.re.differs(quotient.re) & quotient.im.differs(quotient.im)
    direction = Complex(*(copy_sign(_is_infinite(part).to(part.dtype), part) for part in z))
    infinite = _scale(multiply(direction, Complex(w.re, -w.im)), a.like(INF))
    quotient = choose(lost & (_larger_part(w) < INF), infinite, quotient)
    quotient = choose(lost & _larger_part(w).equals(INF) & (_larger_part(z) < INF), (0, 0), quotient)
    return choose(_is_zero(w), _scale(z, copy_sign(INF, w.re)), quotient)


def absolute(z: Complex) -> Term:
    size, excess = _size_and_excess(z)
    return size * apply(ops.SQRT, 1 + excess)


def _log_absolute(z: Complex) -> Term:
    size, excess = _size_and_excess(z)
    return apply(ops.LOG, size) + 0.5 * apply(ops.LOG_PLUS_ONE, excess)


def _angle(z: Complex) -> Term:
    return apply(ops.ATAN2, z.im, z.re)


def sign(z: Complex) -> Complex:
    scaled = _scale(z, _headroom(z))
    length = absolute(scaled)
    return choose(_is_zero(z), z, Complex(scaled.re / length, scaled.im / length))


def sqrt(z: Complex) -> Complex:
    scale = _headroom(z)
    scaled = _scale(z, scale)
    larger = apply(ops.SQRT, 0.5 * (abs(scaled.re) + absolute(scaled))) / apply(ops.SQRT, scale)
    smaller = abs(z.im) / (larger + larger)
    re, im = choose(z.re < 0, (smaller, larger), Complex(larger, smaller))
    root = choose(_is_zero(z), (0, z.im), Complex(re, copy_sign(im, z.im)))
    return choose(_is_infinite(z.im), (INF, z.im), root)


def rsqrt(z: Complex) -> Complex:
    return divide(_one(z), sqrt(z))


def _from_polar(length: Term, angle: Term) -> Complex:
    turned = Complex(length * apply(ops.COSINE, angle), length * apply(ops.SINE, angle))
    return choose(angle.equals(0), (length, angle), turned)


def cbrt(z: Complex) -> Complex:
    size, excess = _size_and_excess(z)
    length = apply(ops.CBRT, size) * apply(ops.CBRT, apply(ops.SQRT, 1 + excess))
    return _from_polar(length, _angle(z) / 3)


def _exp_overflows(x: Term) -> Term:
    return x > math.floor(math.log(x.limits.max))


def exp(z: Complex) -> Complex:
    # Where exp(re) overflows, its product with a cosine may not: apply it in two halves.
    halved = _exp_overflows(z.re)
    growth = apply(ops.EXPONENTIAL, where(halved, 0.5 * z.re, z.re))
    re, im = _scale(_from_polar(growth, z.im), where(halved, growth, 1))
    result = Complex(re, where(z.im.equals(0), z.im, im))
    no_angle = _is_infinite(z.re) & ~apply(ops.IS_FINITE, z.im)
    return choose(no_angle, (growth, growth * 0), result)


def expm1(z: Complex) -> Complex:
    re, im = exp(z)
    half_sine = apply(ops.SINE, 0.5 * z.im)
    near_zero = apply(ops.EXPONENTIAL_MINUS_ONE, z.re) * apply(ops.COSINE, z.im) - 2 * half_sine * half_sine
    return Complex(where(abs(z.re) < 1, near_zero, re - 1), im)


def log(z: Complex) -> Complex:
    return Complex(_log_absolute(z), _angle(z))


def log1p(z: Complex) -> Complex:
    re, im = log(Complex(1 + z.re, z.im))
    near_zero = 0.5 * apply(ops.LOG_PLUS_ONE, z.re * (2 + z.re) + z.im * z.im)
    return Complex(where(_larger_part(z) < 0.5, near_zero, re), im)


def logistic(z: Complex) -> Complex:
    # Near the poles, at odd multiples of πi, 1 + exp(-z) is -expm1(-re) + exp(-re) 2 cos²(im / 2).
    decay = exp(negate(z))
    half_cosine = apply(ops.COSINE, 0.5 * z.im)
    shrink = apply(ops.EXPONENTIAL_MINUS_ONE, -z.re)
    near_axis = 2 * half_cosine * half_cosine * (1 + shrink) - shrink
    return divide(_one(z), Complex(where(abs(z.re) < 1, near_axis, 1 + decay.re), decay.im))


def power(z: Complex, w: Complex) -> Complex:
    log_length, angle = log(z)
    spin = where(w.im.equals(0), 0, w.im * log_length) + w.re * angle
    # The real power is the more accurate, where neither factor leaves the range.
    size, excess = _size_and_excess(z)
    raised = apply(ops.POWER, size, w.re)
    rest = apply(ops.EXPONENTIAL, 0.5 * w.re * apply(ops.LOG_PLUS_ONE, excess) - w.im * angle)
    tiny = float(angle.limits.tiny)
    in_range = (raised > tiny) & (rest > tiny) & (raised * rest < INF)
    through_log = exp(Complex(w.re * log_length - w.im * angle, spin))
    result = choose(in_range, _from_polar(raised * rest, spin), through_log)
    result = choose(_is_zero(z) & (w.re > 0), (0, 0), result)
    return choose(_is_zero(w) | (z.re.equals(1) & z.im.equals(0)), (1, 0), result)


def _hyperbolic(z: Complex, odd: bool) -> Complex:
    """sinh or cosh of z."""
    # Far out both are ±exp(|re|) / 2, which is applied in two halves.
    halved = _exp_overflows(abs(z.re))
    half = apply(ops.EXPONENTIAL, 0.5 * abs(z.re))
    sinh_re = where(halved, copy_sign(0.5 * half, z.re), apply(ops.SINH, z.re))
    cosh_re = where(halved, 0.5 * half, apply(ops.COSH, z.re))
    first, second = (sinh_re, cosh_re) if odd else (cosh_re, sinh_re)
    rest = where(halved, half, 1)
    re, im = first * apply(ops.COSINE, z.im) * rest, second * apply(ops.SINE, z.im) * rest
    no_angle = ~apply(ops.IS_FINITE, z.im)
    re = where(no_angle & (first.equals(0) | _is_infinite(z.re)), first, re)
    im = where(no_angle & second.equals(0), second, im)
    return Complex(re, where(z.im.equals(0), z.im * copy_sign(1, second), im))


def sinh(z: Complex) -> Complex:
    return _hyperbolic(z, odd=True)


def cosh(z: Complex) -> Complex:
    return _hyperbolic(z, odd=False)


def tanh(z: Complex) -> Complex:
    tangent, sinh_re = apply(ops.TAN, z.im), apply(ops.SINH, z.re)
    secant_squared = 1 + tangent * tangent
    denominator = 1 + secant_squared * sinh_re * sinh_re
    re = secant_squared * apply(ops.SQRT, 1 + sinh_re * sinh_re) * sinh_re / denominator
    saturated = abs(z.re) > 1 - 0.5 * math.log(z.re.limits.eps)
    tail = 4 * tangent / secant_squared * apply(ops.EXPONENTIAL, -2 * abs(z.re))
    tail = where(_is_infinite(z.re) & tail.differs(tail), 0, tail)
    limit = where(tail.differs(tail), tail, copy_sign(1, z.re))  # With no angle, only an infinity has one.
    re, im = choose(saturated, (limit, tail), Complex(re, tangent / denominator))
    return Complex(where(z.re.equals(0), z.re, re), where(z.im.equals(0), z.im, im))


def sin(z: Complex) -> Complex:
    return _swap(sinh(_swap(z)))


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.im, z.re))


def tan(z: Complex) -> Complex:
    return _swap(tanh(_swap(z)))


def _dwarfs_one(z: Complex) -> Term:
    return _larger_part(z) > 1 / float(z.re.limits.eps)


def _arc(z: Complex) -> tuple[Term, Term]:
    """(c, h) such that asin z = atan2(re, c) + ih and acos z = atan2(c, re) - ih."""
    below, above = sqrt(Complex(1 - z.re, -z.im)), sqrt(Complex(1 + z.re, z.im))
    height = apply(ops.ASINH, below.re * above.im - below.im * above.re)
    far = _dwarfs_one(z)
    far_height = copy_sign(_log_absolute(z) + math.log(2), z.im)
    return where(far, abs(z.im), below.re * above.re - below.im * above.im), where(far, far_height, height)


def asin(z: Complex) -> Complex:
    cosine, height = _arc(z)
    return Complex(where(z.re.equals(0), z.re, apply(ops.ATAN2, z.re, cosine)), height)


def acos(z: Complex) -> Complex:
    sine, height = _arc(z)
    return Complex(where(z.re.equals(0), math.pi / 2, apply(ops.ATAN2, sine, z.re)), -height)


def asinh(z: Complex) -> Complex:
    return _swap(asin(_swap(z)))


def acosh(z: Complex) -> Complex:
    re, im = acos(z)
    return Complex(abs(im), copy_sign(re, z.im))


def atanh(z: Complex) -> Complex:
    x, y = abs(z.re), abs(z.im)
    gap = 1 - x
    re = 0.25 * apply(ops.LOG_PLUS_ONE, 4 * x / (gap * gap + y * y))
    im = 0.5 * apply(ops.ATAN2, y + y, gap * (1 + x) - y * y)
    at_pole = gap.equals(0) & (y < float(y.limits.eps))  # where y² may underflow
    re = where(at_pole, 0.5 * (math.log(2) - apply(ops.LOG, y)), re)
    size, excess = _size_and_excess(z)
    reciprocal = where(size.equals(INF), 0, x / size / size / (1 + excess))
    re, im = choose(_dwarfs_one(z), (reciprocal, where(y.differs(y), y, math.pi / 2)), Complex(re, im))
    return Complex(copy_sign(where(x.equals(0), 0, re), z.re), copy_sign(im, z.im))


def atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + iy) / sqrt(x² + y²)), which a common scale leaves unchanged."""
    size = apply(ops.MAXIMUM, _larger_part(x), _larger_part(y))
    x, y = Complex(x.re / size, x.im / size), Complex(y.re / size, y.im / size)
    radius = sqrt(add(multiply(x, x), multiply(y, y)))
    re, im = log(divide(Complex(x.re - y.im, x.im + y.re), radius))
    return Complex(im, -re)


def compare(direction: str, z: Complex, w: Complex) -> Term:
    """Real parts decide, then imaginary parts."""
    if direction in ("GT", "GE"):
        return compare("L" + direction[1], w, z)
    if direction == "NE":
        return z.re.differs(w.re) | z.im.differs(w.im)
    if direction == "EQ":
        return z.re.equals(w.re) & z.im.equals(w.im)
    return where(z.re.equals(w.re), z.im < w.im if direction == "LT" else z.im <= w.im, z.re < w.re)


def _has_nan(z: Complex) -> Term:
    return compare("NE", z, z)


def maximum(z: Complex, w: Complex) -> Complex:
    return choose(_has_nan(z) | (compare("GE", z, w) & ~_has_nan(w)), z, w)


def minimum(z: Complex, w: Complex) -> Complex:
    return choose(_has_nan(z) | (compare("LE", z, w) & ~_has_nan(w)), z, w)


def clamp(low: Complex, z: Complex, high: Complex) -> Complex:
    return minimum(maximum(z, low), high)
