"""PJRT's profiler extension, through which a trace of `jax.profiler` gets an event for each kernel.

Programs are watched only while a trace runs, so at other times a call does nothing for it.
"""

from __future__ import annotations

import atexit
import ctypes
import functools

from hlow.backends.cpu.loader import LoadedImage
from hlow.compiler.executable import program_of
from hlow.compiler.implicit import WithImplicit
from hlow.frameworks.jax.pjrt import programs
from hlow.frameworks.jax.pjrt.programs import LoadedExecutable
from hlow.frameworks.jax.pjrt.table import Handler, set_replies, text
from hlow.kernel.ir import I64, POINTER
from hlow.kernel.structs import Field, Struct


class ProfilerCreateArgs(Struct):
    options = Field(POINTER, word=1)
    options_size = Field(I64)
    profiler = Field(POINTER)


class ProfilerStartArgs(Struct):
    """Those of Stop and Destroy are the same."""

    profiler = Field(POINTER, word=1)


class ProfilerCollectDataArgs(ProfilerStartArgs):
    buffer = Field(POINTER)
    buffer_size_in_bytes = Field(I64)


class _Trace:
    def __init__(self, options: bytes) -> None:
        from hlow.frameworks.jax.pjrt.tools.trace_events import Recording

        self.recording = Recording(options)
        self._watched: list[LoadedImage] = []
        self.data = b""  # JAX reads it until it destroys the trace.

    def start(self) -> None:
        if self.recording.wants_kernels:
            programs.LISTENERS.append(self._watch)
            for reference in programs.LIVE.copy().values():
                if loaded := reference():
                    self._watch(loaded)

    def _watch(self, loaded: LoadedExecutable) -> None:
        runner = program_of(loaded.compilation.executable).runner
        image = runner.inner if isinstance(runner, WithImplicit) else runner
        if isinstance(image, LoadedImage):
            self._watched.append(image)
            image.watch(functools.partial(self.recording.add, loaded, image.image.steps))

    def stop(self) -> None:
        if self._watch in programs.LISTENERS:
            programs.LISTENERS.remove(self._watch)
        while self._watched:
            self._watched.pop().watch(None)


_traces: dict[int, _Trace] = {}


def _create(address: int) -> None:
    args = ProfilerCreateArgs.at(address)
    trace = _Trace(ctypes.string_at(args.options, args.options_size))
    _traces[id(trace)], args.profiler = trace, id(trace)


def _collect(address: int) -> None:
    args = ProfilerCollectDataArgs.at(address)
    trace = _traces[args.profiler]
    trace.data = trace.recording.serialised()
    args.buffer, args.buffer_size_in_bytes = text(trace.data)


@atexit.register
def _let_go() -> None:
    """JAX destroys a trace that was never stopped after Python has ended, and would log our failure."""
    set_replies({"Profiler_Destroy": (ProfilerStartArgs.profiler, ())})


HANDLERS: dict[str, Handler] = {
    "Profiler_Create": _create,
    "Profiler_Start": lambda address: _traces[ProfilerStartArgs.at(address).profiler].start(),
    "Profiler_Stop": lambda address: _traces[ProfilerStartArgs.at(address).profiler].stop(),
    "Profiler_Destroy": lambda address: _traces.pop(ProfilerStartArgs.at(address).profiler).stop(),
    "Profiler_CollectData": _collect,
}
