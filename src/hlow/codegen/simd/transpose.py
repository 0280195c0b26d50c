"""A transposing copy through square blocks of registers, compiled once for all kernels."""

from __future__ import annotations

from hlow.codegen.indices import Environment
from hlow.codegen.simd.points import Site
from hlow.codegen.simd.walker import Walker
from hlow.kernel import formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Function, Type, Unit, Value
from hlow.nests.ir import Load
from hlow.schedule.simd.axes import volume
from hlow.schedule.simd.transposes import BlockTranspose
from hlow.target.machine import LINE_BYTES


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
        if rows[0].type.lanes > 8 and distance > 1:
            # LLVM searches back through chains of shuffles, and past two steps finds nothing for its time.
            rows = [b.opaque(row) for row in rows]
    return rows


def _build(unit: Unit, type: Type, run: int, fetches_source: bool) -> Function:
    """`rows` and `columns` are the source's. Its columns come in runs, which have a step of their own."""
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
            if fetches_source:
                b.prefetch(b.offset(here, source_step * band, type))
            here = b.offset(here, source_step, type)
        there = b.offset(target, row_of(column) + row, type)
        for number, line in enumerate(_transposed(b, lines), 1):
            b.store(line, there)
            b.prefetch(b.offset(there, target_step * size, type))  # Stores that miss would wait in turn.
            if run == 1:
                there = b.offset(there, target_step, type)
            else:
                there = b.offset(target, row_of(column + number) + row, type)
    return b.function


def emit_transpose(site: Site, schedule: BlockTranspose, outer: Environment) -> None:
    b, store, load = site.b, schedule.store, schedule.store.value
    assert isinstance(load, Load)
    source, target = (site.loops.address_of(side) for side in (load, store))
    rows, *columns = block = site.along([schedule.rows, *schedule.columns])
    element, run = formats.storage_type(load.dtype), volume(columns[:-1])
    type = (Type("float", element.bits) if element.bits in (32, 64) else element).times(schedule.side)
    function = b.shared_function(_build, type, run, schedule.fetches_source)
    for environment in Walker(b).scalar(site.along(schedule.outer), outer):
        b.call(
            function,
            site.locate(load.array, source, block, environment),
            source.terms[rows.variable],
            site.locate(store.array, target, block, environment),
            target.terms[columns[-1].variable],
            target.terms[columns[0].variable],
            rows.count,
            columns[-1].count * run,
        )
