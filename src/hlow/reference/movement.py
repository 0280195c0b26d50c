"""Sources, and ops that move elements without changing them. Results may be views of operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlow.errors import HlowError
from hlow.hlo import layouts, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.ir import Node, Op
from hlow.hlo.shapes import ArrayShape
from hlow.reference.values import Array, Value, convert, reinterpret, type_of


def _constant(node: Node) -> Array:
    if node.attrs["value"] is None:
        raise HlowError(
            f"the dump left out the value of {node!r}; "
            "write it again with XLA_FLAGS=--xla_dump_large_constants=true"
        )
    return node.value


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along one axis."""
    return vector.reshape([len(vector) if d == axis else 1 for d in range(rank)])


def _iota(node: Node) -> Array:
    axis = node.attrs["dimension"]
    counts = convert(np.arange(node.dims[axis], dtype=np.int64), node.dtype)
    return np.broadcast_to(along(counts, axis, node.rank), node.dims)


def _broadcast(node: Node, x: Array) -> Array:
    axes = node.attrs["dimensions"]
    ordered = x.transpose(sorted(range(x.ndim), key=axes.__getitem__))
    sizes = [size if d in axes else 1 for d, size in enumerate(node.dims)]
    return np.broadcast_to(ordered.reshape(sizes), node.dims)


def _slice(node: Node, x: Array) -> Array:
    return x[tuple(map(slice, node.attrs["starts"], node.attrs["limits"], node.attrs["strides"]))]


def pad(x: Array, fill: Array, padding: Sequence[Padding]) -> Array:
    if not any(map(any, padding)):
        return x
    result = np.full([max(p.apply(size), 0) for p, size in zip(padding, x.shape)], fill, x.dtype)
    sources, targets = [], []
    for (low, _, interior), size, padded in zip(padding, x.shape, result.shape):
        step = interior + 1
        first, stop = max(-(low // step), 0), min(-((low - padded) // step), size)
        if first >= stop:
            return result
        sources.append(slice(first, stop))
        targets.append(slice(low + first * step, low + (stop - 1) * step + 1, step))
    result[tuple(targets)] = x[tuple(sources)]
    return result


def _window_at(x: Array, sizes: Sequence[int], starts: Sequence[Array]) -> tuple[slice, ...]:
    clamped = [min(max(int(start), 0), dim - size) for start, dim, size in zip(starts, x.shape, sizes)]
    return tuple(slice(start, start + size) for start, size in zip(clamped, sizes))


def _dynamic_update_slice(node: Node, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_window_at(x, update.shape, starts)] = update
    return result


def _bitcast_convert(node: Node, x: Array) -> Array:
    dims = x.shape if type_of(x).bits == node.dtype.bits else node.dims
    return reinterpret(x, node.dtype).reshape(dims)


def _bitcast(node: Node, x: Array) -> Array:
    source = node.operands[0].array
    memory = np.zeros(math.prod(layouts.stored_dims(source)), x.dtype)
    memory[_offsets(source)] = x
    return np.asarray(reinterpret(memory, node.dtype)[_offsets(node.array)])


def _offsets(shape: ArrayShape) -> Array:
    """Where each element is in memory."""
    dims = layouts.stored_dims(shape)
    offsets: Array = np.arange(math.prod(dims))
    for tiling in reversed(layouts.tilings(shape)):
        offsets = offsets.reshape(tiling.stored).transpose(np.argsort(tiling.permutation))
        offsets = offsets.reshape(tiling.padded)[tuple(map(slice, tiling.joined))]
    offsets = offsets.reshape(layouts.major_to_minor_dims(shape))
    return offsets.transpose(np.argsort(shape.minor_to_major[::-1]))


def _mask(node: Node, x: Array, *count_and_fill: Array) -> Array:
    if not count_and_fill:
        return x
    (count, fill), masked = count_and_fill, x.copy()
    np.moveaxis(masked, node.attrs["dimension"], 0)[int(count) :] = fill
    return masked


RULES: dict[Op, Callable[..., Value]] = {
    ops.CONSTANT: _constant,
    ops.IOTA: _iota,
    ops.BROADCAST: _broadcast,
    ops.RESHAPE: lambda node, x: x.reshape(node.dims),
    **dict.fromkeys((ops.TRANSPOSE, ops.PACK), lambda node, x: x.transpose(node.attrs["dimensions"])),
    ops.REVERSE: lambda node, x: np.flip(x, node.attrs["dimensions"]),
    ops.SLICE: _slice,
    ops.PAD: lambda node, x, fill: pad(x, fill, node.attrs["padding"]),
    ops.CONCATENATE: lambda node, *parts: np.concatenate(parts, node.attrs["dimension"]),
    ops.DYNAMIC_SLICE: lambda node, x, *starts: x[_window_at(x, node.dims, starts)],
    ops.DYNAMIC_UPDATE_SLICE: _dynamic_update_slice,
    ops.BITCAST_CONVERT: _bitcast_convert,
    ops.BITCAST: _bitcast,
    ops.MASK: _mask,
    ops.COPY: lambda node, x: x,
    ops.OPT_BARRIER: lambda node, x: x,
    ops.ADD_DEPENDENCY: lambda node, x, token: x,
    ops.AFTER_ALL: lambda node, *tokens: np.zeros((), np.bool_),
    ops.TUPLE: lambda node, *elements: elements,
    ops.GET_TUPLE_ELEMENT: lambda node, x: x[node.attrs["index"]],
}
