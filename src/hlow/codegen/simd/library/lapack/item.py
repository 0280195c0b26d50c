"""Calls LAPACK for each item of a batch: brings its arrays into LAPACK's order, and the results back."""

from __future__ import annotations

import numpy as np

from hlow.codegen.kernels import CpuKernel, External, Task
from hlow.codegen.simd.library.lapack import matrices
from hlow.hlo.lapack import LETTERS, PERTURBED_SOLVE
from hlow.kernel.formats import storage_type
from hlow.kernel.ir import I32, POINTER, VOID, Value
from hlow.schedule.simd.library.lapack import LapackCall, Threads

_OPPOSITE = {"L": {"uplo": "U", "side": "R"}, "U": {"uplo": "L"}, "R": {"side": "L"}}
_GET_THREADS = External("lapack-threads", "get")
_SET_THREADS = External("lapack-threads", "set")

# LAPACK takes every argument by address, so all but a Value, which is a pointer, are put in memory first.
Argument = Value | int | str | np.generic


def _address(task: Task, argument: Argument) -> Value:
    if isinstance(argument, Value):
        return argument
    if isinstance(argument, str):
        return task.table(argument.encode() + b"\0")
    return task.table((np.int32(argument) if isinstance(argument, int) else argument).tobytes())


def _stop_threading(task: Task) -> Value:
    """Keeps the library on its caller's thread. Returns what `_resume_threading` needs."""
    before = task.call_pointer(task.resource(_GET_THREADS), I32)
    with task.if_(before > 1):
        task.call_pointer(task.resource(_SET_THREADS), VOID, task.constant(1, I32))
    return before


def _resume_threading(task: Task, before: Value) -> None:
    """Of programs that overlap, only those that lowered the count raise it, so it never stays at one."""
    with task.if_(before > 1):
        task.call_pointer(task.resource(_SET_THREADS), VOID, before)


def emit(kernel: CpuKernel, schedule: LapackCall) -> None:
    problem, tasks = schedule.problem, schedule.tasks
    task = Task(kernel, problem.routine.name)
    if schedule.threads is not Threads.OURS:
        before = _stop_threading(task) if schedule.threads is Threads.ONE else None
        private = task.resource(*schedule.workspaces) if schedule.workspaces else task.memo
        with task.loop(0, problem.batch) as index:
            _Item(task, schedule, index, private).solve()
        if before is not None:
            _resume_threading(task, before)
        task.launch()
        return

    first, last = (task.op("udiv", (task.number + n) * problem.batch, tasks.count) for n in (0, 1))
    with task.loop(first, last) as index:
        _Item(task, schedule, index, task.scratch(0, schedule.private_bytes)).solve()
    (thread_count,) = schedule.workspaces
    opening = Task(kernel, "stop_threading")
    opening.store(_stop_threading(opening), opening.resource(thread_count))
    opening.launch()
    task.launch(tasks.count, tasks.cycles)
    closing = Task(kernel, "resume_threading")
    _resume_threading(closing, closing.load(I32, closing.resource(thread_count)))
    closing.launch()


class _Item:
    def __init__(self, task: Task, schedule: LapackCall, index: Value, private: Value) -> None:
        self.task = task
        self.schedule = schedule
        self.problem = problem = schedule.problem

        def of_item(name: str, batch: Value) -> Value:
            return task.offset(batch, index * problem.arrays[name].nbytes)

        self.operands = {name: of_item(name, task.operand(n)) for name, n in problem.operands.items()}
        self.results = {name: of_item(name, task.result(n)) for name, n in problem.results.items()}
        staged = {name: task.offset(private, offset) for name, offset in schedule.private_offsets.items()}
        self.arrays = self.operands | self.results | staged

    def solve(self) -> None:
        task, problem = self.task, self.problem
        for name in problem.operands:
            self._bring_in(name)
        if not problem.routine.not_finite:
            self._compute()
            return
        triangle = getattr(problem.facts, "uplo", None)
        with task.if_(matrices.is_finite(task, self.arrays["a"], problem.arrays["a"], triangle)):
            self._compute()
        with task.else_():
            for name in filter(problem.is_delivered, problem.results):
                shape = problem.arrays[name]
                matrices.fill(task, self.results[name], shape, 0 if shape.dtype.is_integer else np.nan)
            task.store(task.constant(problem.routine.not_finite, I32), self.results["info"])

    def _compute(self) -> None:
        problem = self.problem
        if problem.routine is PERTURBED_SOLVE:
            self._call(LETTERS[problem.dtype] + "gttrf", "m dl+1 d du du2 pivots info")
            self._perturb_pivots()
        self._call(self.schedule.routine, self.schedule.arguments)
        for name in filter(problem.is_delivered, problem.results):
            self._bring_out(name)

    def _bring_in(self, name: str) -> None:
        shape, target = self.problem.arrays[name], self.arrays[name]
        in_place = self.problem.operands[name] in self.schedule.updates.values()
        if self.problem.is_transposed(name):
            source = target if in_place else self.operands[name]
            matrices.transpose(self.task, target, source, shape.dtype, *shape.dims)
        elif name in self.schedule.private_offsets:
            self.task.copy(target, self.operands[name], shape.nbytes)

    def _bring_out(self, name: str) -> None:
        shape, source, target = self.problem.arrays[name], self.arrays[name], self.results[name]
        if self.problem.is_packed(name):
            part = storage_type(shape.dtype.real)
            matrices.unpack_eigenvectors(self.task, target, source, self.arrays["wi"], part, shape.dims[0])
        elif self.problem.is_transposed(name):
            matrices.transpose(self.task, target, source, shape.dtype, *reversed(shape.dims))

    def _call(self, name: str, arguments: str) -> None:
        addresses = [_address(self.task, self._argument(word)) for word in arguments.split()]
        self.task.call_pointer(self.task.resource(External("lapack", name)), VOID, *addresses)

    def _argument(self, word: str) -> Argument:
        problem, facts = self.problem, vars(self.problem.facts)
        if word in self.arrays:
            return self.arrays[word]
        if word in facts:
            return facts[word]
        if word.startswith("ld"):
            return max(problem.arrays[word[2:]].dims[problem.routine.row_major], 1)
        if word.startswith("~"):
            return _OPPOSITE[facts[word[1:]]][word[1:]]
        if word.endswith("+1"):
            return self.task.offset(self.arrays[word[:-2]], problem.dtype.itemsize)
        others: dict[str, Argument] = {
            "one": problem.dtype.numpy.type(1),
            "unit_stride": 1,
            "null": self.task.constant(0, POINTER),
        }
        return word if word.isupper() else others[word]

    def _perturb_pivots(self) -> None:
        """A pivot so small that dividing b by it would overflow becomes one rounding error of U."""
        task, dtype, facts = self.task, self.problem.dtype, self.problem.facts
        limits, diagonal = np.finfo(dtype.numpy), self.arrays["d"]

        def largest(name: str, size: int) -> Value:
            return matrices.largest_part(task, self.arrays[name], dtype, size)

        least = task.op("fmax", largest("b", facts.m * facts.n), 1) * float(limits.tiny)
        scale = task.op("fmax", largest("d", facts.m), largest("du", max(facts.m - 1, 0)))
        replacement = task.op("fmax", scale * float(limits.eps), least)
        with task.loop(0, facts.m) as row:
            pivot = task.offset(diagonal, row * dtype.itemsize)
            real = task.load(least.type, pivot)
            with task.if_((matrices.largest_part(task, pivot, dtype, 1) < least) & real.eq(real)):
                task.store(task.op("copysign", replacement, real), pivot)
