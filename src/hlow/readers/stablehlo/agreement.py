"""Makes sizes agree where an op or a type needs them equal but their formulas differ."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from hlow.hlo import build, ops, sizes
from hlow.hlo.attributes import IndexingDims, Padding
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Node, Op
from hlow.hlo.shapes import Shape, TupleShape
from hlow.hlo.sizes import Size
from hlow.readers.bounded import markers
from hlow.readers.stablehlo.conditions import at_least
from hlow.readers.stablehlo.open_sizes import ParameterSizes, bound_of, is_open_size, may_be

# An operand's number, one of its axes, and the size that it must have there.
Demand = tuple[int, int, int]


def resized(x: Node, axis: int, size: int) -> Node:
    """Cuts the end of an axis off, or adds zeros."""
    if sizes.least(size - x.dims[axis]) < 0 <= sizes.greatest(x.dims[axis] - size):
        x = _lengthened(x, axis, sizes.maximum(size - x.dims[axis], 0))
        return build.slice_along(x, axis, 0, size)
    return _lengthened(x, axis, size - x.dims[axis])


def with_room(x: Node, axis: int, bound: int) -> Node:
    """For a program that is read at its bounds: the same elements under another bound."""
    if x.dims[axis] == bound:
        return x
    return markers.set_size(resized(x, axis, bound), markers.get_size(x, axis), axis)


def with_equal_room(values: Sequence[Node]) -> list[Node]:
    if values[0].is_tuple:
        columns = [with_equal_room(column) for column in zip(*map(build.elements, values))]
        return [build.tuple_(column[n] for column in columns) for n in range(len(values))]
    for axis in range(values[0].rank):
        bound = reduce(sizes.maximum, (x.dims[axis] for x in values))
        values = [with_room(x, axis, bound) for x in values]
    return list(values)


def _lengthened(x: Node, axis: int, extra: int) -> Node:
    padding = [Padding(0, extra if d == axis else 0) for d in range(x.rank)]
    return build.pad(x, build.constant(0, x.dtype), padding)


class Sizing:
    """How a program with open sizes is being read.

    Usually each size is a formula in those of the parameters. If data sets one, it is read `at_bounds`:
    a bounded dimension is as long as its bound, and `readers.bounded` then works the sizes out from markers.
    """

    def __init__(self, parameters: ParameterSizes, at_bounds: bool) -> None:
        self.parameters, self.at_bounds = parameters, at_bounds

    def with_size(self, x: Node, axis: int, size: int) -> Node:
        """The same array, which the program says has this size. Two numbers are left to differ."""
        if x.dims[axis] == size or not (isinstance(size, Size) or isinstance(x.dims[axis], Size)):
            return x
        self.parameters.unify(x.dims[axis], size)
        return build.slice_along(x, axis, 0, size)

    def with_shape(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape or not may_be(x.shape, shape):
            return x
        if isinstance(shape, TupleShape):
            return build.tuple_(map(self.with_shape, build.elements(x), shape.elements))
        for axis, size in enumerate(shape.dims):
            x = self.with_size(x, axis, size)
        return x

    def as_declared(self, x: Node, declared: Shape) -> Node:
        if isinstance(declared, TupleShape):
            elements = build.elements(x)
            fitted = list(map(self.as_declared, elements, declared.elements))
            return x if fitted == elements else build.tuple_(fitted)
        for axis, size in enumerate(declared.dims):
            require(
                not is_open_size(x.dims[axis]), f"nothing gives the size of dimension {axis} of {declared}"
            )
            if not isinstance(size, Size):
                x = self.with_size(x, axis, size)
            elif (bound := bound_of(size)) is not None and self.at_bounds:
                x = with_room(x, axis, bound)
            elif bound is not None:
                complaint = f"the size {x.dims[axis]} must be at most its bound, {bound}"
                self.parameters.assume(at_least(bound, x.dims[axis]), complaint)
        return x

    def agreed(self, op: Op, operands: Sequence[Node], attrs: dict[str, Any]) -> tuple[Node, ...]:
        """Any other misfit is left for the op's own rule to report."""
        agreeing = list(operands)
        if not any(x.is_tuple for x in operands):
            with suppress(IndexError):
                for number, axis, size in _demands(op, [x.dims for x in operands], attrs):
                    agreeing[number] = self.with_size(agreeing[number], axis, size)
        return tuple(agreeing)


def _demands(op: Op, dims: list[tuple[int, ...]], attrs: dict[str, Any]) -> list[Demand]:
    def alike(numbers: range, but: int | None = None) -> list[Demand]:
        model = dims[numbers[0]]
        return [(n, axis, model[axis]) for n in numbers for axis in range(len(dims[n])) if axis != but]

    def paired(first: int, axes: Sequence[int], second: int, others: Sequence[int]) -> list[Demand]:
        return [(second, other, dims[first][axis]) for axis, other in zip(axes, others)]

    count = len(dims)
    if ops.ELEMENTWISE in op.traits or op in (ops.SORT, ops.MAP):
        return alike(range(count))
    if op in (ops.REDUCE, ops.REDUCE_WINDOW):
        return alike(range(count // 2))
    if op is ops.CONCATENATE:
        return alike(range(count), but=attrs["dimension"])
    if op is ops.DOT:
        dot = attrs["dims"]
        return paired(0, dot.lhs_batch + dot.lhs_contracting, 1, dot.rhs_batch + dot.rhs_contracting)
    if op is ops.CONVOLUTION:
        conv = attrs["dims"]
        return [(0, conv.input_feature, dims[1][conv.kernel_input] * attrs["feature_group_count"])]
    if op is ops.GATHER:
        return paired(0, attrs["dims"].operand_batch, 1, attrs["dims"].indices_batch)
    if op is ops.SCATTER:
        return alike(range(count // 2)) + _scatter_demands(dims, attrs["dims"])
    if op is ops.SELECT_AND_SCATTER:
        return [(1, axis, dim.positions(dims[0][axis])) for axis, dim in enumerate(attrs["window"])]
    if op in (ops.CHOLESKY, ops.TRIANGULAR_SOLVE):
        rank = len(dims[0])
        square = paired(0, [-2], 0, [rank - 1])
        if op is ops.CHOLESKY:
            return square
        return square + paired(0, range(rank - 1), 1, [*range(rank - 2), rank - 1 - attrs["left_side"]])
    if op is ops.FFT:
        *leading, last = attrs["lengths"]
        lengths = [*leading, last // 2 + 1 if attrs["kind"] == "IRFFT" else last]
        return [(0, axis, size) for axis, size in enumerate(lengths, len(dims[0]) - len(lengths))]
    if "feature_index" in attrs:
        vectors = [(n, 0, dims[0][attrs["feature_index"]]) for n in range(1, min(count, 5))]
        return vectors[:3] + alike(range(0, 5, 4)) if op is ops.BATCH_NORM_GRAD else vectors
    return []


def _scatter_demands(dims: list[tuple[int, ...]], numbers: IndexingDims) -> list[Demand]:
    count = len(dims) // 2
    indices = list(dims[count])
    demands = []
    for axis, other in zip(numbers.operand_batch, numbers.indices_batch):
        indices[other] = dims[0][axis]
        demands.append((count, other, indices[other]))
    batch = iter([size for axis, size in enumerate(indices) if axis != numbers.index_vector_dim])
    update = [size if d in numbers.window else next(batch, size) for d, size in enumerate(dims[count + 1])]
    return demands + [
        (n, axis, size) for n in range(count + 1, len(dims)) for axis, size in enumerate(update)
    ]
