"""Functions that make well-shaped nodes. Those that would change nothing return their operand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from hlow.hlo import dtypes, ops
from hlow.hlo.attributes import DotDims, Padding
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Attrs, Computation, Metadata, Node, Op
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.sizes import Size
from hlow.hlo.weights import Weight


def make(op: Op, *operands: Node, shape: Shape | None = None, **attrs: Unpack[Attrs]) -> Node:
    """A node of any op. `shape` is needed only where operands and attributes leave it open."""
    if op.defaults:
        attrs = {**op.defaults, **attrs}
    return Node(op, op.infer([operand.shape for operand in operands], attrs, shape), operands, attrs)


def instruction(name: str, *operands: Node, shape: Shape | None = None, **attrs: Any) -> Node:
    """`make`, by the op's name."""
    return make(ops.BY_NAME[name], *operands, shape=shape, **attrs)


def parameter(number: int, shape: Shape, name: str = "") -> Node:
    return Node(ops.PARAMETER, shape, (), {"number": number}, name)


def computation(name: str, shapes: Iterable[Shape], body: Callable[..., Node]) -> Computation:
    """The computation whose root is body(*parameters)."""
    parameters = [parameter(number, shape) for number, shape in enumerate(shapes)]
    return Computation(name, parameters, body(*parameters))


def constant(value: Any, dtype: DType | None = None) -> Node:
    """The value may be a `Size` or a `Weight`."""
    if isinstance(value, Size):
        return convert(make(ops.SIZE, shape=ArrayShape(dtypes.S64), size=value), dtype or dtypes.S64)
    array = value if isinstance(value, Weight) else np.asarray(value, dtype.numpy if dtype else None)
    return Node(
        ops.CONSTANT, ArrayShape(dtype or dtypes.from_numpy(array.dtype), array.shape), (), {"value": array}
    )


def full(dims: Sequence[int], value: Any, dtype: DType) -> Node:
    return broadcast(constant(value, dtype), dims, ())


def full_like(x: Node, value: Any) -> Node:
    return full(x.dims, value, x.dtype)


def zeros(shape: Shape) -> Node:
    if isinstance(shape, TupleShape):
        return tuple_(map(zeros, shape.elements))
    return make(ops.AFTER_ALL) if shape.dtype is dtypes.TOKEN else full(shape.dims, 0, shape.dtype)


def iota(dims: Sequence[int], dimension: int, dtype: DType) -> Node:
    return make(ops.IOTA, shape=ArrayShape(dtype, tuple(dims)), dimension=dimension)


def convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else make(ops.CONVERT, x, shape=ArrayShape(dtype))


def bitcast_convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else make(ops.BITCAST_CONVERT, x, shape=ArrayShape(dtype))


def compare(direction: str, x: Node, y: Node) -> Node:
    return make(ops.COMPARE, x, y, direction=direction)


def select(condition: Node, if_true: Node, if_false: Node) -> Node:
    return make(ops.SELECT, condition, if_true, if_false)


def broadcast(x: Node, dims: Sequence[int], dimensions: Iterable[int]) -> Node:
    dimensions = tuple(dimensions)
    if dimensions == tuple(range(len(dims))):
        return x
    return make(ops.BROADCAST, x, shape=ArrayShape(x.dtype, tuple(dims)), dimensions=dimensions)


def reshape(x: Node, dims: Iterable[int]) -> Node:
    dims = tuple(dims)
    return x if x.dims == dims else make(ops.RESHAPE, x, shape=ArrayShape(x.dtype, dims))


def transpose(x: Node, permutation: Iterable[int]) -> Node:
    permutation = tuple(permutation)
    return x if permutation == tuple(range(x.rank)) else make(ops.TRANSPOSE, x, dimensions=permutation)


def split_axis(x: Node, axis: int, count: int) -> Node:
    """Cuts an axis into this many runs, which a new axis before it counts."""
    return reshape(x, (*x.dims[:axis], count, x.dims[axis] // count, *x.dims[axis + 1 :]))


def merge_axes(x: Node, source: int, target: int) -> Node:
    """Makes axis `source` the slow half of what is axis `target` without it."""
    rest = [d for d in range(x.rank) if d != source]
    dims = [x.dims[d] * (x.dims[source] if n == target else 1) for n, d in enumerate(rest)]
    return reshape(transpose(x, [*rest[:target], source, *rest[target:]]), dims)


def pack(x: Node, permutation: Iterable[int]) -> Node:
    return make(ops.PACK, x, dimensions=tuple(permutation))


def reverse(x: Node, dimensions: Iterable[int]) -> Node:
    dimensions = tuple(dimensions)
    return make(ops.REVERSE, x, dimensions=dimensions) if dimensions else x


def slice_(
    x: Node, starts: Iterable[int], limits: Iterable[int], strides: Iterable[int] | None = None
) -> Node:
    steps = (1,) * x.rank if strides is None else tuple(strides)
    node = make(ops.SLICE, x, starts=tuple(starts), limits=tuple(limits), strides=steps)
    return x if node.shape == x.shape else node


def slice_along(x: Node, axis: int, start: int, limit: int, stride: int = 1) -> Node:
    ranges = [(start, limit, stride) if d == axis else (0, size, 1) for d, size in enumerate(x.dims)]
    return slice_(x, *zip(*ranges))


def row_at(stack: Node, place: Node) -> Node:
    """stack[place], for an index that is known only at run time."""
    row = make(ops.DYNAMIC_SLICE, stack, *_row_starts(stack, place), sizes=(1, *stack.dims[1:]))
    return reshape(row, stack.dims[1:])


def with_row(stack: Node, place: Node, row: Node) -> Node:
    return make(ops.DYNAMIC_UPDATE_SLICE, stack, reshape(row, (1, *row.dims)), *_row_starts(stack, place))


def _row_starts(stack: Node, place: Node) -> list[Node]:
    return [place, *[constant(0, place.dtype)] * (stack.rank - 1)]


def pad(x: Node, fill: Node, padding: Iterable[Padding]) -> Node:
    padding = tuple(padding)
    return make(ops.PAD, x, fill, padding=padding) if any(p != (0, 0, 0) for p in padding) else x


def concatenate(parts: Sequence[Node], dimension: int) -> Node:
    return parts[0] if len(parts) == 1 else make(ops.CONCATENATE, *parts, dimension=dimension)


def dot(lhs: Node, rhs: Node, dims: DotDims, dtype: DType | None = None) -> Node:
    return make(ops.DOT, lhs, rhs, shape=ArrayShape(dtype or lhs.dtype), dims=dims)


def labelled(node: Node, name: str, metadata: Metadata | None) -> Node:
    return Node(node.op, node.shape, node.operands, node.attrs, name, metadata)


def contraction_like(like: Node, lhs: Node, rhs: Node, **changes: Any) -> Node:
    """A dot or a convolution that sums in the type of `like`, and has its attributes but for the changes."""
    return make(like.op, lhs, rhs, shape=ArrayShape(like.dtype), **{**like.attrs, **changes})


def combiner(op: Op, dtype: DType) -> Computation:
    """The scalar computation (a, b) -> op(a, b)."""
    return computation(op.name, [ArrayShape(dtype)] * 2, lambda a, b: make(op, a, b))


def reduce(op: Op, x: Node, initial: Any, dimensions: Iterable[int]) -> Node:
    start = constant(initial, x.dtype)
    return make(ops.REDUCE, x, start, dimensions=tuple(dimensions), to_apply=combiner(op, x.dtype))


def tuple_(elements: Iterable[Node]) -> Node:
    return make(ops.TUPLE, *elements)


def arrays_of(x: Node) -> list[Node]:
    """The leaves of a value, depth first."""
    arrays = []
    for part in elements(x):
        if part.is_tuple:
            arrays += arrays_of(part)
        else:
            arrays.append(part)
    return arrays


def nested(arrays: Iterator[Node], shape: Shape) -> Node:
    """A value of this shape, whose leaves are the next of these arrays."""
    if isinstance(shape, ArrayShape):
        return next(arrays)
    return tuple_([nested(arrays, element) for element in shape.elements])


def element(x: Node, index: int) -> Node:
    return x.operands[index] if x.op is ops.TUPLE else make(ops.GET_TUPLE_ELEMENT, x, index=index)


def elements(x: Node) -> list[Node]:
    """The elements of a tuple, or the array itself."""
    if x.op is ops.TUPLE:
        return list(x.operands)
    if isinstance(x.shape, TupleShape):
        shapes = enumerate(x.shape.elements)
        return [Node(ops.GET_TUPLE_ELEMENT, shape, (x,), {"index": index}) for index, shape in shapes]
    return [x]


def one_or_tuple(parts: Sequence[Node]) -> Node:
    return parts[0] if len(parts) == 1 else tuple_(parts)
