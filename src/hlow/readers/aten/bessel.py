"""The modified Bessel functions of the first kind, and the Kaiser window."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas import special
from hlow.hlo.formulas.expression import Term, apply, iota, where
from hlow.readers.aten.arrays import filled
from hlow.readers.aten.table import OpCall, rule

# With these many terms, both series of I0 are within float64's rounding on their side of this point.
_FAR = 20
_POWER_SERIES = [1 / math.factorial(k) ** 2 for k in range(36)]
_ASYMPTOTIC_SERIES = [math.prod(range(1, 2 * k, 2)) ** 2 / math.factorial(k) / 8**k for k in range(24)]


def _polynomial(coefficients: Sequence[float], x: Term) -> Term:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _scaled_i0(x: Term) -> Term:
    a = abs(x).to(dtypes.F64)
    near = _polynomial(_POWER_SERIES, a * a / 4) * apply(ops.EXPONENTIAL, -a)
    far = _polynomial(_ASYMPTOTIC_SERIES, 1 / a) * apply(ops.RSQRT, a * math.tau)
    return where(a < _FAR, near, far).to(x.dtype)


def _scaled_i1(x: Term) -> Term:
    return Term(special.bessel_i1e(x.node))


def _unscaled(scaled: Callable[[Term], Term], x: Term) -> Term:
    return scaled(x) * apply(ops.EXPONENTIAL, abs(x))


def _pointwise(function: Callable[[Term], Term], call: OpCall, x: Term) -> Term:
    return function(x.to(call.wide))


for _order, _scaled in enumerate((_scaled_i0, _scaled_i1)):
    rule(f"special_i{_order}e")(partial(_pointwise, _scaled))
    _names = f"{'special_i1' if _order else 'i0'} special_modified_bessel_i{_order}"
    rule(_names)(partial(_pointwise, partial(_unscaled, _scaled)))


def _kaiser(call: OpCall, length: int, periodic: bool = True, beta: float = 12, *_: Any) -> Term:
    middle = filled(length + int(periodic) - 1, call.dims, dtypes.F64) / 2
    offsets = (iota(call.dims, 0, dtypes.F64) - middle) / middle
    peak = abs(filled(beta, call.dims, dtypes.F64))
    heights = peak * apply(ops.SQRT, 1 - offsets * offsets)
    window = _scaled_i0(heights) / _scaled_i0(peak) * apply(ops.EXPONENTIAL, heights - peak)
    return where(filled(length, call.dims, dtypes.S64).equals(1), 1, window)


rule("kaiser_window")(lambda call, length, *_: _kaiser(call, length))
rule("kaiser_window.periodic")(lambda call, length, periodic, *_: _kaiser(call, length, periodic))
rule("kaiser_window.beta")(_kaiser)
