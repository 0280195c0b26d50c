"""Handlers of the ops that make, move or index elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims, Padding
from hlow.hlo.inference.arrays import ShapeError, check_axes, require
from hlow.hlo.ir import Node, Op
from hlow.hlo.shapes import ArrayShape, argsort
from hlow.hlo.sizes import Size, floor_divide, greatest, maximum, minimum
from hlow.hlo.text.syntax import FIELDS
from hlow.readers.bounded import markers
from hlow.readers.stablehlo import conditions
from hlow.readers.stablehlo.agreement import resized
from hlow.readers.stablehlo.attributes import Attributes
from hlow.readers.stablehlo.open_sizes import SizedByData, bound_of, is_bounded
from hlow.readers.stablehlo.translate import OpSite, checked, handles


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


@handles("iota")
def _iota(site: OpSite) -> Node:
    site.arrays(0)
    return checked(ops.IOTA, site.result, dimension=site.attrs.integer("iota_dimension", "dim"))


def stretch(x: Node, dims: tuple[int, ...], dimensions: Sequence[int]) -> Node:
    """broadcast_in_dim: dimensions may also change order, and grow from size 1."""
    if len(dimensions) != x.rank:
        raise ShapeError(f"it needs one broadcast dimension for each dimension of {x.shape}")
    check_axes(dimensions, len(dims))
    targets = list(dimensions)
    if 1 in x.dims:
        kept = [axis for axis, size in enumerate(x.dims) if size != 1 or dims[dimensions[axis]] == 1]
        x = build.reshape(x, [x.dims[axis] for axis in kept])
        targets = [dimensions[axis] for axis in kept]
    if targets != sorted(targets):
        x = build.transpose(x, argsort(targets))
    if x.dims == dims:
        return x
    return checked(ops.BROADCAST, ArrayShape(x.dtype, dims), x, dimensions=tuple(sorted(targets)))


def spread(
    site: OpSite, x: Node, dims: tuple[int, ...], axes: Sequence[int], fixed: Sequence[int] = ()
) -> Node:
    """`stretch`, where only a run may tell whether a size is 1. The `fixed` axes of x never grow."""
    if sizing := site.context.sizing:
        check_axes(axes, len(dims))
        for axis, (size, wanted) in enumerate(zip(x.dims, [dims[target] for target in axes])):
            is_one, is_equal = conditions.equal(size, 1), conditions.equal(size, wanted)
            if is_one == 0 or axis in fixed or (sizing.parameters.are_named and size != 1):
                x = sizing.with_size(x, axis, wanted)
            elif is_one != 1 and is_equal != 1:
                complaint = f"the size {size} must be 1 or {wanted}"
                sizing.parameters.assume(conditions.either(is_one, is_equal), complaint)
                x = taken(x, axis, build.iota([wanted], 0, dtypes.S32))
    return stretch(x, dims, axes)


def broadcast_size(a: int, b: int) -> int:
    """Of two sizes that are equal unless one is 1."""
    for size, other in (a, b), (b, a):
        if size == other or other == 1 or conditions.equal(size, 1) == 0:
            return size
    return maximum(a, b) * minimum(minimum(a, b), 1)


def taken(x: Node, axis: int, places: Node) -> Node:
    """x at these places along an axis. Those outside it give its nearest element."""
    x = resized(x, axis, maximum(x.dims[axis], 1))  # No gather takes an empty array, even for no places.
    others = tuple(d for d in range(x.rank) if d != axis)
    sizes = tuple(1 if d == axis else size for d, size in enumerate(x.dims))
    return build.make(ops.GATHER, x, places, dims=IndexingDims(others, (axis,), (axis,), 1), sizes=sizes)


@handles("broadcast_in_dim")
def _broadcast_in_dim(site: OpSite) -> Node:
    (x,) = site.arrays(1)
    dims, axes = site.result.dims, site.attrs.integers("broadcast_dimensions", "dims")
    if site.context.sizing:
        own = dict(zip(axes, x.dims))
        dims = tuple(
            own.get(axis, size) if isinstance(size, Size) else size for axis, size in enumerate(dims)
        )
        return spread(site, x, dims, axes)
    return stretch(x, dims, axes)


@handles("broadcast")
def _broadcast(site: OpSite) -> Node:
    (x,) = site.arrays(1)
    dims = site.attrs.integers("broadcast_sizes", "sizes") + x.dims
    return stretch(x, dims, range(len(dims) - x.rank, len(dims)))


@handles("reshape")
def _reshape(site: OpSite) -> Node:
    (x,), shape = site.arrays(1), site.result
    if not site.context.sizing:
        return checked(ops.RESHAPE, shape, x)
    varying = [axis for axis, size in enumerate(shape.dims) if isinstance(size, Size)]
    if varying and site.context.sizing.at_bounds and all(bound_of(shape.dims[axis]) for axis in varying):
        return markers.reshape(x, [greatest(size) for size in shape.dims], varying)
    if len(varying) > 1:
        require(is_bounded(shape) and not site.context.sizing.at_bounds, "it may leave only one size open")
        raise SizedByData
    fixed = [size for size in shape.dims if not isinstance(size, Size)]
    rest = floor_divide(x.array.size, math.prod(fixed))
    return reshaped(site, x, tuple(rest if isinstance(size, Size) else size for size in shape.dims))


def reshaped(site: OpSite, x: Node, dims: tuple[int, ...]) -> Node:
    if site.context.sizing and x.array.size != math.prod(dims):
        x = site.context.sizing.with_size(build.reshape(x, [x.array.size]), 0, math.prod(dims))
    return checked(ops.RESHAPE, ArrayShape(x.dtype, dims), x)


def padded(site: OpSite, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Node:
    require(len(low) == len(high) == len(interior), "its three lists of padding differ in length")
    return site.node(ops.PAD, *site.operands[:2], padding=tuple(map(Padding, low, high, interior)))


@handles("pad")
def _pad(site: OpSite) -> Node:
    site.arrays(2)
    get = site.attrs.integers
    low, high = get("edge_padding_low", "low"), get("edge_padding_high", "high")
    return padded(site, low, high, get("interior_padding", "interior"))


def indexing_dims(op: Op, numbers: Attributes) -> IndexingDims:
    """Of a gather or a scatter. StableHLO names the parts as HLO does."""
    parts: list[Any] = [
        numbers.integer(key, default=0) if key == "index_vector_dim" else numbers.integers(key, default=())
        for key, *_ in FIELDS[op.name][: len(IndexingDims._fields)]
    ]
    return IndexingDims(*parts)


def gather_with(site: OpSite, sizes: tuple[int, ...]) -> Node:
    dims = indexing_dims(ops.GATHER, site.attrs.record("dimension_numbers"))
    is_sorted = site.attrs.flag("indices_are_sorted")
    return site.node(ops.GATHER, *site.operands[:2], dims=dims, sizes=sizes, indices_are_sorted=is_sorted)


@handles("gather")
def _gather(site: OpSite) -> Node:
    site.arrays(2)
    return gather_with(site, site.attrs.integers("slice_sizes"))


@handles("torch_index_select")
def _torch_index_select(site: OpSite) -> Node:
    x, index = site.arrays(2)
    axis, batch_rank = site.attrs.integer("dim"), site.attrs.integer("batch_dims")
    axis, batch_rank = axis + x.rank * (axis < 0), batch_rank + index.rank * (batch_rank < 0)
    require(0 <= batch_rank <= axis < x.rank, "'dim' must lie between the batch dimensions and the rank")
    batch = tuple(range(batch_rank))
    offsets = (*range(batch_rank, axis), *range(axis + index.rank - batch_rank, site.result.rank))
    sizes = tuple(minimum(size, 1) if d == axis or d in batch else size for d, size in enumerate(x.dims))
    dims = IndexingDims(offsets, (axis,), (axis,), index.rank, batch, batch)
    return site.node(ops.GATHER, x, index, dims=dims, sizes=sizes)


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
