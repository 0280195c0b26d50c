"""Times every task of a program that is compiled for many cores, on one thread of this machine."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hlow.backends.cpu.backend import CpuBackend
from hlow.codegen.kernels import clear_memo
from hlow.compiler import pipeline
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Unit
from hlow.kernel.render import llvm
from hlow.kernel.structs import Field, Struct
from hlow.nests.index import volume
from hlow.plan.thunks import Run
from hlow.runtime.interpreter import Base, Recipe, TableHeader, TableStep
from hlow.target import cpu
from hlow.toolchain import native

# The clock of CPU time is deaf to other processes, but too slow to read around a short task. Those get the
# wall clock, and one that seems to take very long was descheduled, and does not count.
LONG_TASK_NANOSECONDS, DESCHEDULED_NANOSECONDS = 30_000, 400_000


@dataclass
class Launch:
    name: str
    runs: int  # in one call of the program
    width: int  # the threads that it is given
    nbytes: int  # that it reads and writes
    task_seconds: np.ndarray


class Measured(NamedTuple):
    launches: list[Launch]
    footprint: int  # the bytes of the arguments, results and arena

    @property
    def seconds(self):
        return sum(launch.runs * launch.task_seconds.sum() for launch in self.launches)


def backend_with(cores):
    """This machine, had it so many cores."""

    class Described(CpuBackend):
        machine = replace(cpu.host(), cores=cores)

    return Described(pipeline.backend_for("cpu").target)


class _Tally(Struct):
    """Of one task of one function."""

    nanoseconds = Field(I64)
    runs = Field(I64)
    is_first = Field(I64)  # of a thread's own tasks, so that it finds no panels packed


class _Probe(Struct):
    function = Field(POINTER)
    tallies = Field(POINTER)
    clock = Field(I64)
    longest = Field(I64)


def _now(b, clock):
    spec = b.local(I64, 2)
    b.call_c("clock_gettime", I32, b.resize(clock, I32, True), spec)
    return b.load(I64, spec) * 10**9 + b.load(I64, spec, 1)


def _timed_task(unit):
    b = Builder(unit, "timed", [POINTER, POINTER, I64, POINTER])
    probe, (buffers, task, scratch) = _Probe(b, b.parameters[0]), b.parameters[1:]
    tally = _Tally(b, probe.tallies, task)
    with b.if_(tally.is_first.ne(0)):
        clear_memo(b, scratch)
    early, start = _now(b, probe.clock), _now(b, probe.clock)
    b.call_pointer(probe.function, VOID, buffers, task, scratch)
    end = _now(b, probe.clock)
    with b.if_(end - early < probe.longest):
        tally.nanoseconds += b.op("smax", end - start - (start - early), 0)  # less the time to read the clock
        tally.runs += 1
    return b.function


def _stand_ins(probes):
    """A library with a function for each probe, which runs a task and times it, and their addresses."""
    unit, functions = Unit(cpu.host()), []
    timed = _timed_task(unit)
    for probe in probes:
        b = Builder(unit, "stand_in", [POINTER, I64, POINTER])
        b.call(timed, b.cast("inttoptr", b.constant(probe.ctypes.data), POINTER), *b.parameters)
        functions.append(b.function)
    names = [function.name for function in functions]
    library = native.Library(native.to_object(llvm.render(functions, unit.machine), unit.machine), names)
    return library, [*map(library.address, names)]


def _touched_bytes(run):
    """A loop's trip may take only a slice of a large operand."""
    if not (found := run.schedule.nests):
        return sum(buffer.nbytes for buffer in {*run.operands, *run.results})
    touched = dict.fromkeys(found.operands + found.results, 0)
    for nest in found.nests:
        for array, indices in nest.reads() + nest.writes():
            if array in touched:
                size = min(volume(array.address(indices).variables), array.shape.size)
                touched[array] = max(touched[array], size * array.shape.dtype.itemsize)
    return sum(touched.values())


class Timer:
    """Compiles a program for so many cores. Each `run` may lower the time that is known for a task."""

    def __init__(self, text, arguments, cores):
        backend, plans = backend_with(cores), []

        def observe(stage, make):
            if stage == "plan":
                plans.append(make())

        options = replace(pipeline.options_for(backend, threads=1), observe=observe)
        compiled = pipeline.build(text, backend, options)
        self._program, self._arguments = pipeline.loaded(compiled, backend, options), tuple(arguments)
        runner, (plan,) = self._program.runner, plans
        self.results = self._program.run_checked(self._arguments)
        self._footprint = plan.arena_bytes + sum(x.nbytes for x in (*arguments, *self.results))
        runs = (thunk for thunk in plan.all_thunks() if isinstance(thunk, Run))
        touched = {f"{run.node.name or run.node.op.name} {run.node.shape}": run for run in runs}
        profile = np.minimum(*(runner.profile(self._arguments) for _ in range(2)))

        self._launches = []  # each with the number of its function among the statics
        self._tallies, probes = {}, {}
        for number, function, tasks, width in _launching_steps(runner.image, cores):
            (nanoseconds, count), info = profile[number], runner.image.steps[number]
            if not count or not tasks:
                continue
            nbytes = info.nbytes and (
                _touched_bytes(touched[info.name]) if info.name in touched else info.nbytes
            )
            self._launches.append((function, Launch(info.name, count, width, nbytes, np.full(tasks, np.inf))))
            if tasks > len(self._tallies.get(function, ())):
                tallies = self._tallies[function] = np.zeros((tasks, _Tally.SIZE // 8), np.int64)
                tallies[np.arange(width) * tasks // width, 2] = 1
                is_long = nanoseconds > LONG_TASK_NANOSECONDS * count * tasks
                probes[function] = np.array(
                    _Probe.words(
                        function=int(runner._statics[function]),
                        tallies=tallies.ctypes.data,
                        clock=time.CLOCK_THREAD_CPUTIME_ID if is_long else time.CLOCK_MONOTONIC,
                        longest=1 << 62 if is_long else DESCHEDULED_NANOSECONDS,
                    )
                )
        self._probes = probes
        if probes:
            self._library, runner._statics[list(probes)] = _stand_ins(probes.values())

    def run(self):
        for tallies in self._tallies.values():
            tallies[:, :2] = 0
        self.results = self._program.run_checked(self._arguments)
        for function, launch in self._launches:
            nanoseconds, runs, _ = self._tallies[function][: len(launch.task_seconds)].T
            seconds = np.where(runs > 0, 1e-9 * nanoseconds / np.maximum(runs, 1), np.inf)
            launch.task_seconds = np.minimum(launch.task_seconds, seconds)
        for function, tallies in self._tallies.items():
            if not tallies[:, 1].all():  # Some task may really be that long.
                probe = _Probe.at(self._probes[function].ctypes.data)
                probe.clock, probe.longest = time.CLOCK_THREAD_CPUTIME_ID, 1 << 62

    @property
    def measured(self):
        """After at least two runs."""
        return Measured([launch for _, launch in self._launches], self._footprint)


def _launching_steps(image, cores):
    """For each: its number, that of its function among the statics, its tasks and its width."""
    start = image.table.ctypes.data
    for number in image.steps:
        step = TableStep.at(start + TableHeader.SIZE + number * TableStep.SIZE)
        recipe = Recipe.at(start + TableHeader.at(start).recipes + step.pointer * Recipe.SIZE)
        width = min(cores, step.width)
        yield number, recipe.source // len(Base), step.count, width
