"""Shape inference for elementwise ops and data movement, and what all the rules in the op table share.

A rule takes the operand shapes, the attributes and the declared shape, and raises ShapeError on a misfit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.attributes import DIRECTIONS
from hlow.hlo.ir import Attrs, Computation
from hlow.hlo.layouts import stored_dims
from hlow.hlo.limits import MAX_ELEMENTS
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.sizes import greatest, may_be_ordered

Arrays = Sequence[ArrayShape]


class ShapeError(HlowError):
    """Operands or attributes do not fit their op. Whoever catches it adds the place."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def check_axes(axes: Sequence[int], rank: int, what: str = "dimensions") -> None:
    if len(axes) and (len(set(axes)) != len(axes) or min(axes) < 0 or max(axes) >= rank):
        raise ShapeError(f"{what} {list(axes)} must be distinct and below the rank, {rank}")


def check_magnitudes(numbers: Iterable[int], what: str) -> None:
    """Index arithmetic is done in 64 bits."""
    if not all(may_be_ordered(-MAX_ELEMENTS, number, MAX_ELEMENTS) for number in numbers):
        raise ShapeError(f"{what} must stay within {MAX_ELEMENTS:,}")


def check_choice(attrs: Mapping[str, object], name: str, choices: Sequence[str]) -> None:
    if attrs[name] not in choices:
        raise ShapeError(f"{name} must be one of {', '.join(choices)}, not {attrs[name]}")


def check_signature(callee: Computation, parameters: Sequence[Shape], result: Shape | None = None) -> Shape:
    """Returns what the callee returns, which must be `result` if that is given."""
    taken = tuple([parameter.shape for parameter in callee.parameters])
    if taken != tuple(parameters):
        raise ShapeError(f"{callee.name} must take {TupleShape(tuple(parameters))}, not {TupleShape(taken)}")
    if result is not None and callee.root.shape != result:
        raise ShapeError(f"{callee.name} must return {result}, not {callee.root.shape}")
    return callee.root.shape


def as_array(shape: Shape | None) -> ArrayShape:
    if not isinstance(shape, ArrayShape) or shape.dtype is dtypes.TOKEN:
        require(shape is not None, "the result must be an array whose shape is written before the op")
        raise ShapeError(f"the result must be an array, not {shape}")
    return shape


def one_or_tuple(shapes: Iterable[ArrayShape]) -> Shape:
    found = tuple(shapes)
    return found[0] if len(found) == 1 else TupleShape(found)


def declared(operands: Sequence[Shape], attrs: Attrs, given: Shape) -> Shape:
    return given


def constant(operands: Arrays, attrs: Attrs, given: Shape) -> Shape:
    value = attrs["value"]
    if not isinstance(given, ArrayShape):
        raise ShapeError("a constant must be an array")
    if value is not None and (value.shape != given.dims or value.dtype != given.dtype.numpy):
        raise ShapeError(f"a constant of {given} holds {value.dtype}{list(value.shape)}")
    return given


def first(operands: Sequence[Shape], attrs: Attrs, given: Shape | None) -> Shape:
    return operands[0]


def same(operands: Arrays, attrs: Attrs, given: Shape | None) -> ArrayShape:
    for other in operands[1:]:
        if other is not operands[0] and other != operands[0]:
            raise ShapeError(f"operands {operands[0]} and {other} differ")
    return operands[0]


def predicate(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    return ArrayShape(dtypes.PRED, same(operands, attrs, given).dims)


def compare(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    check_choice(attrs, "direction", DIRECTIONS)
    return predicate(operands, attrs, given)


def reduce_precision(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    require(1 <= attrs["exponent_bits"] < 2**31, "it needs at least one exponent bit")
    require(0 <= attrs["mantissa_bits"] < 2**31, "the number of mantissa bits is out of range")
    return operands[0]


def real_part(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    return ArrayShape(operands[0].dtype.real, operands[0].dims)


def complex_pair(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    part = same(operands, attrs, given)
    require(part.dtype in (dtypes.F32, dtypes.F64), "the parts must be f32 or f64")
    return ArrayShape(dtypes.complex_of(part.dtype), part.dims)


def select(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    result = same(operands[1:], attrs, given)
    require(operands[0] == ArrayShape(dtypes.PRED, result.dims), "the condition must be pred, of equal size")
    return result


def convert(operands: Arrays, attrs: Attrs, given: ArrayShape) -> Shape:
    return ArrayShape(as_array(given).dtype, operands[0].dims)


def bitcast_convert(operands: Arrays, attrs: Attrs, given: ArrayShape) -> Shape:
    source, target, dims = operands[0].dtype.bits, as_array(given).dtype.bits, operands[0].dims
    require(max(source, target) % min(source, target) == 0, "one width must divide the other")
    if source < target:
        require(dims[-1:] == (target // source,), f"the last dimension must be {target // source}")
        return ArrayShape(given.dtype, dims[:-1])
    return ArrayShape(given.dtype, dims + (source // target,) * (source > target))


def iota(operands: Arrays, attrs: Attrs, given: ArrayShape) -> Shape:
    check_axes([attrs["dimension"]], as_array(given).rank)
    return given


def size(operands: Arrays, attrs: Attrs, given: ArrayShape) -> Shape:
    require(as_array(given).dtype.is_integer and not given.dims, "a size is an integer scalar")
    return given


def set_dimension_size(operands: Arrays, attrs: Attrs, given: ArrayShape) -> Shape:
    (x, count), axis = operands, attrs["dimension"]
    check_axes([axis], min(x.rank, as_array(given).rank))
    require(count.dtype.is_integer and not count.dims, "the size must be an integer scalar")
    return ArrayShape(x.dtype, (*x.dims[:axis], given.dims[axis], *x.dims[axis + 1 :]))


def broadcast(operands: Arrays, attrs: Attrs, given: ArrayShape) -> Shape:
    check_axes(attrs["dimensions"], len(as_array(given).dims))
    if tuple([given.dims[d] for d in attrs["dimensions"]]) != operands[0].dims:
        raise ShapeError(
            f"{operands[0]} does not lie along dimensions {list(attrs['dimensions'])} of {given}"
        )
    return ArrayShape(operands[0].dtype, given.dims)


def reshape(operands: Arrays, attrs: Attrs, given: ArrayShape) -> Shape:
    if operands[0].size != as_array(given).size:
        raise ShapeError(f"{operands[0]} and {given} differ in their number of elements")
    return ArrayShape(operands[0].dtype, given.dims)


def split_rows(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    (x,), axis, bounds = operands, attrs["dimension"], [*map(greatest, attrs["sizes"])]
    require(x.dims[axis : axis + 1] == (math.prod(bounds),), "the dimension must have room for the sizes")
    return ArrayShape(x.dtype, (*x.dims[:axis], *bounds, *x.dims[axis + 1 :]))


def merge_rows(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    (x,), axis, bounds = operands, attrs["dimension"], tuple(map(greatest, attrs["sizes"]))
    require(x.dims[axis : axis + len(bounds)] == bounds, "the dimensions must be the bounds of the sizes")
    return ArrayShape(x.dtype, (*x.dims[:axis], math.prod(bounds), *x.dims[axis + len(bounds) :]))


def transpose(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    (x,) = operands
    require(sorted(attrs["dimensions"]) == list(range(x.rank)), "dimensions must be a permutation")
    return ArrayShape(x.dtype, tuple([x.dims[d] for d in attrs["dimensions"]]))


def reverse(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    check_axes(attrs["dimensions"], operands[0].rank)
    return operands[0]


def slice_(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    (x,) = operands
    starts, limits, strides = attrs["starts"], attrs["limits"], attrs["strides"]
    require(len(starts) == len(limits) == len(strides) == x.rank, "it needs one range for each dimension")
    for start, limit, stride, size in zip(starts, limits, strides, x.dims):
        if not (may_be_ordered(0, start, limit, size) and 0 < stride <= MAX_ELEMENTS):
            raise ShapeError(f"range {start}:{limit}:{stride} does not fit a dimension of {size}")
    return ArrayShape(
        x.dtype, tuple((b - a + step - 1) // step for a, b, step in zip(starts, limits, strides))
    )


def _check_window_at(x: ArrayShape, sizes: Sequence[int], starts: Arrays) -> None:
    require(len(starts) == len(sizes) == x.rank, "it needs one start index and size for each dimension")
    require(all(s.dtype.is_integer and not s.dims for s in starts), "start indices must be integer scalars")
    fits = all(may_be_ordered(0, size, dim) for size, dim in zip(sizes, x.dims))
    require(fits, "the slice is larger than the operand")


def dynamic_slice(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    require(operands, "it needs an array to slice")
    _check_window_at(operands[0], attrs["sizes"], operands[1:])
    return ArrayShape(operands[0].dtype, attrs["sizes"])


def dynamic_update_slice(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    require(len(operands) >= 2 and operands[0].dtype is operands[1].dtype, "it needs an update of equal type")
    _check_window_at(operands[0], operands[1].dims, operands[2:])
    return operands[0]


def pad(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    x, fill = operands
    require(fill == ArrayShape(x.dtype), "the padding value must be a scalar of the operand's type")
    require(len(attrs["padding"]) == x.rank, "it needs padding for each dimension")
    check_magnitudes((amount for padding in attrs["padding"] for amount in padding), "padding")
    check_magnitudes((size * p.interior for p, size in zip(attrs["padding"], x.dims)), "padding")
    dims = tuple(padding.apply(size) for padding, size in zip(attrs["padding"], x.dims))
    amounts = (*dims, *(padding.interior for padding in attrs["padding"]))
    require(all(may_be_ordered(0, amount) for amount in amounts), "negative size")
    return ArrayShape(x.dtype, dims)


def concatenate(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    require(operands, "it needs at least one operand")
    axis, head = attrs["dimension"], operands[0]
    check_axes([axis], head.rank)
    before, after = head.dims[:axis], head.dims[axis + 1 :]
    for x in operands:
        if (x.dtype, x.rank, x.dims[:axis], x.dims[axis + 1 :]) != (head.dtype, head.rank, before, after):
            raise ShapeError(f"{head} and {x} differ outside dimension {axis}")
    return ArrayShape(head.dtype, (*before, sum(x.dims[axis] for x in operands), *after))


def bitcast(operands: Arrays, attrs: Attrs, given: ArrayShape) -> Shape:
    source, target = operands[0], as_array(given)
    source_bits, target_bits = (math.prod(stored_dims(each)) * each.dtype.bits for each in (source, target))
    if source_bits != target_bits:
        with_tiles = ", with the padding of their tiles" if source.tiles or target.tiles else ""
        raise ShapeError(f"{source} and {target} differ in size{with_tiles}")
    if math.prod(stored_dims(source)) > MAX_ELEMENTS:
        raise ShapeError(f"the tiles of {source} hold more than {MAX_ELEMENTS} elements")
    return given
