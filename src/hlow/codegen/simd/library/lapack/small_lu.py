"""LU factors of small real matrices, a row to a vector."""

from __future__ import annotations

from hlow.codegen.kernels import Task
from hlow.kernel.formats import storage_type
from hlow.kernel.ir import I32, Type, Value
from hlow.schedule.simd.library.lapack import SmallLu


def emit(b: Task, schedule: SmallLu) -> None:
    order = schedule.problem.facts.n
    row = storage_type(schedule.problem.dtype.real).times(schedule.lanes)
    rows, mask = b.scratch(0, order * row.nbytes), b.first_lanes(order, row.lanes)
    with b.launch_each(schedule.tasks) as item:
        with b.loop(0, order) as i:
            b.store(b.load(row, b.operand(0), (item * order + i) * order, mask), rows, i * row.lanes)
        info = _eliminate(b, row, rows, order, b.offset(b.result(1), item * order, I32))
        b.store(info, b.result(2), item)
        with b.loop(0, order) as i:
            b.store(b.load(row, rows, i * row.lanes), b.result(0), (item * order + i) * order, mask)


def _eliminate(b: Task, row: Type, rows: Value, order: int, pivots: Value) -> Value:
    """Returns the number, from 1, of the first zero pivot, or 0."""
    info, columns, pitch = b.variable(0, I32), b.vector(range(row.lanes), row.scalar), row.lanes
    with b.loop(0, order) as k:
        chosen, largest = b.variable(k), b.variable(b.op("fabs", b.load(row.scalar, rows, k * (pitch + 1))))
        with b.loop(k + 1, order) as i:
            size = b.op("fabs", b.load(row.scalar, rows, i * pitch + k))
            is_larger = size > largest.get()
            chosen.set(b.select(is_larger, i, chosen.get()))
            largest.set(b.select(is_larger, size, largest.get()))
        source = b.offset(rows, chosen.get() * pitch, row)
        top, pivot = b.load(row, source), b.load(row.scalar, source, k)
        b.store(b.load(row, rows, k * pitch), source)
        b.store(top, rows, k * pitch)
        b.store(b.resize(chosen.get() + 1, I32, True), pivots, k)
        info.set(b.select(pivot.eq(0) & info.get().eq(0), b.resize(k + 1, I32, True), info.get()))
        column = b.cast("sitofp", k, row.scalar)
        with b.if_(pivot.ne(0)), b.loop(k + 1, order) as i:
            old, factor = b.load(row, rows, i * pitch), b.load(row.scalar, rows, i * pitch + k) / pivot
            new = b.select(columns > column, b.op("muladd", -factor, top, old), old)
            b.store(b.select(columns.eq(column), factor, new), rows, i * pitch)
    return info.get()
