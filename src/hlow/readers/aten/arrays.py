"""NumPy-like steps that many rules share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import DotDims, IndexingDims
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, widened
from hlow.hlo.ir import Op

Dims = tuple[int, ...]
Operand = Term | float


def literal(value: Any, dtype: DType) -> Term:
    """Wraps integers and overflows floats, as torch's casts do."""
    with np.errstate(all="ignore"):
        return Term(build.constant(np.asarray(value).astype(dtype.numpy), dtype))


def unreshaped(x: Term) -> Term:
    return Term(x.node.operands[0]) if x.node.op is ops.RESHAPE else x


def reshape(x: Term, dims: Iterable[int]) -> Term:
    return unreshaped(x).reshaped(dims)


def permute(x: Term, order: Iterable[int]) -> Term:
    return Term(build.transpose(x.node, order))


def move_axis(x: Term, source: int, destination: int) -> Term:
    order = list(range(len(x.dims)))
    order.insert(destination % len(order), order.pop(source))
    return permute(x, order)


def along(x: Term, dims: Sequence[int], axes: Iterable[int]) -> Term:
    """x lying along these axes, and repeated along the others."""
    return Term(build.broadcast(x.node, dims, axes))


def expand(x: Term, dims: Sequence[int]) -> Term:
    """NumPy's broadcasting."""
    if x.dims == tuple(dims):
        return x
    if math.prod(x.dims) == math.prod(dims):
        return reshape(x, dims)
    axes = [axis for axis, size in enumerate(x.dims, len(dims) - len(x.dims)) if size != 1]
    return along(reshape(x, (dims[axis] for axis in axes)), dims, axes)


def cast(x: Operand, dtype: DType) -> Term:
    if not isinstance(x, Term):
        return literal(x, dtype)
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        x = x.to(dtypes.S32)  # so that it wraps; HLO would saturate
    return x.to(dtype)


def filled(x: Operand, dims: Sequence[int], dtype: DType) -> Term:
    return expand(cast(x, dtype), dims)


def wide(x: Term) -> Term:
    return x.to(widened(x.dtype))


def axis_of(x: Term, dim: int) -> int:
    return dim % max(len(x.dims), 1)


def at_least_1d(x: Term) -> Term:
    return x if x.dims else x.reshaped([1])


def other_axes(x: Term, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(x.dims)) if axis not in axes]


def identity(op: Op, dtype: DType) -> Any:
    if op not in (ops.MAXIMUM, ops.MINIMUM):
        return int(op in (ops.MULTIPLY, ops.AND))
    low, high = dtype.bounds
    return low if op is ops.MAXIMUM else high


def reduce(op: Op, x: Term, axes: Iterable[int]) -> Term:
    axes = sorted(axes)
    return Term(build.reduce(op, x.node, identity(op, x.dtype), axes)) if axes else x


def unreduced(total: Term, x: Term, axes: Sequence[int]) -> Term:
    """A reduction of x over these axes, broadcast back."""
    return along(total, x.dims, other_axes(x, axes))


def contract(x: Term, y: Term, x_axis: int, y_axis: int, batch_rank: int = 0) -> Term:
    """A product whose sums are not yet rounded to a narrow type."""
    batch = tuple(range(batch_rank))
    dims = DotDims((x_axis % len(x.dims),), (y_axis % len(y.dims),), batch, batch)
    return Term(build.dot(x.node, y.node, dims, widened(x.dtype)))


def take(x: Term, axis: int, indices: Term) -> Term:
    """As `numpy.take`, with indices clamped."""
    count = len(indices.dims)
    window = (*range(axis), *range(axis + count, len(x.dims) + count - 1))
    sizes = (*x.dims[:axis], 1, *x.dims[axis + 1 :])
    dims = IndexingDims(window, (axis,), (axis,), count)
    return Term(build.make(ops.GATHER, x.node, indices.node, dims=dims, sizes=sizes))


def each_axis(values: Sequence[int] | int, count: int) -> Dims:
    """torch lets one number stand for all spatial axes."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * count if len(values) == 1 else values
