"""select-and-scatter, the gradient of pooling.

A reduce-window finds the position that wins each window. Each element then collects from the few windows that
cover it, which is elementwise and parallel; where many windows overlap, a scatter delivers instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from hlow.hlo import build, ops
from hlow.hlo.attributes import IndexingDims, Padding, WindowDim
from hlow.hlo.formulas.expression import Term, counting_type, linear_index, where
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, ceil_div
from hlow.hlo.sizes import Size, maximum
from hlow.passes.scalar_functions import apply_elementwise

_MAX_COVERING_WINDOWS = 16
_NOWHERE = -1  # the position of padding, which never wins


def _positions(x: Node, axes: Sequence[int]) -> Term:
    count = math.prod(x.dims[axis] for axis in axes)
    return linear_index(x.dims, axes, counting_type(count))


def _winners(node: Node, positions: Term) -> Node:
    x = node.operands[0]

    def prefers(first: Node, second: Node) -> Term:
        return Term(apply_elementwise(node.attrs["select"], [first, second]))

    def combine(a: Node, a_at: Node, b: Node, b_at: Node) -> Node:
        # `select` always sees the earlier element first, so ties fall alike in any order of reduction.
        a_is_earlier = Term(a_at) < Term(b_at)
        a_wins = where(a_is_earlier, prefers(a, b), ~prefers(b, a))
        keep = (Term(b_at).equals(_NOWHERE) | (Term(a_at).differs(_NOWHERE) & a_wins)).node
        return build.tuple_([build.select(keep, a, b), build.select(keep, a_at, b_at)])

    combiner = build.computation("winner", [ArrayShape(x.dtype), ArrayShape(positions.dtype)] * 2, combine)
    initials = build.constant(0, x.dtype), build.constant(_NOWHERE, positions.dtype)
    window = node.attrs["window"]
    pairs = build.make(ops.REDUCE_WINDOW, x, positions.node, *initials, window=window, to_apply=combiner)
    return build.element(pairs, 1)


def _shifted(x: Node, fill: Node, offsets: Sequence[int], dims: Sequence[int]) -> Node:
    """The array of `dims` that has x at `offsets`, cropped or filled as need be."""
    edges = [Padding(low, size - low - old) for low, size, old in zip(offsets, dims, x.dims)]
    if any(isinstance(amount, Size) for edge in edges for amount in edge):
        return build.pad(x, fill, edges)
    padded = build.pad(x, fill, (Padding(max(edge.low, 0), max(edge.high, 0)) for edge in edges))
    starts = [max(-edge.low, 0) for edge in edges]
    return build.slice_(padded, starts, (start + size for start, size in zip(starts, dims)))


def _covering(along: WindowDim) -> int:
    """How many windows at most cover one element."""
    return (along.size - 1) * along.dilation // along.stride + 1


def _collect(node: Node) -> Node:
    x, source, initial = node.operands
    window = node.attrs["window"]
    positions = _positions(x, [axis for axis, along in enumerate(window) if along != WindowDim(1)])
    winners, nowhere = _winners(node, positions), build.constant(_NOWHERE, positions.dtype)

    # Cut each padded axis into cells of one stride. Window w starts in cell w and reaches a few cells on.
    cells = [maximum(ceil_div(size + along.low, along.stride), 0) for size, along in zip(x.dims, window)]
    split_dims: list[int] = []
    cell_axes = []
    for count, along in zip(cells, window):
        cell_axes.append(len(split_dims))
        split_dims += [count, along.stride] if along.stride > 1 else [count]

    def from_window(values: Node, fill: Node, back: Sequence[int]) -> Node:
        """For each element, the value of the window that starts `back` cells before it."""
        spread = build.broadcast(_shifted(values, fill, back, cells), split_dims, cell_axes)
        merged = build.reshape(spread, (count * along.stride for count, along in zip(cells, window)))
        return _shifted(merged, fill, [-along.low for along in window], x.dims)

    total = build.broadcast(initial, x.dims, ())
    for back in itertools.product(*(reversed(range(_covering(along))) for along in window)):
        won = positions.equals(Term(from_window(winners, nowhere, back)))
        updated = apply_elementwise(node.attrs["scatter"], [total, from_window(source, initial, back)])
        total = build.select(won.node, updated, total)
    return total


def _deliver(node: Node) -> Node:
    x, source, initial = node.operands
    winners = _winners(node, _positions(x, range(x.rank)))
    blank = build.broadcast(initial, (x.array.size,), ())
    dims = IndexingDims(window=(), collapsed=(0,), index_map=(0,), index_vector_dim=winners.rank)
    flat = build.make(ops.SCATTER, blank, winners, source, dims=dims, to_apply=node.attrs["scatter"])
    return build.reshape(flat, x.dims)


def select_and_scatter(node: Node) -> Node:
    x, source, initial = node.operands
    if x.array.size == 0 or source.array.size == 0:
        return build.broadcast(initial, x.dims, ())
    window = node.attrs["window"]
    few = math.prod(map(_covering, window)) <= _MAX_COVERING_WINDOWS
    return _collect(node) if few and all(along.base_dilation == 1 for along in window) else _deliver(node)
