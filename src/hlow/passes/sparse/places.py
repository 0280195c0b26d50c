"""The few elements of an array that an update touches, and how to read and write just those."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Dims, IndexingDims, Padding
from hlow.hlo.combiners import overwriting
from hlow.hlo.ir import Node
from hlow.passes.simplify.arithmetic import number

# Costs are in elements of a plain pass over an array, which takes a vector of them at a time.
_LAUNCH_COST = 32
_PICK_COST = 12  # to find one window, and to wait for its first line


class Window(NamedTuple):
    """A dynamic slice. If the starts are not scalars, there is a window for each of their elements."""

    starts: tuple[Node, ...]
    sizes: Dims
    is_unique: bool = True  # No element comes twice in one trip.

    @property
    def arrays(self) -> Sequence[Node]:
        return self.starts

    def with_arrays(self, arrays: Iterator[Node]) -> Window:
        return self._replace(starts=tuple(next(arrays) for _ in self.starts))

    @property
    def cost(self) -> int:
        return self.starts[0].array.size * (_LAUNCH_COST + math.prod(self.sizes))

    def read(self, x: Node) -> Node:
        if self.starts[0].rank:
            return self._as_picks(x.dims).read(x)
        return build.make(ops.DYNAMIC_SLICE, x, *self.starts, sizes=self.sizes)

    def write(self, x: Node, values: Node) -> Node:
        if self.starts[0].rank:
            return self._as_picks(x.dims).write(x, values)
        return build.make(ops.DYNAMIC_UPDATE_SLICE, x, values, *self.starts)

    def add(self, x: Node, values: Node) -> Node:
        return self.write(x, build.make(ops.ADD, self.read(x), values))

    def padded(self, whole: Dims, edges: Sequence[Padding]) -> Window:
        """The same elements, once the array is padded at its edges."""
        pairs = zip(self._clamped(whole), edges)
        starts = [build.make(ops.ADD, start, build.full_like(start, edge.low)) for start, edge in pairs]
        return self._replace(starts=tuple(starts))

    def _clamped(self, whole: Dims) -> list[Node]:
        starts = []
        for start, size, extent in zip(self.starts, self.sizes, whole):
            last = build.full_like(start, min(extent - size, start.dtype.bounds[1]))
            starts.append(build.make(ops.CLAMP, build.full_like(start, 0), start, last))
        return [build.convert(start, dtypes.S64) for start in starts]

    def _as_picks(self, whole: Dims) -> Picks:
        """A scatter skips what does not fit, where a window is clamped."""
        levels, rank = self.starts[0].rank, len(whole)
        columns = [build.reshape(start, (*start.dims, 1)) for start in self._clamped(whole)]
        axes = tuple(range(rank))
        return Picks(build.concatenate(columns, levels), IndexingDims(axes, (), axes, 0), self.sizes, 1)


class Picks(NamedTuple):
    """The windows of a scatter. Those that do not fit are read somewhere else, and never written."""

    indices: Node
    dims: IndexingDims
    sizes: Dims
    rank: int  # of the indices that `dims` describes; any further axes come first, and count trips
    is_unique: bool = False

    @property
    def arrays(self) -> Sequence[Node]:
        return [self.indices]

    def with_arrays(self, arrays: Iterator[Node]) -> Picks:
        return self._replace(indices=next(arrays))

    @property
    def cost(self) -> int:
        count = self.indices.array.size // max(len(self.dims.index_map), 1)
        return _LAUNCH_COST + count * (_PICK_COST + math.prod(self.sizes))

    def read(self, x: Node) -> Node:
        return build.make(ops.GATHER, x, self.indices, dims=self._all_dims, sizes=self.sizes)

    def write(self, x: Node, values: Node) -> Node:
        second = overwriting(x.dtype)
        return build.make(ops.SCATTER, x, self.indices, values, dims=self._all_dims, to_apply=second)

    def add(self, x: Node, values: Node) -> Node:
        adding = build.combiner(ops.ADD, x.dtype)
        return build.make(ops.SCATTER, x, self.indices, values, dims=self._all_dims, to_apply=adding)

    def padded(self, whole: Dims, edges: Sequence[Padding]) -> Picks | None:
        """As for a window. None unless the indices choose along every axis that is padded at the front."""
        dims, offsets = self._all_dims, [edge.low for edge in edges]
        is_chosen = all(axis in dims.index_map for axis, offset in enumerate(offsets) if offset)
        outgrows_batch = any(edges[axis].high for axis in dims.operand_batch)
        if not is_chosen or outgrows_batch or dims.index_vector_dim == self.indices.rank:
            return None
        indices = build.convert(self.indices, dtypes.S64)

        def for_each_axis(numbers: Sequence[int]) -> Node:
            vector = build.constant([numbers[axis] for axis in dims.index_map], dtypes.S64)
            return build.broadcast(vector, indices.dims, [dims.index_vector_dim])

        last = for_each_axis([extent - size for extent, size in zip(whole, self.sizes)])
        fits = build.compare("EQ", build.make(ops.CLAMP, build.full_like(indices, 0), indices, last), indices)
        moved = build.make(ops.ADD, indices, for_each_axis(offsets))
        return self._replace(indices=build.select(fits, moved, build.full_like(indices, -1)))

    @property
    def _all_dims(self) -> IndexingDims:
        dims, levels = self.dims, self.indices.rank - self.rank
        return dims._replace(
            window=tuple(axis + levels for axis in dims.window),
            index_vector_dim=dims.index_vector_dim + levels,
            indices_batch=tuple(axis + levels for axis in dims.indices_batch),
        )


Place = Window | Picks


def place_of(update: Node) -> Place | None:
    """Where the node differs from its first operand, if it is an update of one array."""
    if update.op is ops.DYNAMIC_UPDATE_SLICE and update.rank:
        return Window(update.operands[2:], update.operands[1].dims)
    if update.op is not ops.SCATTER or update.is_tuple:
        return None
    (_, indices, values), dims = update.operands, update.indexing_dims
    extents = {axis: values.dims[along] for axis, along in zip(dims.operand_window(update.rank), dims.window)}
    sizes = tuple(extents.get(axis, 1) for axis in range(update.rank))
    # `unique_indices` is only the program's claim. One pick for each of a batch cannot collide.
    picks = math.prod(values.dims) // math.prod(sizes)
    is_one_each = picks == math.prod(update.dims[axis] for axis in dims.operand_batch)
    return Picks(indices, dims, sizes, indices.rank, is_one_each)


def are_apart(first: Place, second: Place, whole: Dims) -> bool:
    """Whether they are windows that are known to share no element."""
    if not isinstance(first, Window) or not isinstance(second, Window):
        return False
    for a, b, a_size, b_size, extent in zip(first.starts, second.starts, first.sizes, second.sizes, whole):
        if number(a) is not None and number(b) is not None:
            low, high = min(max(number(a), 0), extent - a_size), min(max(number(b), 0), extent - b_size)
            if low + a_size <= high or high + b_size <= low:
                return True
    return False
