"""The runs of programs during one trace, and the events that they become.

The events have the place and the stats of XLA:CPU's, on the host's plane, so that the same tools read them.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hlow.compiler.executable import program_of
from hlow.frameworks.jax.pjrt import jobs
from hlow.frameworks.jax.pjrt.programs import LoadedExecutable
from hlow.frameworks.jax.pjrt.tools import optimised, xspace
from hlow.hlo.ir import Metadata
from hlow.hlo.text.printer import Names, printed_names
from hlow.readers.proto.messages import Messages
from hlow.runtime.image import StepInfo
from hlow.runtime.step_log import Spans

_MOST_KERNEL_EVENTS = 1_000_000  # Viewers show no more, so later runs get an event only for the program.
_FIRST_ID = 1 << 30  # of programs and of lines, beyond those of XLA's programs and the system's threads
_OPTIONS = Messages({"ProfileOptions": "device_tracer_level=3 enable_hlo_proto=7:bool"})


class _Line(NamedTuple):
    device: int
    thread: int
    thread_name: str

    @property
    def name(self) -> str:
        own = f"hlow device {self.device}"
        return own if self.thread_name == own else f"{own} on {self.thread_name}"


class _Run(NamedTuple):
    loaded: LoadedExecutable
    steps: Mapping[int, StepInfo]
    line: _Line
    spans: Spans


def _running_device(loaded: LoadedExecutable) -> int:
    """A program for one device may run on any thread."""
    device, *others = loaded.assignment.devices
    return (jobs.device_of_this_thread() or 0) if others else device.place.device


class Recording:
    def __init__(self, options: bytes) -> None:
        asked = _OPTIONS["ProfileOptions"].FromString(options)
        self.wants_kernels, self._wants_hlo = asked.device_tracer_level > 0, asked.enable_hlo_proto
        self._runs: list[_Run] = []
        self._room = _MOST_KERNEL_EVENTS
        self._start, self._start_since_epoch = time.clock_gettime_ns(time.CLOCK_MONOTONIC), time.time_ns()

    def add(self, loaded: LoadedExecutable, steps: Mapping[int, StepInfo], spans: Spans) -> None:
        """On the thread that ran it."""
        thread = threading.current_thread()
        self._room -= len(spans.steps)
        if self._room < 0:
            spans = Spans(np.empty(0), np.empty(0), spans.bounds[[0, -1]])
        line = _Line(_running_device(loaded), threading.get_ident(), thread.name)
        self._runs.append(_Run(loaded, steps, line, spans))

    def serialised(self) -> bytes:
        host, metadata = xspace.Plane("/host:CPU"), xspace.Plane("/host:metadata")
        runs = self._runs.copy()  # A device may be finishing a run.
        lines = {
            line: host.line(number, line.name, self._start_since_epoch)
            for number, line in enumerate(sorted({run.line for run in runs}), _FIRST_ID)
        }
        programs: dict[LoadedExecutable, _ProgramEvents] = {}
        for number, run in enumerate(runs):
            if run.loaded not in programs:
                programs[run.loaded] = program = _ProgramEvents(host, run, _FIRST_ID + len(programs))
                if self._wants_hlo:
                    program.add_hlo(run.loaded, metadata)
            lines[run.line].extend(programs[run.loaded].events(run, number, self._start))
        return xspace.serialised([host, metadata] if runs else [])


class _ProgramEvents:
    def __init__(self, plane: xspace.Plane, run: _Run, number: int) -> None:
        self._plane, self._steps, self._number = plane, run.steps, number
        self._name = Names().unique(program_of(run.loaded.compilation.executable).signature.name)
        self._origins: dict[str, Metadata | None] = {}
        self._kernels: dict[int, bytes] = {}

    def add_hlo(self, loaded: LoadedExecutable, plane: xspace.Plane) -> None:
        module = optimised.module_of(loaded)
        self._origins = {name: node.metadata for node, name in printed_names(module).items()}
        stats = {"Hlo Proto": optimised.without_weights(module)}
        plane.describe(self._number, f"{self._name}({self._number})", stats)

    def events(self, run: _Run, number: int, trace_start: int) -> Iterator[bytes]:
        plane, bounds = self._plane, (run.spans.bounds - trace_start).tolist()
        numbers = {"program_id": self._number, "run_id": number, "device_ordinal": run.line.device}
        common = plane.stats({"hlo_module": self._name, **numbers})
        yield plane.name(self._name) + common + plane.time(bounds[0], bounds[-1])
        for step, count, times in zip(
            run.spans.steps.tolist(), run.spans.runs.tolist(), itertools.pairwise(bounds)
        ):
            summed = plane.stats({"launches": count}) if count > 1 else b""
            yield self._kernel(step) + common + summed + plane.time(*times)

    def _kernel(self, step: int) -> bytes:
        if step not in self._kernels:
            info = self._steps[step]
            stats: dict[str, int | str] = {"hlo_op": info.instruction, "long_name": info.name}
            stats |= {"flops": info.flops, "bytes_accessed": info.nbytes}
            if origin := self._origins.get(info.instruction):
                stats["tf_op"] = (
                    f"{origin.op_name}:{origin.op_type}"  # Viewers know JAX's names by the colon.
                )
                if origin.source_file:
                    stats["source"] = f"{origin.source_file}:{origin.source_line}"
            self._kernels[step] = self._plane.name(info.instruction) + self._plane.stats(stats)
        return self._kernels[step]
