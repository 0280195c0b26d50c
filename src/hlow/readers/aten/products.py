"""Matrix products. torch flattens their batch dimensions; undoing that keeps reshapes out of fusions."""

from __future__ import annotations

from typing import Any

import torch

from hlow.hlo import ops
from hlow.hlo.dtypes import F64, S32
from hlow.hlo.formulas.expression import Term
from hlow.readers.aten.arrays import contract, expand, filled, reduce, reshape, unreshaped
from hlow.readers.aten.dequantised import Dequantised, as_dequantised, scaled
from hlow.readers.aten.table import OpCall, rule


def _unflattened(x: Term, kept: int) -> Term:
    """x before its leading dimensions were merged, if the last `kept` were left alone."""
    source = unreshaped(x)
    return source if len(source.dims) > len(x.dims) and source.dims[-kept:] == x.dims[-kept:] else x


def _in_integers(x: Dequantised, y: Dequantised, batch_rank: int) -> Term:
    a, b = x.codes.to(S32), y.codes.to(S32)
    sums = contract(a, b, -1, -2, batch_rank)
    of_rows = reshape(reduce(ops.ADD, a, [len(a.dims) - 1]), [*a.dims[:-1], 1])
    of_rows -= expand(x.zero, of_rows.dims) * filled(a.dims[-1], of_rows.dims, S32)
    of_columns = reshape(reduce(ops.ADD, b, [batch_rank]), [*b.dims[:-2], 1, b.dims[-1]])
    for zero, total in (x.zero, of_columns), (y.zero, of_rows):
        sums -= expand(zero, sums.dims) * expand(total, sums.dims)
    return scaled(sums, x.scale, y.scale)


def matrix_product(call: OpCall, x: Term, y: Term, batch_rank: int = 0) -> Term:
    """x[batch, rows, depth] @ y[batch, depth, columns], unrounded. The rows may have several axes."""
    left, right = (as_dequantised(each, call.scope.dequantised) for each in (x, y))
    if left and right and x.dtype is not F64 and left.can_sum_along([-1]) and right.can_sum_along([-2]):
        return _in_integers(left, right, batch_rank)
    return contract(*call.scope.precision.of_matmul(x, y), -1, -2, batch_rank)


@rule("mm")
def _matrix_product(call: OpCall, x: Term, y: Term) -> Term:
    return matrix_product(call, _unflattened(x, 1), y)


rule("mv dot")(lambda call, x, y: contract(x, y, -1, 0))
rule("_int_mm")(lambda call, x, y: contract(_unflattened(x, 1).to(call.dtype), y.to(call.dtype), -1, 0))


@rule("higher_order::out_dtype", unless=lambda op, *_: op is not torch.ops.aten.mm.default)
def _product_of_type(call: OpCall, _op: Any, _dtype: Any, x: Term, y: Term) -> Term:
    dtype = x.dtype if x.dtype.is_float and call.dtype.is_integer else call.dtype
    return contract(_unflattened(x, 1).to(dtype), y.to(dtype), -1, 0)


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
    return matrix_product(call, x, y, len(batch))
