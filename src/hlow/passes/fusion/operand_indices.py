"""What a node does to the indices with which its operands are read."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.attributes import Padding, WindowDim
from hlow.hlo.ir import Node
from hlow.hlo.iteration import dot_axes, is_pointwise, reshape_groups

_MAX_DEPTH = 120  # Code generation recurses over an expression.
_MAX_TERMS = 64
_MAX_FACTOR = 1 << 28  # Times the extent of a loop, this still fits in 64 bits.


class Nesting(NamedTuple):
    """How involved the expression for an element has become, on the way from a stage to one of its inputs."""

    depth: int = 0
    terms: int = 1  # how often an index repeats a loop's variable, once it is written out
    factor: int = 1  # the most that an index multiplies a variable by

    def through(self, step: Nesting) -> Nesting:
        """At the operands of a node that adds this much."""
        return Nesting(self.depth + step.depth, self.terms * step.terms, self.factor * step.factor)

    def or_worse(self, other: Nesting) -> Nesting:
        return Nesting(*map(max, self, other))

    def has_room_for(self, step: Nesting) -> bool:
        """One node alone does no harm, however large. It is chains that compound."""
        return not (
            self.depth > _MAX_DEPTH
            or (step.terms > 1 and self.terms > 1 and self.terms * step.terms > _MAX_TERMS)
            or (step.factor > 1 and self.factor > 1 and self.factor * step.factor > _MAX_FACTOR)
        )


_PLAIN = Nesting(depth=1)


def added_nesting(node: Node) -> Nesting:
    op = node.op
    if op is ops.RESHAPE:
        # Each group's indices are multiplied into one, which is then divided up again.
        groups = reshape_groups(node.operands[0].dims, node.dims)
        terms = max((len(source) for source, _ in groups), default=1)
        factor = max((math.prod(node.dims[d] for d in target[1:]) for _, target in groups), default=1)
        return Nesting(1, terms, factor)
    if op is ops.SLICE:
        return Nesting(1, factor=max(node.attrs["strides"], default=1))
    if op is ops.CONCATENATE:  # a tree of choices
        return Nesting(depth=1 + (len(node.operands) - 1).bit_length())
    if op in (ops.PAD, ops.GATHER, ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE):
        return Nesting(depth=2)
    return _PLAIN


def preserved_axes(node: Node, position: int) -> dict[int, int]:
    """Operand dimension -> the node's loop axis, wherever the two run together over the same range."""
    op, operand, attrs = node.op, node.operands[position], node.attrs
    dims = range(operand.rank)
    if not dims:
        return {}
    if op is ops.BROADCAST:
        return dict(enumerate(attrs["dimensions"]))
    if op is ops.TRANSPOSE:
        return {source: axis for axis, source in enumerate(attrs["dimensions"])}
    if op is ops.RESHAPE:
        return {a[0]: b[0] for a, b in reshape_groups(operand.dims, node.dims) if len(a) == len(b) == 1}
    if op is ops.SPLIT_ROWS:
        axis = attrs["dimension"]
        return {d: d + (d > axis) * (len(attrs["sizes"]) - 1) for d in dims if d != axis}
    if op is ops.MERGE_ROWS:
        return {d: d for d in dims}
    if op is ops.REVERSE:
        return {d: d for d in dims if d not in attrs["dimensions"]}
    if op is ops.PAD:
        return {d: d for d in dims if attrs["padding"][d] == Padding()}
    if op is ops.REDUCE:
        kept = [d for d in dims if d not in attrs["dimensions"] or not is_pointwise(node)]
        return {d: axis for axis, d in enumerate(kept)}
    if op is ops.REDUCE_WINDOW:
        return {d: d for d in dims if attrs["window"][d] == WindowDim(1)}
    if op is ops.DOT:
        return dict(enumerate(dot_axes(node)[position]))
    if op is ops.CONVOLUTION:
        return _convolution_axes(node, position)
    if op is ops.GATHER:
        return _gather_axes(node, position)
    if op is ops.SCATTER:
        return {d: d for d in dims} if position > len(node.operands) // 2 else {}
    if op is ops.DYNAMIC_UPDATE_SLICE and not is_pointwise(node):
        return {d: d for d in dims}
    return {d: d for d in dims if operand.dims[d] == node.dims[d]}  # slices and concatenation


def _convolution_axes(node: Node, position: int) -> dict[int, int]:
    numbers = node.conv_dims
    if position == 1:
        return {numbers.kernel_output: numbers.output_feature}
    spatial = zip(node.attrs["window"], numbers.input_spatial, numbers.output_spatial)
    unwindowed = {d: axis for window, d, axis in spatial if window == WindowDim(1)}
    return {numbers.input_batch: numbers.output_batch} | unwindowed


def _gather_axes(node: Node, position: int) -> dict[int, int]:
    numbers, operand = node.indexing_dims, node.operands[position]
    batch = [axis for axis in range(node.rank) if axis not in numbers.window]
    if position == 1:
        return dict(zip((d for d in range(operand.rank) if d != numbers.index_vector_dim), batch))
    window = zip(numbers.operand_window(operand.rank), numbers.window)
    same = {d: axis for d, axis in window if operand.dims[d] == node.dims[axis]}
    paired = zip(numbers.operand_batch, numbers.indices_batch)
    return same | {d: batch[source - (source > numbers.index_vector_dim)] for d, source in paired}
