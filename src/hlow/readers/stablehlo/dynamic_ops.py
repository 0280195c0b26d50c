"""Handlers of the ops that take sizes as operands, or give them."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import build, dtypes, ops, sizes
from hlow.hlo.attributes import ConvDims, WindowDim
from hlow.hlo.formulas.expression import Term, apply
from hlow.hlo.inference.arrays import ShapeError, check_axes, require
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Size
from hlow.readers.bounded import markers
from hlow.readers.stablehlo import conditions
from hlow.readers.stablehlo.agreement import resized
from hlow.readers.stablehlo.open_sizes import SizedByData, bound_of, is_open
from hlow.readers.stablehlo.shape_ops import gather_with, indexing_dims, padded, reshaped, spread, taken
from hlow.readers.stablehlo.shape_values import depends_on_data
from hlow.readers.stablehlo.translate import OpSite, checked, handles

Counts = dict[int, Node]  # for each axis whose size data sets, that size


def _scalar_at(vector: Node, index: int) -> Node:
    return build.reshape(build.slice_along(vector, 0, index, index + 1), ())


def _is_at_bounds(site: OpSite) -> bool:
    return bool(site.context.sizing and site.context.sizing.at_bounds)


def _need_bounds(site: OpSite) -> None:
    if not _is_at_bounds(site):
        raise SizedByData


def _require_vectors(rank: int, *vectors: Node) -> None:
    for vector in vectors:
        require(vector.dims == (rank,) and vector.dtype.is_integer, f"{vector.shape} must be {rank} integers")


def result_dims(
    site: OpSite, shape: Node, declared: ArrayShape | None = None, room: int | None = None
) -> tuple[tuple[int, ...], Counts]:
    """From a shape operand. A size that data sets is given as its bound, or else as `room`."""
    declared = declared or site.result
    _require_vectors(declared.rank, shape)
    dims, counts = [], {}
    for axis, (stated, size) in enumerate(zip(declared.dims, site.context.values.elements(shape))):
        if not isinstance(stated, Size):
            complaint = f"its shape operand says {size} for dimension {axis}, but its type {declared}"
            if site.context.sizing and not depends_on_data(size):
                site.context.sizing.parameters.assume(conditions.equal(size, stated), complaint)
            else:
                require(size == stated or depends_on_data(size), complaint)
            size = stated
        elif depends_on_data(size):
            if bound_of(stated) is None:
                site.context.values.require_followed(shape)
            _need_bounds(site)
            bounds = [bound_of(stated), site.context.values.bound(size), room]
            size, counts[axis] = next((x for x in bounds if x is not None), None), _scalar_at(shape, axis)
            if size is None:
                raise ShapeError(f"data sets the size of dimension {axis}, so its type must give a bound")
        elif site.context.sizing and not site.context.sizing.parameters.are_named:
            site.context.sizing.parameters.assume(
                conditions.at_least(size, 0), f"the size {size} is negative"
            )
        dims.append(size)
    return tuple(dims), counts


def counted(x: Node, counts: Counts) -> Node:
    for axis, count in counts.items():
        x = markers.set_size(x, build.convert(count, dtypes.S32), axis)
    return x


def size_along(site: OpSite, x: Node, axis: int) -> Node:
    """As an s32[]."""
    check_axes([axis], x.rank)
    size = x.dims[axis]
    if _is_at_bounds(site) and _may_vary(site, axis):
        count = markers.get_size(x, axis)
        site.context.values.limit(count, size)
        return count
    require(sizes.least(size) < 2**31, f"{size} does not fit its 32-bit result")
    return build.constant(size, dtypes.S32)


def _may_vary(site: OpSite, axis: int) -> bool:
    """Whether data may set a size of the first operand. Old MHLO does that under static types."""
    declared = next(iter(site.operation.form.operand_types or ()), None)
    if not site.context.has_open_sizes or not isinstance(declared, ArrayShape):
        return True
    return isinstance(declared.dims[axis], Size)


@handles("get_dimension_size")
def _get_dimension_size(site: OpSite) -> Node:
    return size_along(site, site.arrays(1)[0], site.attrs.integer("dimension", "dim"))


@handles("set_dimension_size")
def _set_dimension_size(site: OpSite) -> Node:
    (x, count), axis = site.arrays(2), site.attrs.integer("dimension", "dim")
    check_axes([axis], x.rank)
    require(not count.dims, "its size must be a scalar")
    known = site.known(count)
    if known == (x.dims[axis],) and not _is_at_bounds(site):
        return x
    if known is not None and is_open(site.result) and not _is_at_bounds(site):
        return resized(x, axis, *known)
    _need_bounds(site)
    bound = bound_of(site.result.dims[axis]) if site.result.rank == x.rank else None
    return counted(x if bound is None else resized(x, axis, bound), {axis: count})


@handles("dynamic_iota")
def _dynamic_iota(site: OpSite) -> Node:
    dims, counts = result_dims(site, site.arrays(1)[0])
    axis = site.attrs.integer("iota_dimension", "dim")
    return counted(checked(ops.IOTA, ArrayShape(site.result.dtype, dims), dimension=axis), counts)


@handles("dynamic_broadcast_in_dim")
def _dynamic_broadcast_in_dim(site: OpSite) -> Node:
    x, shape = site.arrays(2)
    dims, counts = result_dims(site, shape)
    axes = site.attrs.integers("broadcast_dimensions", "dims")
    fixed = site.attrs.integers("known_nonexpanding_dimensions", default=())
    return counted(spread(site, x, dims, axes, fixed), counts)


@handles("dynamic_reshape")
def _dynamic_reshape(site: OpSite) -> Node:
    x, shape = site.arrays(2)
    dims, counts = result_dims(site, shape, room=x.array.size)
    if not counts:
        return reshaped(site, x, dims)
    scalars = [build.convert(_scalar_at(shape, axis), dtypes.S32) for axis in range(len(dims))]
    return markers.dynamic_reshape(x, scalars, dims)


@handles("real_dynamic_slice")
def _real_dynamic_slice(site: OpSite) -> Node:
    x, starts, limits, steps = site.arrays(4)
    _require_vectors(x.rank, starts, limits, steps)
    require(site.result.rank == x.rank, "its ranks differ")
    strides, first, last = site.sizes_in(steps), site.known(starts), site.known(limits)
    if first is not None and last is not None:
        return site.node(ops.SLICE, x, starts=first, limits=last, strides=strides)
    require(all(sizes.least(stride) > 0 for stride in strides), "its strides must be positive")
    ranges = zip(site.result.dims, *map(site.context.values.elements, (starts, limits)), strides)
    spans, counts = [], {}
    for axis, (stated, start, limit, stride) in enumerate(ranges):
        span = limit - start if isinstance(stated, Size) else max((stated - 1) * stride + 1, 0)
        if depends_on_data(span):
            if bound_of(stated) is None:
                site.context.values.require_followed(starts)
                site.context.values.require_followed(limits)
            _need_bounds(site)
            length = Term(_scalar_at(limits, axis)) - Term(_scalar_at(starts, axis))
            span, counts[axis] = x.dims[axis], ((length + (stride - 1)) / stride).node
            # A slice as long as the whole must fit after any start.
            x = resized(markers.set_size(x, build.constant(span, dtypes.S32), axis), axis, 2 * span)
        spans.append(span)
    offsets = [_scalar_at(starts, axis) for axis in range(x.rank)]
    block = checked(ops.DYNAMIC_SLICE, ArrayShape(x.dtype, tuple(spans)), x, *offsets, sizes=tuple(spans))
    return counted(build.slice_(block, (0,) * x.rank, spans, strides), counts)


@handles("dynamic_pad")
def _dynamic_pad(site: OpSite) -> Node:
    x, fill, *amounts = site.arrays(5)
    _require_vectors(x.rank, *amounts)
    if None not in map(site.known, amounts):
        return padded(site, *map(site.sizes_in, amounts))
    fits = fill.shape == ArrayShape(x.dtype) and site.result.rank == x.rank
    require(fits, "it needs a scalar of the operand's type, and a result of its rank")
    columns, totals = [], []
    for axis in range(x.rank):
        low, high, interior = (Term(_scalar_at(each, axis)).to(dtypes.S64) for each in amounts)
        size = Term(size_along(site, x, axis)).to(dtypes.S64)
        columns.append((low, interior + 1, size))
        total = low + high + size + apply(ops.MAXIMUM, size - 1, 0) * interior
        totals.append(build.reshape(total.node, [1]))
    dims, counts = result_dims(site, build.concatenate(totals, 0)) if totals else ((), {})
    for axis, (length, column) in enumerate(zip(dims, columns)):
        x = _padded_along(x, fill, axis, length, *column)
    return counted(x, counts)


def _padded_along(x: Node, fill: Node, axis: int, length: int, *scalars: Term) -> Node:
    """Each place looks up the element that lands there, if one does."""
    low, step, size = (each.filling([length]) for each in scalars)
    offset = Term(build.iota([length], 0, dtypes.S64)) - low
    place = offset / step
    is_element = (offset >= 0) & (place < size) & offset.equals(place * step)
    moved = taken(x, axis, place.node)
    inside = build.broadcast(is_element.node, moved.dims, [axis])
    return build.select(inside, moved, build.broadcast(fill, moved.dims, ()))


def padded_by_data(
    site: OpSite, image: Node, padding: Node, dims: ConvDims, window: Sequence[WindowDim]
) -> Node:
    """A convolution's input, dilated and padded as far as the result's type says that windows reach."""
    check_axes(dims.input_spatial, image.rank)
    check_axes(dims.output_spatial, site.result.rank)
    require(padding.dims == (len(window), 2), "it needs two amounts of padding for each spatial dimension")
    zero = build.constant(0, image.dtype)
    for number, (axis, result_axis, side) in enumerate(zip(dims.input_spatial, dims.output_spatial, window)):
        count = site.result.dims[result_axis]
        require(not isinstance(count, Size), "data sets its padding, so its type must fix the spatial sizes")
        length = sizes.maximum((count - 1) * side.stride + (side.size - 1) * side.dilation + 1, 0)
        low = Term(padding).at(0, number).at(0, 0).to(dtypes.S64)
        size = Term(size_along(site, image, axis)).to(dtypes.S64)
        image = _padded_along(image, zero, axis, length, low, low.like(side.base_dilation), size)
    return image


@handles("dynamic_gather")
def _dynamic_gather(site: OpSite) -> Node:
    x, _, slice_sizes = site.arrays(3)
    _require_vectors(x.rank, slice_sizes)
    found = list(site.context.values.elements(slice_sizes))
    numbers = indexing_dims(ops.GATHER, site.attrs.record("dimension_numbers"))
    check_axes(numbers.window, site.result.rank)
    stated = dict(zip(numbers.operand_window(x.rank), (site.result.dims[d] for d in numbers.window)))
    for axis, size in enumerate(found):
        if depends_on_data(size):
            found[axis] = stated.get(axis, 1)
            require(
                not isinstance(found[axis], Size), "data sets the size of its slices, so its type must fix it"
            )
    return gather_with(site, tuple(found))
