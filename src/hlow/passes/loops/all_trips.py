"""What a loop's body computes without needing an earlier trip, as one array made before the loop."""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.ir import Node, post_order
from hlow.passes.fold import is_literal
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.simplify.arithmetic import number
from hlow.passes.simplify.elementwise import applied_to

_MAX_INDEX_DEPTH = 6
# The loop may go on computing an array too, so only a short expression is worth repeating outside it.
# Scalars are free, since outside the loop a vector takes many trips at once.
_MOST_REPEATED_DEPTH = 7


def _progression(loop: OpenLoop, index: Node, depth: int = 0) -> tuple[int, int] | None:
    """The index on the first trip, and what each trip adds to it."""
    if (value := number(index)) is not None:
        return value, 0
    if index in loop.initial:
        start, step = number(loop.initial[index]), loop.step(index)
        return None if start is None or step is None else (start, step)
    if index.op not in (ops.ADD, ops.SUBTRACT) or depth > _MAX_INDEX_DEPTH:
        return None
    x, y = (_progression(loop, operand, depth + 1) for operand in index.operands)
    sign = 1 if index.op is ops.ADD else -1
    return x and y and (x[0] + sign * y[0], x[1] + sign * y[1])


def runs_backwards(loop: OpenLoop, array: Node, row: Node, index: Node, trips: int) -> bool | None:
    """None unless each trip takes the next row of the array, from one end to the other."""
    fits = array.dims[0] == trips < 2**31 and row.dims == (1, *array.dims[1:]) and index.dtype.bits >= 32
    return {(0, 1): False, (trips - 1, -1): True}.get(_progression(loop, index) or (0, 0)) if fits else None


class AllTrips:
    def __init__(self, loop: OpenLoop, trips: int, part: tuple[Node, int] | None = None) -> None:
        """With `part`, only some of them: the first, which may be known only at run time, and how many."""
        self.loop, self.trips = loop, trips
        self.first, self.count = part or (build.constant(0, dtypes.S64), trips)
        self._seen: set[Node] = set()
        self._depths: dict[Node, int] = {}  # of the nodes that can be stacked
        self._built: set[Node] = set()
        self._stacked: dict[Node, Node] = {}

    def of(self, node: Node) -> Node | None:
        """The node's values with the trip as a new first axis, if a few ops can make them."""
        for each in post_order([node], self._seen):
            if (depth := self._depth(each)) is not None and depth <= _MOST_REPEATED_DEPTH:
                self._depths[each] = depth
        if node not in self._depths:
            return None
        for each in post_order([node], self._built):
            if each in self._depths:
                self._stacked[each] = self._stack(each)
        return self._stacked[node]

    def _is_given(self, node: Node) -> bool:
        return is_literal(node) or node in self.loop.initial and self.loop.is_invariant(node)

    def _outside(self, given: Node) -> Node:
        """A literal is copied, since other loops may have the same body."""
        if given in self.loop.initial:
            return self.loop.initial[given]
        return given.with_operands([self._outside(x) for x in given.operands])

    def _takes_rows_backwards(self, node: Node) -> bool | None:
        return runs_backwards(self.loop, node.operands[0], node, node.operands[1], self.trips)

    def _depth(self, node: Node) -> int | None:
        if self._is_given(node):
            return 0
        if node in self.loop.initial:
            return 0 if self.loop.step(node) in (-1, 0, 1) and node.dtype.bits >= 32 else None
        if node.is_tuple or not node.operands:
            return None
        is_scalar = node.array.size == 1
        if node.op is ops.DYNAMIC_SLICE and node.rank and self._is_given(node.operands[0]):
            if self._takes_rows_backwards(node) is not None:
                return 0
            can_stack = is_scalar
        elif ops.is_elementwise(node):
            is_cheap = is_scalar or ops.APPROXIMATE not in node.op.traits
            can_stack = is_cheap and all(x.dims == node.dims for x in node.operands)
        else:
            can_stack = node.op in (ops.RESHAPE, ops.BROADCAST)
        if not (can_stack and all(x in self._depths for x in node.operands)):
            return None
        return max(self._depths[x] for x in node.operands) + (not is_scalar)

    def _stack(self, node: Node) -> Node:
        loop, dims, own_axes = self.loop, (self.count, *node.dims), range(1, node.rank + 1)
        if self._is_given(node):
            return build.broadcast(self._outside(node), dims, own_axes)
        if node in loop.initial:
            start, step = build.broadcast(loop.initial[node], dims, own_axes), loop.step(node)
            skipped = build.broadcast(build.convert(self.first, node.dtype), dims, ())
            so_far = build.make(ops.ADD, build.iota(dims, 0, node.dtype), skipped)
            return build.make(ops.ADD if step > 0 else ops.SUBTRACT, start, so_far) if step else start
        if node.op is ops.DYNAMIC_SLICE:
            return build.reshape(self._slices(node), dims)
        operands = [self._stacked[x] for x in node.operands]
        if node.op is ops.BROADCAST:
            return build.broadcast(operands[0], dims, [0, *(axis + 1 for axis in node.attrs["dimensions"])])
        return build.reshape(operands[0], dims) if node.op is ops.RESHAPE else applied_to(node, operands)

    def _slices(self, node: Node) -> Node:
        source = self._outside(node.operands[0])
        if (is_reversed := self._takes_rows_backwards(node)) is not None:
            last = build.constant(self.trips - self.count, dtypes.S64)
            start = build.make(ops.SUBTRACT, last, self.first) if is_reversed else self.first
            starts = [start] + [build.constant(0, dtypes.S64)] * (source.rank - 1)
            rows = build.make(ops.DYNAMIC_SLICE, source, *starts, sizes=(self.count, *source.dims[1:]))
            return build.reverse(rows, [0] * is_reversed)
        # A gather clamps its indices just as a slice does.
        columns = [build.reshape(self._stacked[x], (self.count, 1)) for x in node.operands[1:]]
        axes = tuple(range(source.rank))
        picks = IndexingDims((), axes, axes, 1)
        return build.make(ops.GATHER, source, build.concatenate(columns, 1), dims=picks, sizes=node.dims)
