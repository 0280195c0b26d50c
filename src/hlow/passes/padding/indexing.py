"""Ops that take indices from data. Those are clamped, or dropped, by the real size and not by the bound."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import build, ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.combiners import overwriting
from hlow.hlo.dtypes import S32, S64
from hlow.hlo.formulas.expression import Term, apply, concatenate, iota, stack, where
from hlow.hlo.ir import Node
from hlow.hlo.sizes import NeedsFixedSize, Size, greatest, maximum
from hlow.passes.padding.padder import Padder, bounds, varying_axes

_DROPPED = -1  # as the index of a scatter


def _widened(indices: Node) -> Term:
    return Term(indices).to(indices.dtype if indices.dtype.bits >= 32 else S32)


def _per_component(indices: Node, axis: int, values: Sequence[int]) -> Term:
    """An array like the indices, with one value for each component of an index."""
    scalars = [Term(build.constant(value, indices.dtype)) for value in values]
    if len(scalars) == 1:
        return scalars[0].filling(indices.dims)
    return Term(build.broadcast(stack(scalars, 0).node, indices.dims, [axis]))


def _last_starts(dims: Sequence[int], sizes: Sequence[int]) -> list[int]:
    return [maximum(dim - size, 0) for dim, size in zip(dims, sizes)]


def _with_room(p: Padder, x: Node, dims: Sequence[int], sizes: Sequence[int]) -> Node:
    """So that a window as long as its bound fits wherever the real one does."""
    lasts = _last_starts(dims, sizes)
    room = [
        greatest(last) + greatest(size) if isinstance(size, Size) else size
        for last, size in zip(lasts, sizes)
    ]
    return p.resized(p.marked(x, dims), [*map(max, room, x.dims)])


def _clamped_starts(starts: Sequence[Node], dims: Sequence[int], sizes: Sequence[int]) -> list[Node]:
    pairs = zip(starts, _last_starts(dims, sizes))
    return [apply(ops.CLAMP, 0, _widened(start), last).to(S64).node for start, last in pairs]


def dynamic_slice(p: Padder, node: Node, x: Node, *_: Node) -> Node:
    (whole, *starts), sizes = node.operands, node.attrs["sizes"]
    corner = map(p.value, _clamped_starts(starts, whole.dims, sizes))
    return p.same(node, _with_room(p, x, whole.dims, sizes), *corner)


def gather(p: Padder, node: Node, x: Node, indices: Node) -> Node:
    (whole, given), dims, sizes = node.operands, node.indexing_dims, node.attrs["sizes"]
    lasts = [_last_starts(whole.dims, sizes)[d] for d in dims.index_map]
    if varying_axes(lasts) or any(isinstance(sizes[d], Size) for d in dims.index_map):
        wide = _widened(given)
        clamped = apply(ops.MINIMUM, wide, _per_component(wide.node, dims.index_vector_dim, lasts))
        indices = p.value(clamped.node)
    return p.same(node, _with_room(p, x, whole.dims, sizes), indices, indices_are_sorted=False)


def _spills(size: int, dim: int) -> bool:
    """Whether the padding of an update's window could land on real elements."""
    return isinstance(size, Size) and size != dim


def dynamic_update_slice(p: Padder, node: Node, x: Node, values: Node, *_: Node) -> Node:
    whole, update, *starts = node.operands
    corner = _clamped_starts(starts, whole.dims, update.dims)
    if not any(map(_spills, update.dims, whole.dims)):
        return p.same(node, x, p.marked(values, update.dims), *map(p.value, corner))
    every = tuple(range(node.rank))
    index, dims = stack(map(Term, corner), 0).node, IndexingDims(every, (), every, 0)
    return p.value(build.make(ops.SCATTER, whole, index, update, dims=dims, to_apply=overwriting(node.dtype)))


def _window_sizes(node: Node) -> list[int]:
    dims, rank = node.indexing_dims, node.operands[0].rank
    along = dict(zip(dims.operand_window(rank), dims.window))
    return [node.operands[-1].dims[along[d]] if d in along else 1 for d in range(rank)]


def _index_vectors(node: Node) -> Term:
    """A scatter's indices with their components last, and `_DROPPED` where the window does not fit."""
    whole, indices, dims = node.operands[0], node.operands[len(node.operands) // 2], node.indexing_dims
    axis = dims.index_vector_dim
    found = Term(indices).to(S32 if indices.dtype.bits < 32 or indices.dtype is S32 else S64)
    if axis == indices.rank:
        found = found.repeated(-1, 1)
    found = Term(build.transpose(found.node, [*(d for d in range(len(found.dims)) if d != axis), axis]))
    sizes = _window_sizes(node)
    if not any(varying_axes((whole.dims[d], sizes[d])) for d in dims.index_map):
        return found
    lasts = [whole.dims[d] - sizes[d] for d in dims.index_map]
    return where(found <= _per_component(found.node, len(found.dims) - 1, lasts), found, _DROPPED)


def _with_windows_as_picks(node: Node, spilt: Sequence[int]) -> Node:
    """The same scatter, with an index for each place along these axes of the operand."""
    count, dims, vectors = len(node.operands) // 2, node.indexing_dims, _index_vectors(node)
    rank, updates = node.operands[0].rank, node.operands[count + 1 :]
    along = dict(zip(dims.operand_window(rank), dims.window))
    picks = [d for d in range(updates[0].rank) if d not in dims.window]
    order = [*picks, *(along[d] for d in spilt), *(axis for d, axis in along.items() if d not in spilt)]
    places = tuple(updates[0].dims[d] for d in order[: len(picks) + len(spilt)])
    starts = {
        d: Term(build.broadcast(vectors.at(-1, n).node, places, range(len(picks))))
        for n, d in enumerate(dims.index_map)
    }
    for axis, d in enumerate(spilt, len(picks)):
        offset = iota(places, axis, vectors.dtype)
        starts[d] = where(starts[d] < 0, _DROPPED, starts[d] + offset) if d in starts else offset
    numbers = dims._replace(
        window=tuple(range(len(places), len(order))),
        collapsed=tuple(sorted((*dims.collapsed, *spilt))),
        index_map=tuple(starts),
        index_vector_dim=len(places),
        indices_batch=tuple(d - (d > dims.index_vector_dim) for d in dims.indices_batch),
    )
    indices = concatenate((start.repeated(-1, 1) for start in starts.values()), -1)
    moved = [build.transpose(update, order) for update in updates]
    return node.with_operands([*node.operands[:count], indices.node, *moved]).with_attrs(dims=numbers)


def scatter(p: Padder, node: Node, *operands: Node) -> Node:
    count, dims, whole = len(operands) // 2, node.indexing_dims, node.operands[0]
    sizes = _window_sizes(node)
    if spilt := [d for d in range(whole.rank) if _spills(sizes[d], whole.dims[d])]:
        return p.value(_with_windows_as_picks(node, spilt))
    if any(size > bound for size, bound in zip(bounds(sizes), operands[0].dims)):
        raise NeedsFixedSize("its window may be larger than the array")
    vectors = _index_vectors(node)
    indices, batch = p.value(vectors.node), [d - (d > dims.index_vector_dim) for d in dims.indices_batch]
    for axis in varying_axes(vectors.dims):
        if not dims.index_map and axis not in batch:
            raise NeedsFixedSize("it has no index by which to drop an update")
        indices = p.masked(indices, axis, vectors.dims[axis], build.constant(_DROPPED, indices.dtype))
    numbers = dims._replace(index_vector_dim=indices.rank - 1, indices_batch=tuple(batch))
    arrays = *(p.marked(x, whole.dims) for x in operands[:count]), indices, *operands[count + 1 :]
    return p.same(node, *arrays, dims=numbers, indices_are_sorted=False)
