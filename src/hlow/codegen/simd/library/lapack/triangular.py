"""Real Cholesky factors and triangular solves without LAPACK, on our own threads.

Up to the size where a triangle outgrows the cache these match or beat OpenBLAS on one thread. They need
no SciPy, wake none of OpenBLAS's spinning threads, and give the same bits for any number of threads.
"""

from __future__ import annotations

from hlow.codegen.kernels import Kernel, Task, Workspace
from hlow.codegen.simd.library.lapack.matrices import part_type
from hlow.codegen.simd.library.lapack.substitution import Diagonal, Panel, View
from hlow.hlo.ir import Node
from hlow.kernel.ir import I32, I64, Unit, Value
from hlow.schedule.library.lapack import Problem
from hlow.target.machine import PARALLEL_CYCLES

_LARGEST_MATRIX_BYTES = 16 << 20
# Below this much work, threads that share one factorisation spend their time waiting for each other.
_SHARED_CHOLESKY_CYCLES = 100_000


def triangular_kernel(unit: Unit, node: Node, problem: Problem) -> Kernel | None:
    """None if the call is better left to LAPACK."""
    build = {"potrf": _cholesky_kernel, "trsm": _solve_kernel}.get(problem.routine.name)
    if not build or problem.dtype.is_complex or not problem.batch * problem.facts.m * problem.facts.n:
        return None
    return build(unit, node, problem) if problem.arrays["a"].nbytes <= _LARGEST_MATRIX_BYTES else None


def _substitution_cycles(panel: Panel, order: int) -> float:
    return order * (order * panel.vectors / 4 + 4 * panel.width + 30)


def _solve_kernel(unit: Unit, node: Node, problem: Problem) -> Kernel | None:
    """Every case is lower @ x = b, once the strides transpose the matrices or reverse their order."""
    facts, element = problem.facts, part_type(problem.dtype)
    order, is_left = facts.k, facts.side == "L"
    count = facts.n if is_left else facts.m
    is_transposed = (facts.trans_x != "N") == is_left
    if count == 1 and is_transposed and problem.arrays["a"].nbytes > 4 * unit.machine.l2_bytes:
        return None  # BLAS's trsv reads the triangle along its rows, where this would stride across them.
    step = 1 if (facts.uplo == "L") != is_transposed else -1
    origin = 0 if step == 1 else order - 1
    along, across = (facts.n, 1) if is_left else (1, facts.n)

    panel = Panel.fitting(unit.machine, element, count)
    panels = -(-count // panel.width)
    kernel = Kernel(updates={0: 1})
    task = Task(unit, "triangular_solve", node, kernel)
    item, first = task.op("udiv", task.number, panels), task.op("urem", task.number, panels) * panel.width
    a = task.offset(task.operand(0), item * order * order + origin * (order + 1), element)
    lower = View(a, step, step * order) if is_transposed else View(a, step * order, step)
    b = task.offset(task.result(), item * order * count + origin * along + first * across, element)
    vectors, width = View(b, step * along, across), task.op("smin", count - first, panel.width)

    packed = View(task.scratch(0, panel.nbytes(order)), panel.width, 1)
    if count % panel.width:
        with task.if_(width < panel.width):
            panel.clear(task, packed.start, order)
    panel.copy(task, packed, vectors, order, width)
    panel.substitute(
        task, packed.start, lower, 0, order, Diagonal.ONES if facts.diag == "U" else Diagonal.GIVEN
    )
    panel.copy(task, vectors, packed, order, width)
    tasks = problem.batch * panels
    task.launch(tasks, tasks * _substitution_cycles(panel, order))
    return kernel


def _cholesky_kernel(unit: Unit, node: Node, problem: Problem) -> Kernel:
    order, batch = problem.facts.n, problem.batch
    panel = Panel.fitting(unit.machine, part_type(problem.dtype), order)
    panels = -(-order // panel.width)
    cycles = panels * _substitution_cycles(panel, order) / 3
    kernel = Kernel(updates={0: 0})
    task = Task(unit, "cholesky", node, kernel)
    if cycles < _SHARED_CHOLESKY_CYCLES:
        with task.loop(0, order, panel.width) as top:
            _factor_rows(task, problem, panel, task.number, top, None)
        task.launch(batch, batch * cycles)
        return kernel

    # The count of tasks that have begun, then each item's count of finished rows.
    counters = Workspace("work", (1 + batch) * I64.nbytes)
    reset = Task(unit, "cholesky_reset", node, kernel)
    with reset.loop(0, 1 + batch) as index:
        reset.store(reset.constant(0), reset.resource(counters), index)
    reset.launch()
    # Panels are handed out in order of arrival, so a task only ever waits for one that is running.
    ticket = task.atomic("add", task.resource(counters), task.constant(1))
    item, top = task.op("urem", ticket, batch), task.op("udiv", ticket, batch) * panel.width
    _factor_rows(task, problem, panel, item, top, task.offset(task.resource(counters), item + 1, I64))
    task.launch(batch * panels, PARALLEL_CYCLES)
    return kernel


def _factor_rows(
    task: Task, problem: Problem, panel: Panel, item: Value, top: Value, finished: Value | None
) -> None:
    """One panel's rows of L: each solves L @ x = a's row up to the diagonal block, which is factored last."""
    order, element = problem.facts.n, panel.vector.scalar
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
    task: Task, panel: Panel, packed: Value, lower: View, top: Value, finished: Value
) -> None:
    done = task.variable(0)
    with task.forever():
        task.leave_if(done.get().eq(top))
        ready = task.atomic_load(I64, finished)
        with task.if_(ready.eq(done.get())):
            task.call_pointer(task.address_of("sched_yield"), I32)
        panel.substitute(task, packed, lower, done.get(), ready, Diagonal.GIVEN)
        done.set(ready)
