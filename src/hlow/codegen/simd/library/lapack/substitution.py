"""Forward substitution on many vectors at once: the core of our own triangular solve and Cholesky.

A panel holds one vector in each SIMD lane, so that it is a row-major [order, width] array. Substituting is
then a matrix product in a register tile, and a few steps for the tile's own triangle.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from hlow.codegen.simd.library.strided_copy import strided_copy
from hlow.hlo.dtypes import DType
from hlow.kernel.builder import Builder
from hlow.kernel.formats import storage_type
from hlow.kernel.ir import I64, POINTER, Function, Type, Unit, Value
from hlow.schedule.simd.library.lapack import SolvePanel


class View(NamedTuple):
    """A matrix in memory. Strides count elements, and may be negative."""

    start: Value
    row_stride: Value | int
    column_stride: Value | int


class Diagonal(IntEnum):
    ONES = 0
    GIVEN = 1
    # The triangle is the panel's own transpose, still being computed. A pivot that is not positive gives 0.
    ROOT = 2


@dataclass(frozen=True)
class Substitution(SolvePanel):
    """The code for panels of one element type."""

    element: Type

    @staticmethod
    def of(panel: SolvePanel, dtype: DType) -> Substitution:
        return Substitution(element=storage_type(dtype.real), **vars(panel))

    @property
    def vector(self) -> Type:
        return self.element.times(self.lanes)

    def nbytes(self, order: int) -> int:
        return order * self.vectors * self.vector.nbytes

    def substitute(
        self, b: Builder, panel: Value, triangle: View, first: Value | int, last: Value | int, how: Diagonal
    ) -> None:
        """Solves triangle @ x = panel for the rows from `first` up to `last`, the earlier ones being done."""
        function = b.unit.shared(self, lambda: self._substitution(b.unit))
        b.call(function, panel, *triangle, first, last, how)

    def copy(self, b: Builder, target: View, source: View, rows: Value | int, columns: Value | int) -> None:
        function = b.unit.shared((strided_copy, self.element), lambda: strided_copy(b.unit, self.element))
        b.call(function, *target, *source, rows, columns)

    def clear(self, b: Builder, panel: Value, order: Value | int) -> None:
        """Unused lanes must hold no subnormal leftovers, which are slow."""
        with b.loop(0, order * self.width, self.lanes) as index:
            b.store(b.constant(0, self.vector), panel, index)

    def _load_row(self, b: Builder, array: Value, row: Value) -> list[Value]:
        start = b.offset(array, row * self.width, self.vector)
        return [b.load(self.vector, start, n * self.lanes) for n in range(self.vectors)]

    def _store_row(self, b: Builder, values: list[Value], array: Value, row: Value | int) -> None:
        start = b.offset(array, row * self.width, self.vector)
        for n, value in enumerate(values):
            b.store(value, start, n * self.lanes)

    def _substitution(self, unit: Unit) -> Function:
        b = Builder(unit, "substitute", [POINTER, POINTER, I64, I64, I64, I64, I64])
        panel, triangle, row_stride, column_stride, first, last, how = b.parameters
        element, sums = self.element, b.local(self.vector, self.tile_rows * self.vectors)

        def row_of_triangle(row: Value) -> Value:
            return b.offset(triangle, row * row_stride, element)

        with b.loop(first, last, self.tile_rows) as top:
            rows = [row_of_triangle(b.op("smin", top + n, last - 1)) for n in range(self.tile_rows)]
            tile = [[b.variable(0, self.vector) for _ in range(self.vectors)] for _ in rows]
            with b.loop(0, top) as k:
                solved = self._load_row(b, panel, k)
                for coefficients, totals in zip(rows, tile):
                    factor = b.load(element, coefficients, k * column_stride)
                    for total, x in zip(totals, solved):
                        total.set(b.op("muladd", factor, x, total.get()))
            for n, totals in enumerate(tile):
                self._store_row(b, [total.get() for total in totals], sums, n)

            with b.loop(top, b.op("smin", top + self.tile_rows, last)) as row:
                totals = [b.variable(x) for x in self._load_row(b, sums, row - top)]
                with b.loop(top, row) as k:
                    factor = b.load(element, row_of_triangle(row), k * column_stride)
                    for total, x in zip(totals, self._load_row(b, panel, k)):
                        total.set(b.op("muladd", factor, x, total.get()))
                rests = [x - total.get() for x, total in zip(self._load_row(b, panel, row), totals)]
                self._store_row(b, rests, panel, row)
                with b.if_(how.ne(Diagonal.ONES)):
                    corner = b.offset(row_of_triangle(row), row * column_stride, element)
                    self._divide_row(b, rests, panel, row, corner, how.eq(Diagonal.ROOT))
        return b.function

    def _divide_row(
        self, b: Builder, rests: list[Value], panel: Value, row: Value, corner: Value, is_root: Value
    ) -> None:
        pivot = b.variable(b.load(self.element, corner))
        with b.if_(is_root):
            pivot.set(b.op("sqrt", b.op("fmax", 0, pivot.get())))
        self._store_row(b, [rest / pivot.get() for rest in rests], panel, row)
        with b.if_(is_root):
            b.store(pivot.get(), corner)
