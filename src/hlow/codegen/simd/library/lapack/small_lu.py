"""LU factors of small real matrices, a row to a vector. Calling LAPACK would take longer than the work."""

from __future__ import annotations

from hlow.codegen.kernels import Kernel, Task
from hlow.codegen.simd.library.lapack.matrices import part_type
from hlow.codegen.simd.library.tasks import launch_each
from hlow.hlo.ir import Node
from hlow.kernel.ir import I32, Type, Unit, Value
from hlow.schedule.library.lapack import Problem

_MAX_ORDER = 32


def small_lu_kernel(unit: Unit, node: Node, problem: Problem) -> Kernel | None:
    order = problem.facts.n
    is_small = problem.batch and 1 < order == problem.facts.m <= _MAX_ORDER
    if problem.routine.name != "getrf" or problem.dtype.is_complex or not is_small:
        return None
    row = part_type(problem.dtype).times(1 << (order - 1).bit_length())
    kernel = Kernel(may_overwrite={0: [0]})
    b = Task(unit, "lu", node, kernel)
    rows, mask = b.scratch(0, order * row.nbytes), b.first_lanes(order, row.lanes)
    with launch_each(b, problem.batch, 8 * order * order) as item:
        with b.loop(0, order) as i:
            b.store(b.load(row, b.operand(0), (item * order + i) * order, mask), rows, i * row.lanes)
        info = _eliminate(b, row, rows, order, b.offset(b.result(1), item * order, I32))
        b.store(info, b.result(2), item)
        with b.loop(0, order) as i:
            b.store(b.load(row, rows, i * row.lanes), b.result(0), (item * order + i) * order, mask)
    return kernel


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
