"""Times every task of a program that is compiled for many cores, on one thread of this machine."""

import ctypes
import time
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import numpy as np

from hlow.backends.artifact import unpack
from hlow.backends.cpu.backend import CpuBackend
from hlow.backends.cpu.loader import LoadedImage
from hlow.codegen.kernels import clear_memo
from hlow.compiler import pipeline
from hlow.hlo.text.printer import printed_names
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Unit
from hlow.kernel.render import llvm
from hlow.kernel.structs import Field, Struct
from hlow.nests.index import volume
from hlow.plan.thunks import Run
from hlow.runtime import threads
from hlow.runtime.image import STORED_CLASSES
from hlow.runtime.interpreter import Base, Recipe, TableHeader, TableStep
from hlow.target import cpu
from hlow.target.widths import thread_cycles
from hlow.toolchain import native

# The clock of CPU time is deaf to other processes, but too slow to read around a short task. Those get the
# wall clock, and one that seems to take very long was descheduled, and does not count.
LONG_TASK_NANOSECONDS, DESCHEDULED_NANOSECONDS = 30_000, 400_000


@dataclass
class Launch:
    name: str
    runs: int  # in one call of the program
    width: int  # the threads that it is given
    starting_cycles: int  # to wake and to join them, by the compiler's own estimate
    nbytes: int  # that it reads and writes
    task_seconds: np.ndarray


class Measured(NamedTuple):
    launches: list[Launch]
    footprint: int  # the bytes of the arguments, results and arena

    @property
    def seconds(self):
        return sum(launch.runs * launch.task_seconds.sum() for launch in self.launches)


def backend_with(cores):
    """This machine, had it so many cores, all alike and with one shared cache."""
    plain = {"smt_siblings": 0, "slow_cores": 0, "numa_nodes": 1, "shared_caches": 1}

    class Described(CpuBackend):
        machine = replace(cpu.host(), cores=cores, **plain)

    return Described(pipeline.backend_for("cpu").target)


class _Tally(Struct):
    """Of one task of one launch."""

    nanoseconds = Field(I64)
    runs = Field(I64)
    is_first = Field(I64)  # of a thread's own tasks, so that it finds no panels packed


class _Probe(Struct):
    function = Field(POINTER)
    tallies = Field(POINTER)
    clock = Field(I64)
    longest = Field(I64)


def _set_clock(probe, is_long):
    probe.clock = time.CLOCK_THREAD_CPUTIME_ID if is_long else time.CLOCK_MONOTONIC
    probe.longest = 1 << 62 if is_long else DESCHEDULED_NANOSECONDS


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
        b.call(timed, b.cast("inttoptr", b.constant(ctypes.addressof(probe)), POINTER), *b.parameters)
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


def _on_one_thread(image):
    """A copy whose launches have a width of one, and each its own last static for its function.

    Also gives the number, the tasks and the true width of each step that launches.
    """
    table, statics, found = image.table.copy(), list(image.statics), []
    start = table.ctypes.data
    for number in image.steps:
        step = TableStep.at(start + TableHeader.SIZE + number * TableStep.SIZE)
        recipe = Recipe.at(start + TableHeader.at(start).recipes + step.pointer * Recipe.SIZE)
        found.append((number, step.count, step.width))
        statics.append(statics[recipe.source // len(Base)])
        recipe.source, step.width = Base.STATIC.source(len(statics) - 1), 1
    return replace(image, table=table, statics=statics), found


class Timer:
    """Compiles a program for so many cores. Each `run` may lower the time that is known for a task."""

    def __init__(self, text, arguments, cores):
        backend, stages = backend_with(cores), {}

        def observe(stage, make):
            if stage in ("optimised", "plan"):
                stages[stage] = make()

        options = replace(pipeline.options_for(backend, threads=cores), observe=observe)
        compiled = pipeline.build(text, backend, options)
        plan, names = stages["plan"], printed_names(stages["optimised"])
        original = unpack(compiled.artifact, STORED_CLASSES)
        image, steps = _on_one_thread(original)
        with mock.patch.object(threads, "worth_starting", int):  # Kernels must believe that they have them.
            self._runner = runner = LoadedImage(image, compiled.signature, options)
        self._arguments = tuple(arguments)
        self.results = runner.run(self._arguments)
        profile = np.minimum(*(runner.profile(self._arguments) for _ in range(2)))
        runs = (thunk for thunk in plan.all_thunks() if isinstance(thunk, Run))
        by_name = {f"{names.get(run.node)} {run.node.shape}": run for run in runs}

        launches, self._probes, self._tallies, places = [], [], [], []
        for place, (number, tasks, width) in enumerate(steps, len(original.statics)):
            (nanoseconds, count), (name, _, nbytes, _) = profile[number], image.steps[number]
            if not count or not tasks:
                continue
            width = min(width, cores)
            nbytes = _touched_bytes(by_name[name]) if nbytes and name in by_name else nbytes
            starting = sum(thread_cycles(backend.machine, thread) for thread in range(width))
            launches.append(Launch(name, count, width, starting, nbytes, np.full(tasks, np.inf)))
            self._tallies.append(tallies := np.zeros(tasks, [(field, np.int64) for field in _Tally.FIELDS]))
            tallies["is_first"][np.arange(width) * tasks // width] = 1
            probe = _Probe.ctype()(function=int(runner._statics[place]), tallies=tallies.ctypes.data)
            _set_clock(probe, is_long=nanoseconds > LONG_TASK_NANOSECONDS * count * tasks)
            self._probes.append(probe)
            places.append(place)
        if places:
            self._library, runner._statics[places] = _stand_ins(self._probes)
        footprint = plan.arena_bytes + sum(x.nbytes for x in (*arguments, *self.results))
        self.measured = Measured(launches, footprint)  # It is complete after two runs.

    def run(self):
        for tallies in self._tallies:
            tallies["nanoseconds"] = tallies["runs"] = 0
        self.results = self._runner.run(self._arguments)
        for launch, tallies, probe in zip(self.measured.launches, self._tallies, self._probes):
            runs = tallies["runs"]
            seconds = np.where(runs > 0, 1e-9 * tallies["nanoseconds"] / np.maximum(runs, 1), np.inf)
            launch.task_seconds = np.minimum(launch.task_seconds, seconds)
            if np.isinf(launch.task_seconds).any():  # Some task may really be that long.
                _set_clock(probe, is_long=True)
