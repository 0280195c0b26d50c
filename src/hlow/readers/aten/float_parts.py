"""Ops on a float's mantissa and exponent."""

from __future__ import annotations

import math

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas import special
from hlow.hlo.formulas.expression import Term, apply, where
from hlow.readers.aten.arrays import filled, wide
from hlow.readers.aten.pointwise import promoted
from hlow.readers.aten.table import OpCall, rule


@rule("nextafter")
def _next_after(call: OpCall, *pair: Term) -> Term:
    return Term(special.next_after(*(filled(x, call.dims, call.dtype).node for x in pair)))


@rule("frexp.Tensor")
def _split(call: OpCall, x: Term) -> list[Term]:
    x = wide(x)
    digits, bias = int(x.limits.nmant), int(x.limits.maxexp) - 2  # for a mantissa in [1/2, 1)
    is_subnormal = abs(x) < float(x.limits.tiny)
    bits = where(is_subnormal, x * 2.0**digits, x).viewed_as(dtypes.signed(x.dtype.bits))
    field = 2 * bias + 3 << digits
    exponent = ((bits & field) >> digits) - where(is_subnormal, bias + digits, bits.like(bias))
    mantissa = (bits & ~field | bias << digits).viewed_as(x.dtype)
    is_ordinary = x.differs(0) & (abs(x) < math.inf)
    return [where(is_ordinary, mantissa, x), where(is_ordinary, exponent, 0)]


@rule("ldexp.Tensor")
def _times_power_of_two(call: OpCall, x: Term, exponent: Term) -> Term:
    is_exact = x.dtype.is_float and exponent.dtype.is_integer
    x, exponent = promoted(call, x, exponent) if not is_exact else (*promoted(call, x), exponent)
    if not is_exact:
        return x * Term(special.exp2(exponent.node))
    # In three steps, as the power alone may overflow where the product does not.
    digits, largest = int(x.limits.nmant), int(x.limits.maxexp) - 2
    left = filled(exponent, x.dims, dtypes.S64)
    steps = []
    for _ in range(3):
        steps.append(apply(ops.CLAMP, -largest, left, largest))
        left -= steps[-1]
    for step in reversed(steps):  # The smallest first, so that only the last can round.
        x *= ((step + (largest + 1)).to(dtypes.signed(x.dtype.bits)) << digits).viewed_as(x.dtype)
    return x
