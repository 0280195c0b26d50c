"""`scaled_dot_product_attention` and its gradient, on [batch, head, position, feature]."""

from __future__ import annotations

import math
import operator
from typing import Any

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas.expression import Term, apply, iota, where
from hlow.readers.aten.arrays import contract, filled, reduce, reshape, respelt, unreduced, wide
from hlow.readers.aten.normalisation import exponentials
from hlow.readers.aten.numbers import calculate
from hlow.readers.aten.table import OpCall, rule


def _for_each_head(x: Term, query: Term) -> Term:
    """Keys or values, repeated where several heads share them."""
    batch, heads, *rest = x.dims
    if heads == query.dims[1]:
        return x
    return reshape(x.repeated(2, query.dims[1] // heads), [batch, query.dims[1], *rest])


def _over_sharing_heads(gradient: Term, x: Term) -> Term:
    (batch, all_heads, *rest), heads = gradient.dims, x.dims[1]
    if all_heads == heads:
        return gradient
    return reduce(ops.ADD, reshape(gradient, [batch, heads, all_heads // heads, *rest]), [2])


def _scaled(scores: Term, query: Term, scale: float | None) -> Term:
    factor = calculate(operator.pow, query.dims[-1], -0.5) if scale is None else scale
    return scores * filled(factor, scores.dims, scores.dtype)


def _product(call: OpCall, x: Term, y: Term, x_axis: int, y_axis: int) -> Term:
    """For each head."""
    return contract(*call.scope.precision.of_matmul(x, y), x_axis, y_axis, 2)


def _scores(
    call: OpCall, query: Term, key: Term, is_causal: bool, mask: Term | None, scale: float | None
) -> Term:
    scores = _scaled(_product(call, query, _for_each_head(key, query), 3, 3), query, scale)
    if is_causal:
        is_visible = iota(scores.dims, 3, dtypes.S32) <= iota(scores.dims, 2, dtypes.S32)
        scores = where(is_visible, scores, -math.inf)
    return scores + filled(mask, scores.dims, scores.dtype) if mask else scores


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: OpCall, query: Term, key: Term, value: Term, dropout: float, *options: Any
) -> list[Term]:
    """torch picks this op only where there is no dropout."""
    call.assume_equal(key.dims[2], value.dims[2])  # torch does not guard this.
    terms, total, peak = exponentials(_scores(call, query, key, *options), 3, masked=True)
    sums = _product(call, terms.to(value.dtype), _for_each_head(value, query), 3, 2)
    # As in eager, the division comes last. That spares a pass over the scores.
    return [sums * unreduced(1 / total, sums, [3]), peak + apply(ops.LOG, total)]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _gradients(call: OpCall, gradient: Term, query: Term, key: Term, value: Term, *rest: Any) -> list[Term]:
    result, log_total, _dropout, is_causal, mask, scale = rest
    scores = _scores(call, query, key, is_causal, mask, scale)
    weights = apply(ops.EXPONENTIAL, scores - unreduced(log_total, scores, [3]))
    of_weights = _product(call, gradient, _for_each_head(value, query), 3, 3)
    shared = unreduced(
        reduce(ops.ADD, wide(gradient) * wide(respelt(result, gradient.dims)), [3]), scores, [3]
    )
    of_scores = _scaled(weights * (respelt(of_weights, scores.dims) - shared), query, scale).to(query.dtype)
    return [
        _product(call, of_scores, _for_each_head(key, query), 3, 2),
        _over_sharing_heads(_product(call, of_scores, query, 2, 2), key),
        _over_sharing_heads(_product(call, weights.to(value.dtype), gradient, 2, 2), value),
    ]
