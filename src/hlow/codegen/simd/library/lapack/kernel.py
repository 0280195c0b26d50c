"""Shares a LAPACK call's work among threads.

OpenBLAS has threads of its own, which spin long after each job and so slow down ours. They are allowed only
for large matrices; a batch of smaller ones is divided among our threads.
"""

from __future__ import annotations

from hlow.codegen.kernels import Kernel, Task, Workspace
from hlow.codegen.simd.library.lapack import calls
from hlow.codegen.simd.library.lapack.item import Item, Placement
from hlow.codegen.simd.library.lapack.small_lu import small_lu_kernel
from hlow.codegen.simd.library.lapack.triangular import triangular_kernel
from hlow.hlo.ir import Node
from hlow.kernel.ir import Unit
from hlow.schedule.library.lapack import Problem, read_problem
from hlow.target.machine import PARALLEL_CYCLES

# An item of this much work is worth OpenBLAS's own threads.
_LARGE_CYCLES = 10_000_000
_CALL_CYCLES = 500


def lapack_kernel(unit: Unit, node: Node) -> Kernel:
    problem = read_problem(node)
    own = triangular_kernel(unit, node, problem) or small_lu_kernel(unit, node, problem)
    return own or _calling_kernel(unit, node, problem)


def _calling_kernel(unit: Unit, node: Node, problem: Problem) -> Kernel:
    placement = Placement(problem)
    kernel = Kernel(updates=placement.updates, may_overwrite=placement.may_overwrite)
    cycles = _item_cycles(problem)
    task = Task(unit, problem.routine.name, node, kernel)
    if problem.batch > 1 and cycles < _LARGE_CYCLES and problem.batch * cycles >= 4 * PARALLEL_CYCLES:
        tasks = min(problem.batch, calls.MOST_THREADS)
        first, last = (task.op("udiv", (task.number + n) * problem.batch, tasks) for n in (0, 1))
        with task.loop(first, last) as index:
            Item(task, placement, index, task.scratch(0, placement.private_bytes)).solve()
        calls.launch_on_our_threads(task, node, tasks)
        return kernel
    before = calls.stop_threading(task) if cycles < _LARGE_CYCLES else None
    private = (
        task.resource(Workspace("work", placement.private_bytes)) if placement.private_bytes else task.memo
    )
    with task.loop(0, problem.batch) as index:
        Item(task, placement, index, private).solve()
    if before is not None:
        calls.resume_threading(task, before)
    task.launch()
    return kernel


def _item_cycles(problem: Problem) -> float:
    facts, routine = problem.facts, problem.routine
    elements = facts.m * facts.n * (4 if problem.dtype.is_complex else 1)
    depth = facts.k if "a" in problem.arrays else 0
    iterations = 20 if routine.not_finite else 1
    return _CALL_CYCLES + iterations * elements * (10 + depth / 8)
