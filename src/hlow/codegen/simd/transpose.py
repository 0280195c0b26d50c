"""A transposing copy through square blocks of registers, compiled once for all kernels."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.codegen.simd.axes import Axis, volume
from hlow.codegen.simd.microkernel import LINE_BYTES
from hlow.codegen.simd.points import Environment, Place, Point, Site, corner
from hlow.codegen.simd.walker import Walker
from hlow.kernel import formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Function, Type, Unit, Value
from hlow.nests.index import Index
from hlow.nests.ir import Load, Nest

SHORTEST_SIDE = 8


def exchange(b: Builder, x: Value, y: Value, distance: int) -> tuple[Value, Value]:
    """Swaps the odd runs of `distance` lanes in x with the even ones in y."""
    size = x.type.lanes
    upper = [size + lane - distance if lane & distance else lane for lane in range(size)]
    lower = [size + lane if lane & distance else lane + distance for lane in range(size)]
    return b.shuffle(x, y, upper), b.shuffle(x, y, lower)


def _transposed(b: Builder, rows: list[Value]) -> list[Value]:
    for distance in (1 << n for n in range(len(rows).bit_length() - 1)):
        for r in range(len(rows)):
            if not r & distance:
                rows[r], rows[r + distance] = exchange(b, rows[r], rows[r + distance], distance)
    return rows


def _build(unit: Unit, type: Type, run: int) -> Function:
    b = Builder(unit, f"transpose{type}", [POINTER, I64, POINTER, I64, I64, I64, I64])
    source, source_step, target, target_step, step_in_run, rows, columns = b.parameters
    size = type.lanes

    def row_of(column: Value) -> Value:
        if run == 1:
            return column * target_step
        return b.op("udiv", column, run) * target_step + b.op("urem", column, run) * step_in_run

    with b.if_(b.op("smin", rows, columns) < size):
        with b.loop(0, rows) as row, b.loop(0, columns) as column:
            b.store(b.load(type.scalar, source, row * source_step + column), target, row_of(column) + row)
        b.return_()
    band = max(LINE_BYTES // type.scalar.nbytes, size)  # so that each line of the target is filled at one go
    with (
        b.loop(0, rows, band) as first,
        b.loop(0, columns, size) as column,
        b.loop(first, b.op("smin", first + band, rows), size) as row,
    ):
        # The last blocks overlap.
        row, column = b.op("smin", row, rows - size), b.op("smin", column, columns - size)
        here, lines = b.offset(source, row * source_step + column, type), []
        for _ in range(size):
            lines.append(b.load(type, here))
            b.prefetch(b.offset(here, source_step * band, type))
            here = b.offset(here, source_step, type)
        there = b.offset(target, row_of(column) + row, type)
        for number, line in enumerate(_transposed(b, lines), 1):
            b.store(line, there)
            if run == 1:
                there = b.offset(there, target_step, type)
            else:
                there = b.offset(target, row_of(column + number) + row, type)
    return b.function


def _function(unit: Unit, element: Type, shortest_side: int, run: int) -> Function:
    """f(source, its row step, target, its step for each run, and within one, the source's rows, its columns)

    The source's columns come in runs of this length.
    """
    size = min(unit.machine.lanes(element.nbytes), 16, 1 << shortest_side.bit_length() - 1)
    type = (Type("float", element.bits) if element.bits in (32, 64) else element).times(size)
    return unit.shared(("transpose", type, run), lambda: _build(unit, type, run))


def _column_axes(axes: Sequence[Axis], source: Index, target: Index) -> list[Axis]:
    """Axes that are adjacent in the source, innermost first: a long one, after any run of short ones."""
    found: list[Axis] = []
    while axis := next(
        (a for a in axes if source.stride(a.variable) == volume(found) and a not in found), None
    ):
        if axis.size >= SHORTEST_SIDE:
            return [*found, axis]
        steps = [target.stride(each.variable) for each in (*found, axis)]
        if not axis.is_whole or not steps[0] or steps[-1] != steps[0] * volume(found):
            break
        found.append(axis)
    return []


def emit_transpose(site: Site, nest: Nest, axes: Sequence[Axis], environment: Environment) -> bool:
    """Emits the nest if it is a copy whose two sides run along different axes."""
    if nest.reductions or nest.serial or len(nest.stores) != 1:
        return False
    (store,), load = nest.stores, nest.stores[0].value
    if not isinstance(load, Load) or load.tests or store.tests:
        return False
    source, target = (site.loops.address(side.array, side.indices) for side in (load, store))
    rows = next((axis for axis in axes if target.stride(axis.variable) == 1), None)
    across = _column_axes(axes, source, target)
    if not rows or not across or rows in across or rows.size < SHORTEST_SIDE:
        return False
    source_step, run = source.stride(rows.variable), volume(across[:-1])
    target_step, step_in_run = (target.stride(across[n].variable) for n in (-1, 0))
    if not source_step or not target_step or not step_in_run:
        return False
    element = formats.storage_type(load.dtype)
    function = _function(site.b.unit, element, min(rows.size, volume(across)), run)

    def copy(environment: Environment) -> None:
        point = Point(site, Place({**environment, **corner([rows, *across])}))
        here = point.locate(site.pointers[load.array], source, element)[0]
        there = point.locate(site.pointers[store.array], target, element)[0]
        counts = rows.count, across[-1].count * run
        site.b.call(function, here, source_step, there, target_step, step_in_run, *counts)

    Walker(site.b).scalar([axis for axis in axes if axis not in (rows, *across)], environment, copy)
    return True
