"""Keeps rows merged for as long as ops treat each alike, as a transformer does between attentions.

    add(reshape(x), reshape(y)) -> reshape(add(x, y))

A reshape that splits `batch * length` has to move rows, and a matmul over merged rows has fuller tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from hlow.hlo import build, ops
from hlow.hlo.attributes import DotDims, Padding
from hlow.hlo.ir import Module, Node, Op
from hlow.hlo.rewrite import rewrite_module
from hlow.passes.padding.padder import varying_axes
from hlow.passes.padding.reshapes import dense_dims, is_dense

_LONG_ROW = 8  # elements; shorter rows move hardly faster than single elements


def _lead(x: Node) -> int:
    """How many axes would be merged."""
    return 0 if x.is_tuple or is_dense(x.dims) else varying_axes(x.dims)[-1] + 1


def _is_merged(x: Node) -> bool:
    return bool(_lead(x)) and x.op is ops.RESHAPE and is_dense(x.operands[0].dims)


def _merged(x: Node) -> Node:
    dims, lead = dense_dims(x.dims), _lead(x)
    if _is_alike_in_all_rows(x):
        return build.broadcast(x.operands[0], dims, _shifted(x.attrs["dimensions"], lead))
    return build.reshape(x.operands[0] if x.op is ops.RESHAPE else x, dims)


def _is_alike_in_all_rows(x: Node) -> bool:
    return x.op is ops.BROADCAST and all(d >= _lead(x) for d in x.attrs["dimensions"])


def _shifted(axes: Iterable[int], lead: int) -> tuple[int, ...]:
    """Where these axes are once the first `lead` have become one."""
    return tuple(dict.fromkeys(max(axis - lead + 1, 0) for axis in axes))


def _all_merged(arrays: Iterable[Node]) -> list[Node] | None:
    """Unless none is yet, or the others would have to move element by element."""
    arrays = list(arrays)
    if not any(map(_is_merged, arrays)):
        return None
    moved = [x for x in arrays if not _is_merged(x) and not _is_alike_in_all_rows(x)]
    is_cheap = all(math.prod(x.dims[_lead(x) :]) >= _LONG_ROW for x in moved)
    return [*map(_merged, arrays)] if is_cheap else None


def _elementwise(node: Node) -> Node | None:
    operands = _all_merged(node.operands)
    return build.make(node.op, *operands, shape=node.shape, **node.attrs) if operands else None


def _broadcast(node: Node) -> Node | None:
    (x,), axes = node.operands, node.attrs["dimensions"]
    lead = _lead(x)
    if not _is_merged(x) or lead != _lead(node) or axes[:lead] != tuple(range(lead)):
        return None
    return build.broadcast(_merged(x), dense_dims(node.dims), _shifted(axes, lead))


def _reduce(node: Node) -> Node | None:
    x, axes = node.operands[0], node.attrs["dimensions"]
    if node.is_tuple or not _is_merged(x) or sum(axis < _lead(x) for axis in axes) not in (0, _lead(x)):
        return None
    summed = _shifted(axes, _lead(x))
    return build.make(ops.REDUCE, _merged(x), node.operands[1], dimensions=summed, to_apply=node.called[0])


def _dot(node: Node) -> Node | None:
    (x, y), dims = node.operands, node.dot_dims
    lead = _lead(x)
    if not lead or dims.lhs_batch:
        return None
    rows = tuple(range(lead))
    if dims.lhs_contracting == rows == dims.rhs_contracting and _lead(y) == lead:  # a weight's gradient
        if not (factors := _all_merged((x, y))):
            return None
        return build.contraction_like(node, factors[0], factors[1], dims=DotDims((0,), (0,)))
    if not dims.lhs_contracting or min(dims.lhs_contracting) < lead or varying_axes(y.dims):
        return None
    numbers = dims._replace(lhs_contracting=_shifted(dims.lhs_contracting, lead))
    return build.contraction_like(node, _merged(x), y, dims=numbers)


def _slice(node: Node) -> Node | None:
    (x,), lead = node.operands, _lead(node)
    if not _is_merged(x) or lead != _lead(x) or node.dims[:lead] != x.dims[:lead]:
        return None
    rows, attrs = _merged(x), node.attrs
    starts, limits, strides = attrs["starts"][lead:], attrs["limits"][lead:], attrs["strides"][lead:]
    return build.slice_(rows, (0, *starts), (rows.dims[0], *limits), (1, *strides))


def _pad(node: Node) -> Node | None:
    (x, fill), padding, lead = node.operands, node.attrs["padding"], _lead(node)
    if not _is_merged(x) or lead != _lead(x) or set(padding[:lead]) != {Padding()}:
        return None
    return build.pad(_merged(x), fill, padding[lead - 1 :])


def _concatenate(node: Node) -> Node | None:
    axis, lead = node.attrs["dimension"], _lead(node)
    parts = _all_merged(node.operands) if axis >= lead > 0 else None
    return build.concatenate(parts, axis - lead + 1) if parts else None


def _gather(node: Node) -> Node | None:
    (x, indices), dims, lead = node.operands, node.indexing_dims, _lead(node)
    picks_rows = lead == _lead(indices) <= min((dims.index_vector_dim, *dims.window))
    if not _is_merged(indices) or not picks_rows or dims.operand_batch:
        return None
    numbers = dims._replace(
        window=_shifted(dims.window, lead), index_vector_dim=dims.index_vector_dim - lead + 1
    )
    return build.make(ops.GATHER, x, _merged(indices), dims=numbers, sizes=node.attrs["sizes"])


def _reshape(node: Node) -> Node | None:
    (x,) = node.operands
    return x.operands[0] if x.op is ops.RESHAPE else None


# Each gives the node's elements in their order, in any shape.
_RULES: dict[Op, Callable[[Node], Node | None]] = {
    ops.BROADCAST: _broadcast,
    ops.REDUCE: _reduce,
    ops.DOT: _dot,
    ops.SLICE: _slice,
    ops.PAD: _pad,
    ops.CONCATENATE: _concatenate,
    ops.GATHER: _gather,
    ops.RESHAPE: _reshape,
}


def keep_rows_dense(module: Module) -> Module:
    def rule(node: Node) -> Node | None:
        find = _elementwise if ops.is_elementwise(node) else _RULES.get(node.op)
        found = find and find(node)
        return found and build.reshape(found, node.dims)

    return rewrite_module(module, rule)
