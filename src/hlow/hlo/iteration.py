"""The loops that compute a node: what fusion and code generation agree on."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.attributes import Dims
from hlow.hlo.combiners import cumulative_axis
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves

CONTRACTIONS = (ops.DOT, ops.CONVOLUTION)
UPDATES = (ops.DYNAMIC_UPDATE_SLICE, ops.SCATTER)

VIEWS = frozenset(
    {ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.REVERSE, ops.DYNAMIC_SLICE, ops.SPLIT_ROWS}
)
_POINTWISE = VIEWS | {ops.IOTA, ops.PAD, ops.CONCATENATE, ops.GATHER}
_OTHER_LOOPS = frozenset({ops.REDUCE, ops.REDUCE_WINDOW, ops.MERGE_ROWS, *CONTRACTIONS, *UPDATES})

_UNROLLED_REDUCTION = 4  # elements for each result
_SMALL_ARRAY = 64  # elements


class Iteration(NamedTuple):
    sizes: Dims
    result: Dims | None  # the axis that each result dimension runs along; None for an update or a merge
    reduced: Dims = ()
    serial: Dims = ()  # axes that must run in order


def is_pointwise(node: Node) -> bool:
    """Whether any one element is a short expression, which the loops of a consumer could evaluate."""
    if node.op is ops.REDUCE:
        return not node.is_tuple and node.operands[0].array.size <= _UNROLLED_REDUCTION * node.array.size
    if node.op is ops.DYNAMIC_UPDATE_SLICE:
        return node.array.size <= max(2 * node.operands[1].array.size, _SMALL_ARRAY)
    return ops.is_elementwise(node) or node.op in _POINTWISE


def has_loops(node: Node) -> bool:
    return is_pointwise(node) or node.op in _OTHER_LOOPS


def result_dims(node: Node) -> Dims:
    """The dimensions of the node, or of each array in it."""
    return leaves(node.shape)[0].dims


def iteration(node: Node) -> Iteration:
    dims = result_dims(node)
    own = tuple(range(len(dims)))
    if is_pointwise(node):
        return Iteration(dims, own)
    if node.op is ops.REDUCE:
        source, reduced = node.operands[0], tuple(sorted(node.attrs["dimensions"]))
        return Iteration(source.dims, tuple(d for d in range(source.rank) if d not in reduced), reduced)
    if node.op is ops.DYNAMIC_UPDATE_SLICE:
        return Iteration(node.operands[1].dims, None)
    if node.op is ops.MERGE_ROWS:  # To find where an element comes from would take divisions.
        return Iteration(node.operands[0].dims, None)
    if node.op is ops.SCATTER:
        sizes, numbers = node.operands[-1].dims, node.indexing_dims
        picks = [d for d in range(len(sizes)) if d not in numbers.window]
        batch = {picks[d - (d > numbers.index_vector_dim)] for d in numbers.indices_batch}
        return Iteration(sizes, None, (), tuple(d for d in picks if d not in batch))
    if cumulative := cumulative_axis(node):
        return Iteration(dims, own, (), cumulative[:1])
    if node.op is ops.DOT:
        inner = tuple(node.operands[0].dims[d] for d in node.dot_dims.lhs_contracting)
    else:
        inner = tuple(window.size for window in node.attrs["window"])
        if node.op is ops.CONVOLUTION:
            inner += (node.operands[1].dims[node.conv_dims.kernel_input],)
    return Iteration(dims + inner, own, tuple(range(len(dims), len(dims) + len(inner))))


def loop_limits(node: Node) -> Dims:
    """The sizes of its loops or, where it may skip padding, the `Size` at which each stops."""
    return node.attrs.get("loop_limits") or iteration(node).sizes


def axis_of_rows(node: Node) -> int | None:
    """Of a sort or a top-k: the outermost axis, if that counts rows, so that it can stop early along it."""
    if node.op not in (ops.SORT, ops.TOPK):
        return None
    dims = node.operands[0].dims
    return next((d for d in range(node.attrs.get("dimension", len(dims) - 1)) if dims[d] != 1), None)


class Matmul(NamedTuple):
    """A contraction as a batch of [rows, depth] @ [depth, columns], with the axes of rows and columns."""

    rows: int
    columns: int
    depth: int
    row_axes: Dims
    column_axes: Dims


def matmul_of(node: Node) -> Matmul:
    """Sorts the loop axes of a dot or a convolution. Those of the batch are what is left of the result's."""
    sizes, numbers = iteration(node).sizes, node.conv_dims
    if node.op is ops.DOT:
        left, right = dot_axes(node)
        row_axes = tuple(axis for axis in left if axis not in right)
        column_axes = tuple(axis for axis in right if axis not in left)
    else:
        row_axes, column_axes = (numbers.output_batch, *numbers.output_spatial), (numbers.output_feature,)
    rows = math.prod(sizes[axis] for axis in row_axes)
    columns = math.prod(sizes[axis] for axis in column_axes) // node.attrs.get("feature_group_count", 1)
    return Matmul(rows, columns, math.prod(sizes[node.rank :]), row_axes, column_axes)


def dot_axes(dot: Node) -> tuple[Dims, Dims]:
    """For each operand, the loop axis along each dimension. The loops are batch, rows, columns and depth."""
    numbers = dot.dot_dims
    free = itertools.count(len(numbers.lhs_batch))

    def axes(x: Node, batch: Dims, summed: Dims) -> Dims:
        shared = {d: n for n, d in enumerate(batch)} | {d: n for n, d in enumerate(summed, dot.rank)}
        return tuple([shared[d] if d in shared else next(free) for d in range(x.rank)])

    left = axes(dot.operands[0], numbers.lhs_batch, numbers.lhs_contracting)
    return left, axes(dot.operands[1], numbers.rhs_batch, numbers.rhs_contracting)


def pads_its_input(node: Node) -> bool:
    """Whether it is a convolution whose padded input could be made tile by tile, and read where it lies."""
    if node.op is not ops.CONVOLUTION or node.attrs["feature_group_count"] > 1 or not node.dtype.is_float:
        return False
    image = node.operands[0]
    if image.op is not ops.PAD or image.dtype is not node.dtype:
        return False
    edges = image.attrs["padding"]
    adds_borders = all(edge.interior == 0 and min(edge.low, edge.high) >= 0 for edge in edges)
    return adds_borders and not any(edges[-1])


def reshape_groups(source: Dims, target: Dims) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of source and target dimensions that hold the same elements. Size 1 is left out."""
    left = [d for d, size in enumerate(source) if size != 1][::-1]
    right = [d for d, size in enumerate(target) if size != 1][::-1]
    groups = []
    while left:
        these, those = [left.pop()], [right.pop()]
        here, there = source[these[0]], target[those[0]]
        while here != there:
            if here < there:
                these.append(left.pop())
                here *= source[these[-1]]
            else:
                those.append(right.pop())
                there *= target[those[-1]]
        groups.append((these, those))
    return groups


def rough_cost(node: Node) -> int:
    """Vector instructions for one element of a pointwise node."""
    op = node.op
    if ops.APPROXIMATE in op.traits or op is ops.REMAINDER:
        return 16
    if op in (ops.DIVIDE, ops.SQRT, ops.GATHER):
        return 4
    return 0 if op in VIEWS or op in (ops.IOTA, ops.CONSTANT, ops.BITCAST_CONVERT) else 1
