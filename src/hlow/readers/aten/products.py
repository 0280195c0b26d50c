"""Matrix products. torch flattens their batch dimensions; undoing that keeps reshapes out of fusions."""

from __future__ import annotations

from typing import Any

from hlow.hlo.formulas.expression import Term
from hlow.readers.aten.arrays import contract, expand, filled, reshape, unreshaped
from hlow.readers.aten.table import OpCall, rule


def _unflattened(x: Term, kept: int) -> Term:
    """x before its leading dimensions were merged, if the last `kept` were left alone."""
    source = unreshaped(x)
    return source if len(source.dims) > len(x.dims) and source.dims[-kept:] == x.dims[-kept:] else x


@rule("mm")
def _matrix_product(call: OpCall, x: Term, y: Term) -> Term:
    return contract(_unflattened(x, 1), y, -1, 0)


rule("mv dot")(lambda call, x, y: contract(x, y, -1, 0))
rule("_int_mm")(lambda call, x, y: contract(x.to(call.dtype), y.to(call.dtype), -1, 0))


@rule("addmm")
def _product_plus(call: OpCall, bias: Term, x: Term, y: Term, beta: Any, alpha: Any) -> Term:
    result = _matrix_product(call, x, y)
    if alpha != 1:
        result *= filled(alpha, result.dims, result.dtype)
    if beta == 0:
        return result
    bias = bias.to(result.dtype)
    if beta != 1:
        bias *= filled(beta, bias.dims, bias.dtype)
    if len(bias.dims) == 2:
        bias = reshape(expand(bias, call.dims), result.dims)
    return result + expand(bias, result.dims)


@rule("bmm")
def _batched_product(call: OpCall, x: Term, y: Term) -> Term:
    batch = max((_unflattened(each, 2).dims[:-2] for each in (x, y)), key=len)
    x, y = (reshape(each, batch + each.dims[1:]) for each in (x, y))
    return contract(x, y, -1, -2, len(batch))
