"""The axes along which a node can be computed a part at a time, and the node that computes such a part."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from hlow.hlo import dtypes, ops
from hlow.hlo.attributes import Dims
from hlow.hlo.combiners import can_reorder, plain_ops
from hlow.hlo.ir import Node, Op
from hlow.hlo.iteration import VIEWS, dot_axes, iteration, result_dims
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.passes.fusion.operand_indices import preserved_axes

_REARRANGING = VIEWS | {ops.PAD, ops.CONCATENATE}
_OTHERS = {ops.IOTA, ops.DOT, ops.REDUCE, ops.TOPK, ops.GATHER}


class Axes(NamedTuple):
    sizes: Dims
    result: Dims  # the axis along each dimension of the result
    operands: list[dict[int, int]]  # dimension -> axis; a dimension that is left out is read whole
    separable: Collection[int]

    @property
    def reduced(self) -> list[int]:
        return [axis for axis in range(len(self.sizes)) if axis not in self.result]


def has_axes(node: Node) -> bool:
    if node.op in (ops.SCATTER, ops.REDUCE_WINDOW):
        return not node.is_tuple
    return ops.is_elementwise(node) or node.op in _REARRANGING or node.op in _OTHERS


def axes_of(node: Node) -> Axes:
    dims = result_dims(node)
    own = tuple(range(len(dims)))
    if node.op is ops.DOT:
        sizes = iteration(node).sizes
        return Axes(sizes, own, [dict(enumerate(axes)) for axes in dot_axes(node)], range(len(sizes)))
    if node.op is ops.REDUCE:
        sizes = node.operands[0].dims
        kept = tuple(d for d in range(len(sizes)) if d not in node.attrs["dimensions"])
        operands = [{d: d for d in range(x.rank)} for x in node.operands]
        return Axes(sizes, kept, operands, range(len(sizes)) if combining_op(node) else kept)
    if node.op is ops.TOPK:
        return Axes(dims, own, [{d: d for d in own[:-1]}], own[:-1])
    if node.op is ops.SCATTER:
        return _scatter_axes(node)
    operands = [preserved_axes(node, position) for position in range(len(node.operands))]
    if node.op in (ops.IOTA, ops.BROADCAST):
        return Axes(dims, own, operands, own)
    return Axes(dims, own, operands, {axis for operand in operands for axis in operand.values()})


def _scatter_axes(node: Node) -> Axes:
    numbers = node.indexing_dims
    picks = [d for d in range(node.operands[2].rank) if d not in numbers.window]
    of_indices = dict(zip(numbers.indices_batch, numbers.operand_batch))
    of_updates = {picks[d - (d > numbers.index_vector_dim)]: axis for d, axis in of_indices.items()}
    of_target = {d: d for d in numbers.operand_batch}
    return Axes(node.dims, tuple(range(node.rank)), [of_target, of_indices, of_updates], of_target)


def combining_op(node: Node) -> Op | None:
    """What joins the results for parts of a reduced axis. A narrow float's parts would each be rounded."""
    if node.is_tuple or not can_reorder(node):
        return None
    found = [ops.ADD] if node.op is ops.DOT else plain_ops(node.attrs["to_apply"])
    is_narrow = node.dtype.is_float and node.dtype not in (dtypes.F32, dtypes.F64)
    if not found or (is_narrow and found[0] in (ops.ADD, ops.MULTIPLY)):
        return None
    return found[0]


def resized(node: Node, axes: Axes, sizes: Sequence[int], operands: Sequence[Node]) -> Node:
    """The node on parts of its operands, along whose axes it has these sizes."""
    dims = tuple(sizes[axis] for axis in axes.result)
    arrays = tuple(ArrayShape(leaf.dtype, dims) for leaf in leaves(node.shape))
    shape: Shape = TupleShape(arrays) if node.is_tuple else arrays[0]
    attrs: dict[str, Any] = dict(node.attrs)
    for key in {"limits", "sizes"} & attrs.keys():
        kept = axes.operands[0]
        attrs[key] = tuple(min(sizes[kept[d]], old) if d in kept else old for d, old in enumerate(attrs[key]))
    return Node(node.op, shape, tuple(operands), attrs, node.name, node.metadata)
