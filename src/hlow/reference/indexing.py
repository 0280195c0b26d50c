"""Gather, scatter and select-and-scatter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlow.hlo import ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import row_major_strides
from hlow.reference.movement import along, pad
from hlow.reference.reductions import sole_op, tap
from hlow.reference.values import Apply, Array, Value, one_or_tuple, widen


def _locate(
    dims: IndexingDims, indices: Array, operand: tuple[int, ...], window: Sequence[int]
) -> tuple[Array, Array]:
    """Each window element's place in the flat operand once clamped, and whether it needed no clamp.

    Both broadcast to the batch dimensions of the indices followed by those of the window.
    """
    if dims.index_vector_dim == indices.ndim:
        indices = indices[..., None]
    vectors = np.moveaxis(widen(indices), dims.index_vector_dim, 0)
    batch = vectors.shape[1:]
    vectors = vectors.reshape(*vectors.shape, *[1] * len(window))
    rank, strides = len(batch) + len(window), row_major_strides(operand)
    extents = dict(zip(dims.operand_window(len(operand)), window))
    places, inside = np.zeros(vectors.shape[1:], np.int64), np.ones(vectors.shape[1:], np.bool_)
    for start, axis in zip(vectors, dims.index_map):
        clamped = np.clip(start, 0, operand[axis] - extents.get(axis, 1))
        inside &= clamped == start
        places += clamped.astype(np.int64) * strides[axis]
    counted = [
        (d - (d > dims.index_vector_dim), axis) for d, axis in zip(dims.indices_batch, dims.operand_batch)
    ]
    for position, axis in [*counted, *enumerate(extents, len(batch))]:
        places = places + along(np.arange((*batch, *window)[position]) * strides[axis], position, rank)
    return places, inside


def gather(node: Node, x: Array, indices: Array) -> Array:
    if not x.size or not node.array.size:
        return np.zeros(node.dims, x.dtype)
    dims = node.indexing_dims
    places, _ = _locate(dims, indices, x.shape, [node.dims[d] for d in dims.window])
    return np.moveaxis(x.reshape(-1)[places], range(-len(dims.window), 0), dims.window)


def scatter(apply: Apply, node: Node, *operands: Array) -> Value:
    """Applies windows in the row-major order of their indices. One that sticks out is skipped whole."""
    count, dims = len(operands) // 2, node.indexing_dims
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    if not inputs[0].size or not updates[0].size:
        return one_or_tuple(inputs)
    places, inside = _locate(dims, indices, inputs[0].shape, [updates[0].shape[d] for d in dims.window])
    inside = np.broadcast_to(inside, places.shape)
    kept = [np.moveaxis(update, dims.window, range(-len(dims.window), 0))[inside] for update in updates]
    return one_or_tuple(_update(apply, node.attrs["to_apply"], inputs, places[inside], kept))


def _update(
    apply: Apply, combiner: Computation, inputs: Sequence[Array], places: Array, updates: Sequence[Array]
) -> list[Array]:
    """Copies of the inputs, with the updates combined into these flat places one after another."""
    results = [x.flatten() for x in inputs]
    if sole_op(combiner) is ops.ADD and combiner.root.dtype.bits >= 16:
        np.add.at(results[0], places, updates[0])
    else:
        for turn in _turns(places):
            targets = places[turn]
            combined = apply(combiner, [x[targets] for x in results] + [x[turn] for x in updates])
            for result, values in zip(results, combined):
                result[targets] = values
    return [result.reshape(inputs[0].shape) for result in results]


def _turns(places: Array) -> list[Array]:
    """The positions of each place's first occurrence, then of its second, and so on."""
    order = np.argsort(places, kind="stable")
    ordered = places[order]
    occurrence = np.arange(len(places)) - np.searchsorted(ordered, ordered)
    by_turn = order[np.argsort(occurrence, kind="stable")]
    return np.split(by_turn, np.cumsum(np.bincount(occurrence))[:-1])


def select_and_scatter(apply: Apply, node: Node, x: Array, source: Array, initial: Array) -> Array:
    """Padding is never selected."""
    result, window = np.full(x.shape, initial, source.dtype), node.attrs["window"]
    if not x.size or not source.size:
        return result
    flat = x.reshape(-1)
    places = pad(np.arange(x.size).reshape(x.shape), np.array(-1), [dim.padding for dim in window])
    chosen = np.full(source.shape, -1)
    for offsets in np.ndindex(*[dim.size for dim in window]):
        candidate = places[tap(window, offsets, source.shape)]
        (keep,) = apply(node.attrs["select"], [flat[chosen], flat[candidate]])
        chosen = np.where((candidate < 0) | (keep & (chosen >= 0)), chosen, candidate)
    found = chosen >= 0
    return _update(apply, node.attrs["scatter"], [result], chosen[found], [source[found]])[0]
