"""Softmax and normalisation, in the plain form that fuses into one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hlow.hlo import ops
from hlow.hlo.formulas.expression import Term, apply, where
from hlow.readers.aten.arrays import along, at_least_1d, axis_of, cast, expand, reduce, unreduced, wide
from hlow.readers.aten.reductions import moments
from hlow.readers.aten.table import OpCall, rule


def exponentials(x: Term, axis: int, masked: bool = False) -> tuple[Term, Term, Term]:
    """exp(x - peak), its sum, and the peak. With `masked`, a row that is all -inf gives 0, 1 and 0."""
    peak = reduce(ops.MAXIMUM, x, [axis])
    if masked:
        peak = where(peak.equals(-math.inf), 0, peak)
    terms = apply(ops.EXPONENTIAL, x - unreduced(peak, x, [axis]))
    total = reduce(ops.ADD, terms, [axis])
    return terms, where(total.equals(0), 1, total) if masked else total, peak


@rule("_softmax")
def _softmax(call: OpCall, x: Term, dim: int, *_: Any, masked: bool = False) -> Term:
    x, axis = at_least_1d(wide(cast(x, call.dtype))), axis_of(x, dim)
    terms, total, _peak = exponentials(x, axis, masked)
    return terms * unreduced(1 / total, x, [axis])


rule("_safe_softmax")(lambda *args: _softmax(*args, masked=True))


@rule("_log_softmax")
def _log_softmax(call: OpCall, x: Term, dim: int, *_: Any) -> Term:
    x, axis = at_least_1d(wide(x)), axis_of(x, dim)
    _terms, total, peak = exponentials(x, axis)
    return x - unreduced(peak, x, [axis]) - unreduced(apply(ops.LOG, total), x, [axis])


@rule("native_layer_norm")
def _layer_norm(
    call: OpCall, x: Term, shape: Sequence[int], weight: Term | None, bias: Term | None, epsilon: float
) -> tuple[Term, Term, Term]:
    x, axes = wide(x), range(len(x.dims) - len(shape), len(x.dims))
    variance, mean = moments(x, axes)
    scale = apply(ops.RSQRT, variance + epsilon)
    result = (x - unreduced(mean, x, axes)) * unreduced(scale, x, axes)
    if weight:
        result *= expand(weight.to(x.dtype), x.dims)
    if bias:
        result += expand(bias.to(x.dtype), x.dims)
    return result, mean, scale


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: OpCall, x: Term, weight: Term | None, bias: Term | None, mean: Term, variance: Term, *rates: float
) -> tuple[Term, None, None]:
    x, (_momentum, epsilon) = wide(x), rates
    # As eager computes it. A square root is exact, so for constant statistics only the last line is left.
    scale = 1 / apply(ops.SQRT, variance.to(x.dtype) + epsilon)
    if weight:
        scale *= weight.to(x.dtype)
    offset = -mean.to(x.dtype) * scale
    if bias:
        offset += bias.to(x.dtype)
    return x * along(scale, x.dims, [1]) + along(offset, x.dims, [1]), None, None
