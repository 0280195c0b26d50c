"""The loops that compute a node: what fusion and code generation agree on."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.attributes import Dims
from hlow.hlo.combiners import cumulative_axis
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves

CONTRACTIONS = (ops.DOT, ops.CONVOLUTION)
UPDATES = (ops.DYNAMIC_UPDATE_SLICE, ops.SCATTER)

VIEWS = frozenset({ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.REVERSE, ops.DYNAMIC_SLICE})
_POINTWISE = VIEWS | {ops.IOTA, ops.PAD, ops.CONCATENATE, ops.GATHER, ops.BITCAST_CONVERT}

_UNROLLED_REDUCTION = 4  # elements for each result
_SMALL_ARRAY = 64  # elements

# The least that pays for register tiles. A long, ungrouped sum pays with a column fewer.
_MIN_ROWS, _MIN_COLUMNS, _MIN_DEPTH, _MIN_PRODUCTS = 2, 4, 6, 1024
_LONG_SUM = 32

# The least that pays for padding an image tile by tile.
_MIN_IMAGE_BYTES, _MIN_CHANNELS = 1536 * 1024, 16
_MIN_WINDOWS_ACROSS = 4  # a filter's gradient has a window about as large as its image


class Iteration(NamedTuple):
    sizes: Dims
    result: Dims | None  # the axis that each result dimension runs along; None for an update in place
    reduced: Dims = ()
    serial: Dims = ()  # axes that must run in order


def is_pointwise(node: Node) -> bool:
    """Whether any one element is a short expression, which the loops of a consumer could evaluate."""
    if node.op is ops.REDUCE:
        return not node.is_tuple and node.operands[0].array.size <= _UNROLLED_REDUCTION * node.array.size
    if node.op is ops.DYNAMIC_UPDATE_SLICE:
        return node.array.size <= max(2 * node.operands[1].array.size, _SMALL_ARRAY)
    return ops.ELEMENTWISE in node.op.traits or node.op in _POINTWISE


def has_loops(node: Node) -> bool:
    return is_pointwise(node) or node.op in (ops.REDUCE, ops.REDUCE_WINDOW, *CONTRACTIONS, *UPDATES)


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
    if node.op is ops.SCATTER:
        sizes, numbers = node.operands[-1].dims, node.attrs["dims"]
        picks = [d for d in range(len(sizes)) if d not in numbers.window]
        batch = {picks[d - (d > numbers.index_vector_dim)] for d in numbers.indices_batch}
        return Iteration(sizes, None, (), tuple(d for d in picks if d not in batch))
    if cumulative := cumulative_axis(node):
        return Iteration(dims, own, (), cumulative[:1])
    if node.op is ops.DOT:
        inner = tuple(node.operands[0].dims[d] for d in node.attrs["dims"].lhs_contracting)
    else:
        inner = tuple(window.size for window in node.attrs["window"])
        if node.op is ops.CONVOLUTION:
            inner += (node.operands[1].dims[node.attrs["dims"].kernel_input],)
    return Iteration(dims + inner, own, tuple(range(len(dims), len(dims) + len(inner))))


class Matmul(NamedTuple):
    """A contraction as a batch of [rows, depth] @ [depth, columns], with the axes of rows and columns."""

    rows: int
    columns: int
    depth: int
    row_axes: Dims
    column_axes: Dims


def as_matmul(node: Node) -> Matmul | None:
    """None unless the node is a contraction that reuses both operands enough to pay for register tiles."""
    if node.op not in CONTRACTIONS:
        return None
    sizes, numbers, rank = iteration(node).sizes, node.attrs["dims"], node.rank
    if node.op is ops.DOT:
        batch = len(numbers.lhs_batch)
        split = batch + len(numbers.lhs_free(node.operands[0].rank))
        row_axes, column_axes = tuple(range(batch, split)), tuple(range(split, rank))
    elif numbers.output_feature != rank - 1:  # Its vectors run along the rows of the image.
        return None
    else:
        row_axes, column_axes = (numbers.output_batch, *numbers.output_spatial), (numbers.output_feature,)
    rows, columns = (math.prod(sizes[axis] for axis in axes) for axes in (row_axes, column_axes))
    groups = node.attrs.get("feature_group_count", 1)
    columns //= groups
    depth = math.prod(sizes[rank:])
    min_columns = _MIN_COLUMNS - 1 if depth >= _LONG_SUM and groups == 1 else _MIN_COLUMNS
    is_thin = rows < _MIN_ROWS or columns < min_columns or depth < _MIN_DEPTH
    if is_thin or rows * columns * depth < _MIN_PRODUCTS:
        return None
    return Matmul(rows, columns, depth, row_axes, column_axes)


def pads_its_input(node: Node) -> bool:
    """Whether it is a convolution whose padded input is too large to store, and can be made tile by tile."""
    if node.op is not ops.CONVOLUTION or node.attrs["feature_group_count"] > 1 or not node.dtype.is_float:
        return False
    image = node.operands[0]
    if image.dtype is not node.dtype:  # A matrix unit wants it packed into words.
        return False
    if image.op is not ops.PAD or image.array.nbytes < _MIN_IMAGE_BYTES or image.dims[-1] < _MIN_CHANNELS:
        return False
    edges, taps = image.attrs["padding"], node.operands[1].dims[:-2]
    is_forward = all(_MIN_WINDOWS_ACROSS * size <= extent for size, extent in zip(taps, image.dims[1:]))
    adds_borders = all(edge.interior == 0 and min(edge.low, edge.high) >= 0 for edge in edges)
    return is_forward and adds_borders and not any(edges[-1])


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
