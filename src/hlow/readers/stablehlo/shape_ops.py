"""Handlers of the ops that make, move or index elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims, Padding
from hlow.hlo.inference.arrays import ShapeError, check_axes, require
from hlow.hlo.ir import Node, Op, post_order
from hlow.hlo.shapes import ArrayShape, argsort
from hlow.hlo.text.syntax import FIELDS
from hlow.readers.stablehlo.attributes import Attributes
from hlow.readers.stablehlo.translate import HANDLERS, OpSite, checked, handles

_MAX_SHAPE_ELEMENTS = 256
_MAX_SHAPE_NODES = 256
_SHAPE_ARITHMETIC: dict[Op, Callable[..., np.ndarray]] = {
    ops.CONSTANT: lambda node: node.attrs["value"],
    ops.BROADCAST: lambda node, x: np.broadcast_to(
        np.expand_dims(x, tuple(d for d in range(node.rank) if d not in node.attrs["dimensions"])), node.dims
    ),
    ops.RESHAPE: lambda node, x: x.reshape(node.dims),
    ops.CONVERT: lambda node, x: x.astype(node.dtype.numpy),
    ops.CONCATENATE: lambda node, *parts: np.concatenate(parts, node.attrs["dimension"]),
    ops.SLICE: lambda node, x: x[
        tuple(map(slice, node.attrs["starts"], node.attrs["limits"], node.attrs["strides"]))
    ],
    ops.ADD: lambda node, x, y: np.add(x, y),
    ops.SUBTRACT: lambda node, x, y: np.subtract(x, y),
    ops.MULTIPLY: lambda node, x, y: np.multiply(x, y),
    ops.NEGATE: lambda node, x: np.negative(x),
    ops.MAXIMUM: lambda node, x, y: np.maximum(x, y),
    ops.MINIMUM: lambda node, x, y: np.minimum(x, y),
}


def _is_shape_arithmetic(node: Node) -> bool:
    if node.op not in _SHAPE_ARITHMETIC or node.attrs.get("value", 0) is None:
        return False
    return node.dtype.is_integer and node.array.size <= _MAX_SHAPE_ELEMENTS


def known_integers(root: Node) -> tuple[int, ...] | None:
    """The elements of a small integer array, if simple arithmetic on constants gives them."""
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        if not _is_shape_arithmetic(node) or len(seen) > _MAX_SHAPE_NODES:
            return None
        pending += [operand for operand in node.operands if operand not in seen]
        seen.update(node.operands)
    values: dict[Node, np.ndarray] = {}
    for node in post_order([root]):
        values[node] = np.asarray(_SHAPE_ARITHMETIC[node.op](node, *(values[x] for x in node.operands)))
    return tuple(map(int, values[root].ravel()))


def constant_integers(node: Node) -> tuple[int, ...]:
    found = known_integers(node)
    if found is None:
        raise ShapeError("dynamic shapes are not supported: its size operands must be constants")
    return found


def _check_result_sizes(site: OpSite, sizes: Node) -> None:
    known = known_integers(sizes)
    require(known in (None, site.result.dims), f"its shape operand says {known}, but its type {site.result}")


@handles("constant")
def _constant(site: OpSite) -> Node:
    site.arrays(0)
    literal = site.attrs.literal("value")
    shape, value = literal.shape, literal.decode()
    require(shape.dtype is not dtypes.TOKEN, "a constant must be a tensor")
    if value is None or value.shape == shape.dims:
        return Node(ops.CONSTANT, shape, (), {"value": value})
    if shape.size <= 1:
        return build.constant(np.broadcast_to(value, shape.dims).copy(), shape.dtype)
    return build.full(shape.dims, value, shape.dtype)


@handles("iota", "dynamic_iota")
def _iota(site: OpSite) -> Node:
    if site.operands:
        _check_result_sizes(site, *site.arrays(1))
    return checked(ops.IOTA, site.result, dimension=site.attrs.integer("iota_dimension", "dim"))


def stretch(x: Node, dims: tuple[int, ...], dimensions: Sequence[int]) -> Node:
    """broadcast_in_dim: dimensions may also change order, and grow from size 1."""
    require(len(dimensions) == x.rank, f"it needs one broadcast dimension for each dimension of {x.shape}")
    check_axes(dimensions, len(dims))
    kept = [axis for axis, size in enumerate(x.dims) if size != 1 or dims[dimensions[axis]] == 1]
    x = build.reshape(x, [x.dims[axis] for axis in kept])
    targets = [dimensions[axis] for axis in kept]
    x = build.transpose(x, argsort(targets))
    if x.dims == dims:
        return x
    return checked(ops.BROADCAST, ArrayShape(x.dtype, dims), x, dimensions=tuple(sorted(targets)))


@handles("broadcast_in_dim")
def _broadcast_in_dim(site: OpSite) -> Node:
    (x,) = site.arrays(1)
    return stretch(x, site.result.dims, site.attrs.integers("broadcast_dimensions", "dims"))


@handles("broadcast")
def _broadcast(site: OpSite) -> Node:
    (x,) = site.arrays(1)
    dims = site.attrs.integers("broadcast_sizes", "sizes") + x.dims
    return stretch(x, dims, range(len(dims) - x.rank, len(dims)))


@handles("reshape")
def _reshape(site: OpSite) -> Node:
    return checked(ops.RESHAPE, site.result, *site.arrays(1))


@handles("dynamic_broadcast_in_dim", "dynamic_reshape")
def _with_shape_operand(site: OpSite) -> Node | list[Node]:
    x, sizes = site.arrays(2)
    _check_result_sizes(site, sizes)
    site.operands = [x]
    return HANDLERS[site.name.removeprefix("dynamic_")](site)


@handles("real_dynamic_slice")
def _real_dynamic_slice(site: OpSite) -> Node:
    x, starts, limits, steps = site.arrays(4)
    strides, first, last = constant_integers(steps), known_integers(starts), known_integers(limits)
    if first is not None and last is not None:
        return site.node(ops.SLICE, x, starts=first, limits=last, strides=strides)
    # The result's type fixes the size, so only the start varies.
    require(starts.dims == (x.rank,) == (len(strides),) == (site.result.rank,), "its ranks differ")
    spans = tuple(max((size - 1) * stride + 1, 0) for size, stride in zip(site.result.dims, strides))
    offsets = [build.reshape(build.slice_along(starts, 0, axis, axis + 1), ()) for axis in range(x.rank)]
    block = checked(ops.DYNAMIC_SLICE, ArrayShape(x.dtype, spans), x, *offsets, sizes=spans)
    return build.slice_(block, (0,) * x.rank, spans, strides)


def _padded(site: OpSite, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Node:
    require(len(low) == len(high) == len(interior), "its three lists of padding differ in length")
    return site.node(ops.PAD, *site.operands[:2], padding=tuple(map(Padding, low, high, interior)))


@handles("pad")
def _pad(site: OpSite) -> Node:
    site.arrays(2)
    get = site.attrs.integers
    low, high = get("edge_padding_low", "low"), get("edge_padding_high", "high")
    return _padded(site, low, high, get("interior_padding", "interior"))


@handles("dynamic_pad")
def _dynamic_pad(site: OpSite) -> Node:
    return _padded(site, *map(constant_integers, site.arrays(5)[2:]))


def indexing_dims(op: Op, numbers: Attributes) -> IndexingDims:
    """Of a gather or a scatter. StableHLO names the parts as HLO does."""
    parts: list[Any] = [
        numbers.integer(key, default=0) if key == "index_vector_dim" else numbers.integers(key, default=())
        for key, *_ in FIELDS[op.name][: len(IndexingDims._fields)]
    ]
    return IndexingDims(*parts)


def _gather_with(site: OpSite, sizes: tuple[int, ...]) -> Node:
    dims = indexing_dims(ops.GATHER, site.attrs.record("dimension_numbers"))
    is_sorted = site.attrs.flag("indices_are_sorted")
    return site.node(ops.GATHER, *site.operands[:2], dims=dims, sizes=sizes, indices_are_sorted=is_sorted)


@handles("gather")
def _gather(site: OpSite) -> Node:
    site.arrays(2)
    return _gather_with(site, site.attrs.integers("slice_sizes"))


@handles("dynamic_gather")
def _dynamic_gather(site: OpSite) -> Node:
    return _gather_with(site, constant_integers(site.arrays(3)[2]))


@handles("torch_index_select")
def _torch_index_select(site: OpSite) -> Node:
    x, index = site.arrays(2)
    axis, batch_rank = site.attrs.integer("dim"), site.attrs.integer("batch_dims")
    axis, batch_rank = axis + x.rank * (axis < 0), batch_rank + index.rank * (batch_rank < 0)
    require(0 <= batch_rank <= axis < x.rank, "'dim' must lie between the batch dimensions and the rank")
    batch = tuple(range(batch_rank))
    offsets = (*range(batch_rank, axis), *range(axis + index.rank - batch_rank, site.result.rank))
    sizes = tuple(min(size, 1) if d == axis or d in batch else size for d, size in enumerate(x.dims))
    dims = IndexingDims(offsets, (axis,), (axis,), index.rank, batch, batch)
    return site.node(ops.GATHER, x, index, dims=dims, sizes=sizes)


def _dimension_size(site: OpSite, x: Node) -> int:
    axis = site.attrs.integer("dimension", "dim")
    check_axes([axis], x.rank)
    return x.dims[axis]


@handles("get_dimension_size")
def _get_dimension_size(site: OpSite) -> Node:
    size = _dimension_size(site, *site.arrays(1))
    require(size < 2**31, f"{size} does not fit its 32-bit result")
    return build.constant(size, dtypes.S32)


@handles("set_dimension_size")
def _set_dimension_size(site: OpSite) -> Node:
    x, size = site.arrays(2)
    require(constant_integers(size) == (_dimension_size(site, x),), "dynamic shapes are not supported")
    return x


@handles("tuple", "copy", "after_all", "create_token", "add_dependency")
def _on_any_operands(site: OpSite) -> Node:
    op = ops.AFTER_ALL if site.name == "create_token" else ops.BY_NAME[site.opcode]
    return site.node(op, *site.operands)


@handles("get_tuple_element")
def _get_tuple_element(site: OpSite) -> Node:
    index = site.attrs.integers("0") if "0" in site.attrs else (site.attrs.integer("index"),)
    require(len(index) == 1, "it takes one index")
    return site.node(ops.GET_TUPLE_ELEMENT, *site.operands, index=index[0])


@handles("optimization_barrier")
def _optimization_barrier(site: OpSite) -> Node | list[Node]:
    return site.node(ops.OPT_BARRIER, build.one_or_tuple(site.operands)) if site.operands else []
