"""Inputs for the approximated functions, their true values, and the distance between in ULPs."""

import ml_dtypes
import mpmath
import numpy as np

from hlow.hlo import ops


def _erf(x):
    if x.dtype == np.float64:
        from scipy.special import erf

        return erf(x)
    with mpmath.workprec(80):
        values = [mpmath.erf(float(v)) if 0 < abs(v) < 7 else None for v in x]
        exact = [np.nan if v is None else np.longdouble(str(v)) for v in values]
    return np.where(np.isnan(exact), np.copysign(np.sign(x), x), exact)


TRUTH = {
    ops.EXPONENTIAL: np.exp,
    ops.EXPONENTIAL_MINUS_ONE: np.expm1,
    ops.LOG: np.log,
    ops.LOG_PLUS_ONE: np.log1p,
    ops.LOGISTIC: lambda x: 1 / (1 + np.exp(-x)),
    ops.TANH: np.tanh,
    ops.ERF: _erf,
    ops.RSQRT: lambda x: 1 / np.sqrt(x),
    ops.CBRT: np.cbrt,
    ops.POWER: np.power,
    ops.SINE: np.sin,
    ops.COSINE: np.cos,
    ops.TAN: np.tan,
    ops.ASIN: np.arcsin,
    ops.ACOS: np.arccos,
    ops.ATAN2: np.arctan2,
    ops.SINH: np.sinh,
    ops.COSH: np.cosh,
    ops.ASINH: np.arcsinh,
    ops.ACOSH: np.arccosh,
    ops.ATANH: np.arctanh,
}
CONSTANT_EXPONENTS = (1, 2, 3, 4, -1, -2, 0.5, 1.5, -0.5, -1.5)
LONG_DOUBLE_IS_WIDER = np.finfo(np.longdouble).nmant > 60


def special_values(dtype):
    info = ml_dtypes.finfo(dtype)
    limits = [float(x) for x in (info.smallest_subnormal, info.smallest_normal, info.max)]
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 1e9, *limits, np.inf, np.nan])
    with np.errstate(all="ignore"):
        return np.concatenate([sizes, -sizes]).astype(dtype)


def samples(dtype, count, seed=0):
    """Every value of a type of up to 16 bits. Otherwise all magnitudes, and many where functions are hard."""
    dtype = np.dtype(dtype)
    unsigned, rng = f"u{dtype.itemsize}", np.random.default_rng(seed)
    if dtype.itemsize <= 2:
        return np.arange(1 << ml_dtypes.finfo(dtype).bits).astype(unsigned).view(dtype)
    n, overflow = count // 8, np.log(float(np.finfo(dtype).max))
    sizes = [
        rng.uniform(0, 1.2, 2 * n),
        rng.uniform(0, 10, n),
        rng.uniform(0, 1.1 * overflow, n // 2),
        rng.uniform(overflow - 2, overflow + 1, n // 2),
        2 ** rng.uniform(-30, 45, n),
        1 + rng.uniform(-1, 1, n) * 2 ** rng.uniform(-30, 0, n),
        np.rint(2 ** rng.uniform(0, 45, n)) * (np.pi / 2),
    ]
    signed = (np.concatenate(sizes) * rng.choice([-1, 1], sum(map(len, sizes)))).astype(dtype)
    return np.concatenate(
        [special_values(dtype), signed, np.frombuffer(rng.bytes(n * dtype.itemsize), dtype)]
    )


def operands_for(op, dtype, count, seed=0):
    x = samples(dtype, count, seed)
    if op.arity == 1:
        return [x]
    rng, special = np.random.default_rng(seed), special_values(dtype)
    with np.errstate(all="ignore"):
        # Exponents that take x anywhere in range; whole ones; slopes near 1; and any at all.
        reach = np.log(float(ml_dtypes.finfo(dtype).max)) / np.log(abs(x.astype(float)))
        spread = rng.uniform(-1.05, 1.05, x.size)
        choices = [spread * reach, np.rint(spread * 9), spread * 3 * x.astype(float), rng.permutation(x)]
        y = np.choose(rng.integers(0, 4, x.size), [choice.astype(float) for choice in choices]).astype(dtype)
    return [
        np.concatenate([np.repeat(special, special.size), x]),
        np.concatenate([np.tile(special, special.size), y]),
    ]


def ulp_errors(op, got, *operands):
    """Infinite for a wrong NaN, infinity or sign. An f32, f64 or bf16 subnormal may be flushed to zero."""
    info = ml_dtypes.finfo(got.dtype)
    wide = np.longdouble if got.dtype == np.float64 else np.float64
    with np.errstate(all="ignore"):
        # Multiplying quiets a signalling NaN, and copying keeps NumPy off its short cuts for scalars.
        want = TRUTH[op](*(np.broadcast_to(x, got.shape).astype(wide) * 1 for x in operands))
        got, smallest, beyond = got.astype(wide), wide(float(info.smallest_normal)), wide(2) ** info.maxexp
        bounded = np.clip(want, -beyond, beyond)
        exponent = np.frexp(np.clip(abs(want), smallest, float(info.max)))[1]
        errors = abs(np.clip(got, -beyond, beyond) - bounded) / np.ldexp(wide(1), exponent - 1 - info.nmant)
        errors[(got == 0) & (abs(want) < smallest) & (info.minexp < -100)] = 0
        errors[(np.signbit(got) != np.signbit(want)) | np.isinf(want) & ~np.isinf(got)] = np.inf
        return np.where(
            np.isnan(got) | np.isnan(want), np.where(np.isnan(got) & np.isnan(want), 0, np.inf), errors
        )
