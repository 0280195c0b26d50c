"""What happens to matrices on their way to LAPACK and back."""

from __future__ import annotations

from hlow.codegen.kernels import Task
from hlow.hlo.dtypes import DType
from hlow.hlo.shapes import ArrayShape
from hlow.kernel.builder import Builder
from hlow.kernel.formats import storage_type
from hlow.kernel.ir import BOOL, I64, POINTER, Function, Type, Unit, Value

# A tile's rows stay in one cache set's ways even when the row length is a power of two.
_TILE = 8


def parts(dtype: DType) -> int:
    """The scalars in one element."""
    return 2 if dtype.is_complex else 1


def _transpose_function(unit: Unit, element: Type, in_place: bool) -> Function:
    b = Builder(unit, "transpose", [POINTER, POINTER, I64, I64])
    target, source, rows, columns = b.parameters
    with (  # In place, only what is below the diagonal is visited.
        b.loop(0, rows, _TILE) as top,
        b.loop(0, top + 1 if in_place else columns, _TILE) as left,
        b.loop(top, b.op("smin", top + _TILE, rows)) as row,
        b.loop(left, b.op("smin", left + _TILE, row if in_place else columns)) as column,
    ):
        here, there = (row * columns + column) * element.lanes, (column * rows + row) * element.lanes
        value = b.load(element, source, here)
        if in_place:
            b.store(b.load(element, target, there), source, here)
        b.store(value, target, there)
    return b.function


def transpose(b: Task, target: Value, source: Value, dtype: DType, rows: int, columns: int) -> None:
    """The source is row-major with these sizes. The target is separate, or else the very same Value."""
    in_place, element = target is source, storage_type(dtype.real).times(parts(dtype))
    assert rows == columns or not in_place
    b.call(b.shared_function(_transpose_function, element, in_place), target, source, rows, columns)


def is_finite(b: Builder, matrix: Value, shape: ArrayShape, triangle: str | None) -> Value:
    """Whether a column-major matrix, or its triangle L or U, is free of NaN and infinity."""
    rows, columns = shape.dims
    type, count = storage_type(shape.dtype.real), parts(shape.dtype)
    finite = b.variable(1, BOOL)
    with b.loop(0, columns) as column:
        first = column if triangle == "L" else 0
        last = column + 1 if triangle == "U" else rows
        with b.loop((column * rows + first) * count, (column * rows + last) * count) as index:
            finite.set(finite.get() & (b.op("fabs", b.load(type, matrix, index)) < float("inf")))
    return finite.get()


def largest_part(b: Builder, array: Value, dtype: DType, size: int) -> Value:
    largest = b.variable(0, storage_type(dtype.real))
    with b.loop(0, size * parts(dtype)) as index:
        largest.set(b.op("fmax", b.op("fabs", b.load(largest.type, array, index)), largest.get()))
    return largest.get()


def fill(b: Builder, array: Value, shape: ArrayShape, number: float) -> None:
    with b.loop(0, shape.size * parts(shape.dtype)) as index:
        b.store(b.constant(number, storage_type(shape.dtype.real)), array, index)


def unpack_eigenvectors(b: Builder, target: Value, packed: Value, wi: Value, type: Type, n: int) -> None:
    """Real geev's column-major vectors, as a row-major complex matrix.

    A conjugate pair of eigenvalues, the one with wi > 0 first, shares two columns: real and imaginary parts.
    """
    with b.loop(0, n) as column:
        imaginary = b.load(type, wi, column)
        opens, closes = (imaginary > 0) & (column < n - 1), (imaginary < 0) & (column > 0)
        real_column = b.select(closes, column - 1, column)
        imaginary_column = b.select(opens, column + 1, column)
        with b.loop(0, n) as row:
            part = b.load(type, packed, imaginary_column * n + row)
            position = (row * n + column) * 2
            b.store(b.load(type, packed, real_column * n + row), target, position)
            b.store(b.select(opens, part, b.select(closes, -part, 0)), target, position + 1)
