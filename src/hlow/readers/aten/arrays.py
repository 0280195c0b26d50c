"""NumPy-like steps that many rules share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import DotDims, IndexingDims
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Expr, widened
from hlow.hlo.ir import Op

Dims = tuple[int, ...]
Operand = Expr | float


def literal(value: Any, dtype: DType) -> Expr:
    """Wraps integers and overflows floats, as torch's casts do."""
    with np.errstate(all="ignore"):
        return Expr(build.constant(np.asarray(value).astype(dtype.numpy), dtype))


def unreshaped(x: Expr) -> Expr:
    return Expr(x.node.operands[0]) if x.node.op is ops.RESHAPE else x


def reshape(x: Expr, dims: Iterable[int]) -> Expr:
    return unreshaped(x).reshaped(dims)


def permute(x: Expr, order: Iterable[int]) -> Expr:
    return Expr(build.transpose(x.node, order))


def move_axis(x: Expr, source: int, destination: int) -> Expr:
    order = list(range(len(x.dims)))
    order.insert(destination % len(order), order.pop(source))
    return permute(x, order)


def along(x: Expr, dims: Sequence[int], axes: Iterable[int]) -> Expr:
    """x lying along these axes, and repeated along the others."""
    return Expr(build.broadcast(x.node, dims, axes))


def expand(x: Expr, dims: Sequence[int]) -> Expr:
    """NumPy's broadcasting."""
    if x.dims == tuple(dims):
        return x
    if math.prod(x.dims) == math.prod(dims):
        return reshape(x, dims)
    axes = [axis for axis, size in enumerate(x.dims, len(dims) - len(x.dims)) if size != 1]
    return along(reshape(x, (dims[axis] for axis in axes)), dims, axes)


def cast(x: Operand, dtype: DType) -> Expr:
    if not isinstance(x, Expr):
        return literal(x, dtype)
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        x = x.to(dtypes.S32)  # so that it wraps; HLO would saturate
    return x.to(dtype)


def filled(x: Operand, dims: Sequence[int], dtype: DType) -> Expr:
    return expand(cast(x, dtype), dims)


def wide(x: Expr) -> Expr:
    return x.to(widened(x.dtype))


def axis_of(x: Expr, dim: int) -> int:
    return dim % max(len(x.dims), 1)


def at_least_1d(x: Expr) -> Expr:
    return x if x.dims else x.reshaped([1])


def other_axes(x: Expr, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(x.dims)) if axis not in axes]


def identity(op: Op, dtype: DType) -> Any:
    if op not in (ops.MAXIMUM, ops.MINIMUM):
        return int(op in (ops.MULTIPLY, ops.AND))
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        return limits.min if op is ops.MAXIMUM else limits.max
    low, high = (-math.inf, math.inf) if dtype.is_float else (False, True)
    return low if op is ops.MAXIMUM else high


def reduce(op: Op, x: Expr, axes: Iterable[int]) -> Expr:
    axes = sorted(axes)
    return Expr(build.reduce(op, x.node, identity(op, x.dtype), axes)) if axes else x


def unreduced(total: Expr, x: Expr, axes: Sequence[int]) -> Expr:
    """A reduction of x over these axes, broadcast back."""
    return along(total, x.dims, other_axes(x, axes))


def contract(x: Expr, y: Expr, x_axis: int, y_axis: int, batch_rank: int = 0) -> Expr:
    """A product whose sums are not yet rounded to a narrow type."""
    batch = tuple(range(batch_rank))
    dims = DotDims((x_axis % len(x.dims),), (y_axis % len(y.dims),), batch, batch)
    return Expr(build.dot(x.node, y.node, dims, widened(x.dtype)))


def take(x: Expr, axis: int, indices: Expr) -> Expr:
    """As `numpy.take`, with indices clamped."""
    count = len(indices.dims)
    window = (*range(axis), *range(axis + count, len(x.dims) + count - 1))
    sizes = (*x.dims[:axis], 1, *x.dims[axis + 1 :])
    dims = IndexingDims(window, (axis,), (axis,), count)
    return Expr(build.make(ops.GATHER, x.node, indices.node, dims=dims, sizes=sizes))


def each_axis(values: Sequence[int] | int, count: int) -> Dims:
    """torch lets one number stand for all spatial axes."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * count if len(values) == 1 else values
