"""Real Cholesky factors and triangular solves without LAPACK, on our own threads.

They need no SciPy, wake none of OpenBLAS's spinning threads, and give the same bits on any number of ours.
"""

from __future__ import annotations

from collections.abc import Callable

from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.simd.library.lapack.substitution import Diagonal, Substitution, View
from hlow.hlo.shapes import ceil_div
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Unit, Value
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
    order = problem.facts.n
    a = task.offset(task.result(0), item * order * order, panel.element)
    lower = View(a, order, 1) if problem.facts.uplo == "L" else View(a, 1, order)
    packed, info = task.scratch(0, panel.nbytes(order)), task.offset(task.result(1), item, I32)
    function = task.shared_function(_factor_function, panel, finished is not None)
    task.call(function, *lower, order, top, packed, info, 0 if finished is None else finished)


def _factor_function(unit: Unit, panel: Substitution, is_pipelined: bool) -> Function:
    """One panel's rows of L: each solves L @ x = a's row up to the diagonal block, which is factored last."""
    b = Builder(unit, "factor_rows", [POINTER, I64, I64, I64, I64, POINTER, POINTER, POINTER])
    a, row_stride, column_stride, order, top, packed, info, finished = b.parameters
    element, bottom = panel.element, b.op("smin", top + panel.width, order)

    def columns_from(first: Value | int) -> tuple[View, View]:
        """In the matrix and in the panel, where they are rows."""
        in_matrix = b.offset(a, top * row_stride + column_stride * first, element)
        in_panel = b.offset(packed, first * panel.width, element)
        return View(in_matrix, column_stride, row_stride), View(in_panel, panel.width, 1)

    def solve_columns(first: Value | int, last: Value) -> None:
        panel.substitute(b, packed, View(a, row_stride, column_stride), first, last, Diagonal.GIVEN)
        panel.copy(b, *columns_from(first), last - first, bottom - top)

    with b.if_(bottom - top < panel.width):
        panel.clear(b, packed, order)
    in_matrix, in_panel = columns_from(0)
    panel.copy(b, in_panel, in_matrix, bottom, bottom - top)
    if is_pipelined:
        _as_rows_finish(b, finished, top, solve_columns)
    else:
        solve_columns(0, top)
    own_rows = View(b.offset(packed, 0 - top, element), 1, panel.width)
    panel.substitute(b, packed, own_rows, top, bottom, Diagonal.ROOT)

    failure = b.variable(b.select(top.eq(0), 0, b.load(I32, info)))
    with b.loop(top, bottom) as row:
        with b.loop(top, row + 1) as column:
            value = b.load(element, own_rows.start, row + column * panel.width)
            b.store(value, a, row * row_stride + column * column_stride)
        is_first = b.load(element, a, row * (order + 1)).eq(0) & failure.get().eq(0)
        failure.set(b.select(is_first, b.resize(row + 1, I32, True), failure.get()))
    b.store(failure.get(), info)
    if is_pipelined:
        b.atomic("xchg", finished, bottom)
    return b.function


def _as_rows_finish(b: Builder, finished: Value, top: Value, use: Callable[[Value, Value], None]) -> None:
    """Uses each range of the rows above `top` at once, so that little is left when the last arrives."""
    done = b.variable(0)
    with b.forever():
        b.leave_if(done.get().eq(top))
        ready = b.atomic_load(I64, finished)
        with b.if_(ready.eq(done.get())):
            b.call_pointer(b.address_of("sched_yield"), I32)
        use(done.get(), ready)
        done.set(ready)
