"""Decides for each call of a program whether its caller runs it, waits for it, or goes on."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from hlow.compiler.executable import LoadedProgram
from hlow.frameworks.jax import interrupts
from hlow.frameworks.jax.pjrt import jobs, layouts
from hlow.frameworks.jax.pjrt.pace import Pace
from hlow.frameworks.jax.pjrt.table import READY_EVENT, Replier
from hlow.frameworks.jax.pjrt.traits import Traits
from hlow.runtime import communicators, user_calls
from hlow.runtime.ffi.callers import Callers

Arrays = tuple[Any, ...]


def _run_in_layouts(
    program: LoadedProgram, unusual: Mapping[int, layouts.Layout], arguments: Arrays
) -> Arrays:
    """Programs are row-major, so another layout costs a copy on the way in or out."""
    results = enumerate(program.run_checked(arguments))
    return tuple(layouts.copy(np.asarray(x), unusual[n]) if n in unusual else x for n, x in results)


class Dispatcher:
    """Once it has found a program short, native code calls that directly, unless a job is in the way."""

    def __init__(
        self,
        program: LoadedProgram,
        traits: Traits,
        places: Sequence[communicators.Place],
        partitions: int,
        process: int,
        pace: Pace,
        record: Replier,
    ) -> None:
        self._program, self._pace, self._record = program, pace, record
        self._ranks = [rank for rank, place in enumerate(places) if place.process == process]
        self._devices = [places[rank].device for rank in self._ranks]
        self._group = communicators.Group.of(places) if len(places) > 1 else None
        self._has_other_processes = len(self._ranks) < len(places)
        self._result_bytes = len(self._ranks) * sum(shape.nbytes for shape in program.signature.results)
        self._layouts = traits.result_layouts
        self._is_row_major = not traits.parameter_layouts and not traits.result_layouts
        in_layouts = functools.partial(_run_in_layouts, program, traits.result_layouts)
        self._run = program.run_unshared if self._is_row_major else in_layouts
        self._callers: Callers | None = None
        if any(map(user_calls.is_linked_handler, traits.custom_calls)):
            self._callers = Callers([place.device for place in places], partitions)
            self._run = functools.partial(self._callers.run_alone, self._run)
        self._direct_run = self._run
        if program.donated:
            self._direct_run = functools.partial(interrupts.held_back, self._run)

    def start(self, arrays: Arrays, inputs: set[int], has_borrowed: bool) -> tuple[Arrays, int]:
        """Gives the results, and a reference to the event of their filling.

        `inputs` are the events of arguments that may not be filled yet. The caller may refill one that is
        borrowed as soon as this returns.
        """
        if not self._ranks:
            return (), READY_EVENT
        if self._group:
            return self._start_together(arrays, inputs, has_borrowed)
        readers = jobs.on(self._devices) if self._program.donated else []
        waits = (
            has_borrowed or self._pace.must_be_waited_for() or jobs.is_exiting() or jobs.is_device_thread()
        )
        if not waits and (self._pace.is_long() or readers or inputs):
            return self._in_background(arrays, inputs)
        jobs.wait_for(inputs)
        if readers and jobs.is_device_thread():
            arrays = tuple(np.array(x) if n in self._program.donated else x for n, x in enumerate(arrays))
        else:
            for job in readers:
                job.wait()
        began = time.perf_counter()
        results = self._run(arrays)
        self._note_run(began)
        return results, READY_EVENT

    def _start_together(self, arrays: Arrays, inputs: set[int], has_borrowed: bool) -> tuple[Arrays, int]:
        if jobs.is_device_thread():
            raise NotImplementedError("a callback of a program for several devices cannot run another")
        # Another process may not make its call until this one has done something else.
        waits = (has_borrowed or self._pace.must_be_waited_for()) and not self._has_other_processes
        if not (waits or jobs.is_exiting()):
            return self._in_background(arrays, inputs)
        results, job = self._prepared(arrays, inputs)
        job.complete()
        return results, READY_EVENT

    def _in_background(self, arrays: Arrays, inputs: set[int]) -> tuple[Arrays, int]:
        jobs.make_room(self._devices)
        results, job = self._prepared(arrays, inputs)
        job.start()
        return results, job.event

    def _prepared(self, arrays: Arrays, inputs: set[int]) -> tuple[Arrays, jobs.Job]:
        """The results get their memory now, so that JAX can have their addresses, and do its own waiting."""
        count, ends = len(self._program.signature.parameters), self._group.ends() if self._group else {}
        callers = self._callers.of_new_run() if self._callers else {}
        parts: dict[int, jobs.Part] = {}
        all_results: Arrays = ()
        for n, (rank, device) in enumerate(zip(self._ranks, self._devices)):
            arguments = arrays[n * count : (n + 1) * count]
            direct = self._program.runner.new_results(arguments) if self._is_row_major else None
            results = self._blank_results() if direct is None else direct
            end, caller = ends.get(rank) or nullcontext(), callers.get(rank) or nullcontext()
            parts[device] = functools.partial(
                self._do_part, end, caller, arguments, results, direct is not None
            )
            all_results += results
        return all_results, jobs.Job(parts, inputs, self._result_bytes)

    def _do_part(
        self,
        end: Any,
        caller: Any,
        arguments: Arrays,
        results: Arrays,
        is_direct: bool,
        error: BaseException | None,
    ) -> None:
        with end, caller:
            if error:
                raise error
            began = time.perf_counter()
            if not (is_direct and self._program.runner.run_into(arguments, results)):
                self._run_and_copy(arguments, results)
        self._note_run(began)

    def _note_run(self, began: float) -> None:
        self._pace.note_run(time.perf_counter() - began)
        if not self._group and not self._pace.is_long():
            self._record.fields.run = id(self._direct_run)

    def _blank_results(self) -> Arrays:
        shapes = enumerate(self._program.signature.results)
        return tuple(layouts.empty(x.dims, x.dtype.numpy, self._layouts.get(n)) for n, x in shapes)

    def _run_and_copy(self, arguments: Arrays, results: Arrays) -> None:
        for result, value in zip(results, self._program.run_checked(arguments)):
            result[...] = value
