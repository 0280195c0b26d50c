"""Real Cholesky factors and triangular solves without LAPACK, on our own threads.

They need no SciPy, wake none of OpenBLAS's spinning threads, and give the same bits on any number of ours.
"""

from __future__ import annotations

from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.simd.library.lapack.substitution import Diagonal, Substitution, View
from hlow.hlo.shapes import ceil_div
from hlow.kernel.ir import I32, I64, Value
from hlow.schedule.library.lapack import Problem
from hlow.schedule.simd.library.lapack import Cholesky, TriangularSolve


def emit_solve(task: Task, schedule: TriangularSolve) -> None:
    """Every case is lower @ x = b, once the strides transpose the matrices or reverse their order."""
    panel = Substitution.of(schedule.panel, schedule.problem.dtype)
    facts, element = schedule.problem.facts, panel.element
    order, is_left = facts.k, facts.side == "L"
    count = facts.n if is_left else facts.m
    is_transposed = (facts.trans_x != "N") == is_left
    step = 1 if (facts.uplo == "L") != is_transposed else -1
    origin = 0 if step == 1 else order - 1
    along, across = (facts.n, 1) if is_left else (1, facts.n)

    panels = ceil_div(count, panel.width)
    item = task.op("udiv", task.number, panels)
    first = task.op("urem", task.number, panels) * panel.width
    a = task.offset(task.operand(0), item * order * order + origin * (order + 1), element)
    lower = View(a, step, step * order) if is_transposed else View(a, step * order, step)
    b = task.offset(task.result(), item * order * count + origin * along + first * across, element)
    vectors, width = View(b, step * along, across), task.op("smin", count - first, panel.width)

    packed = View(task.scratch(0, panel.nbytes(order)), panel.width, 1)
    if count % panel.width:
        with task.if_(width < panel.width):
            panel.clear(task, packed.start, order)
    panel.copy(task, packed, vectors, order, width)
    diagonal = Diagonal.ONES if facts.diag == "U" else Diagonal.GIVEN
    panel.substitute(task, packed.start, lower, 0, order, diagonal)
    panel.copy(task, vectors, packed, order, width)
    task.launch(schedule.tasks.count, schedule.tasks.cycles)


def emit_cholesky(kernel: CpuKernel, schedule: Cholesky) -> None:
    problem, batch, tasks = schedule.problem, schedule.problem.batch, schedule.tasks
    panel = Substitution.of(schedule.panel, problem.dtype)
    task = Task(kernel, "cholesky")
    if not schedule.is_pipelined:
        with task.loop(0, problem.facts.n, panel.width) as top:
            _factor_rows(task, problem, panel, task.number, top, None)
        task.launch(tasks.count, tasks.cycles)
        return

    (counters,) = schedule.workspaces
    reset = Task(kernel, "cholesky_reset")
    with reset.loop(0, 1 + batch) as index:
        reset.store(reset.constant(0), reset.resource(counters), index)
    reset.launch()
    # Panels are handed out in order of arrival, so a task only ever waits for one that is running.
    ticket = task.atomic("add", task.resource(counters), task.constant(1))
    item = task.op("urem", ticket, batch)
    top = task.op("udiv", ticket, batch) * panel.width
    _factor_rows(task, problem, panel, item, top, task.offset(task.resource(counters), item + 1, I64))
    task.launch(tasks.count, tasks.cycles)


def _factor_rows(
    task: Task, problem: Problem, panel: Substitution, item: Value, top: Value, finished: Value | None
) -> None:
    """One panel's rows of L: each solves L @ x = a's row up to the diagonal block, which is factored last."""
    order, element = problem.facts.n, panel.element
    row_stride, column_stride = (order, 1) if problem.facts.uplo == "L" else (1, order)
    a = task.offset(task.result(0), item * order * order, element)
    lower = View(a, row_stride, column_stride)
    rows = View(task.offset(a, top * row_stride, element), column_stride, row_stride)
    packed = View(task.scratch(0, panel.nbytes(order)), panel.width, 1)
    bottom = task.op("smin", top + panel.width, order)
    if order % panel.width:
        with task.if_(bottom.eq(order)):
            panel.clear(task, packed.start, order)
    panel.copy(task, packed, rows, bottom, bottom - top)

    if finished is None:
        panel.substitute(task, packed.start, lower, 0, top, Diagonal.GIVEN)
    else:
        _substitute_as_rows_finish(task, panel, packed.start, lower, top, finished)
    own_rows = View(task.offset(packed.start, 0 - top, element), 1, panel.width)
    panel.substitute(task, packed.start, own_rows, top, bottom, Diagonal.ROOT)

    panel.copy(task, rows, packed, top, bottom - top)
    info = task.offset(task.result(1), item, I32)
    failure = task.variable(task.select(top.eq(0), 0, task.load(I32, info)))
    with task.loop(top, bottom) as row:
        with task.loop(top, row + 1) as column:
            value = task.load(element, own_rows.start, row + column * panel.width)
            task.store(value, a, row * row_stride + column * column_stride)
        is_first = task.load(element, a, row * (order + 1)).eq(0) & failure.get().eq(0)
        failure.set(task.select(is_first, task.resize(row + 1, I32, True), failure.get()))
    task.store(failure.get(), info)
    if finished is not None:
        task.atomic("xchg", finished, bottom)


def _substitute_as_rows_finish(
    task: Task, panel: Substitution, packed: Value, lower: View, top: Value, finished: Value
) -> None:
    done = task.variable(0)
    with task.forever():
        task.leave_if(done.get().eq(top))
        ready = task.atomic_load(I64, finished)
        with task.if_(ready.eq(done.get())):
            task.call_pointer(task.address_of("sched_yield"), I32)
        panel.substitute(task, packed, lower, done.get(), ready, Diagonal.GIVEN)
        done.set(ready)
