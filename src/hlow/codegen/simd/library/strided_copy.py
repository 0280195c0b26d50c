"""Copies a matrix between any two layouts, an element at a time."""

from __future__ import annotations

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Function, Type, Unit

# Columns that are a power of two apart share a cache set, so a copy takes no more at once than its ways.
_COPIED_ROWS, _COPIED_COLUMNS = 64, 8


def strided_copy(unit: Unit, element: Type) -> Function:
    """Strides count scalars, of which an element may have several."""
    b = Builder(unit, "strided_copy", [POINTER, I64, I64, POINTER, I64, I64, I64, I64])
    target, target_row, target_column, source, source_row, source_column, rows, columns = b.parameters
    with (
        b.loop(0, rows, _COPIED_ROWS) as top,
        b.loop(0, columns, _COPIED_COLUMNS) as left,
        b.loop(top, b.op("smin", top + _COPIED_ROWS, rows)) as row,
    ):
        to, origin = b.offset(target, row * target_row, element), b.offset(source, row * source_row, element)
        with b.loop(left, b.op("smin", left + _COPIED_COLUMNS, columns)) as column:
            b.store(b.load(element, origin, column * source_column), to, column * target_column)
    return b.function
