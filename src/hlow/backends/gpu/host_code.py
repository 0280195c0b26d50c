"""The host's code in a GPU library: it loads the embedded kernels, and launches them through the driver."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlow.backends.artifact import Array, as_blob, place_of
from hlow.backends.c import data
from hlow.backends.gpu.module_api import DriverNames
from hlow.backends.gpu.program import (
    DeviceCopy,
    DeviceLaunch,
    GpuProgram,
    GpuStep,
    MemoryRange,
    Stretch,
    in_stretches,
)
from hlow.backends.interface import Signature
from hlow.codegen.control import StepEmitter
from hlow.hlo.ir import Module
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Operand, Type, Unit, Value
from hlow.kernel.structs import Field, Inline, Struct
from hlow.plan.thunks import Call
from hlow.target.gpu import Gpu

_NULL = 0


class _LoadedState(Struct):
    """One variant's part of what the header calls a program."""

    module = Field(I64)
    choice = Field(I64)  # which of the chips' programs
    constants = Field(I64)
    kernels = Inline(I64, 0)  # a `_LoadedKernel` for each


class _LoadedKernel(Struct):
    handle = Field(I64)
    blocks = Field(I64)


class _KernelRow(Struct):
    name = Field(I64)  # its offset in the data
    blocks = Field(I64)
    cooperative_threads = Field(I64)  # zero unless all blocks must be resident at once


class _WorkRow(Struct):
    """A launch or a copy."""

    kind = Field(I64)
    kernel = Field(I64)
    size = Field(I64)  # threads in a block, or bytes
    place_count = Field(I64)
    places = Inline(I64, 0)  # a base's number and an offset for each


_COPY, _LAUNCH, _COOPERATIVE = range(3)


class Calls(Builder):
    """A function that gives a status, and returns at the first that is not zero."""

    def check(self, status: Value) -> None:
        self.return_if(status.ne(0), status, unlikely=True)

    def driver(self, name: str, *arguments: Value) -> None:
        self.check(self.call_c(name, I32, *arguments))

    def small(self, *numbers: Operand) -> list[Value]:
        return [self.resize(self.coerce(x, I64), I32, False) for x in numbers]

    def embedded(self, offset: Value | int) -> Value:
        return self.offset(self.address_of(data.SYMBOL), offset)

    def read(self, names: DriverNames, address: Value, type: Type, stream: Value) -> Value:
        """A number in the device's memory, once the stream has come this far."""
        slot = self.local(type)
        self.driver(names.read, slot, address, self.constant(type.nbytes), stream)
        self.driver(names.wait, stream)
        return self.load(type, slot)


class Embedded:
    """The library's data. It starts with the constants, each once however many programs read it."""

    def __init__(self, programs: Sequence[GpuProgram]) -> None:
        self.data = data.Data()
        self._offsets: dict[int, int] = {}  # by the identity of an array that a program holds
        placed: dict[tuple[int, int], int] = {}
        for constant in (constant for program in programs for constant in program.constants):
            blob = as_blob(constant)  # If it is a copy, the data keeps it alive.
            if place_of(blob) not in placed:
                placed[place_of(blob)] = self.data.place(blob)
            self._offsets[id(constant)] = placed[place_of(blob)]
        self.constant_bytes = self.data.nbytes

    def offset_of(self, constant: Array) -> int:
        return self._offsets[id(constant)]


class HostCode:
    """For one static module. Addresses and handles are all held as i64."""

    def __init__(
        self,
        unit: Unit,
        names: DriverNames,
        programs: Sequence[GpuProgram],
        module: Module,
        gpu: Gpu,
        embedded: Embedded,
    ) -> None:
        self.unit, self.names, self.programs = unit, names, programs
        self.data, self._embedded = embedded.data, embedded
        signature = Signature.of(module)
        self._constants_base = 1 + len(signature.parameters) + len(signature.results)
        self.arena_bytes = max(program.arena_bytes for program in programs)
        most_kernels = max(len(program.entries) for program in programs)
        self.loaded_bytes = _LoadedState.SIZE + most_kernels * _LoadedKernel.SIZE
        self._most_places = gpu.max_buffers + 1

    def mark_unloaded(self, b: Builder, state: Value) -> None:
        _LoadedState(b, state).module = _NULL

    def load(self) -> Function:
        """(state, constants). Uses the first code that the driver takes."""
        b = Calls(self.unit, "load", [POINTER, I64], I32)
        state = _LoadedState(b, b.parameters[0])
        state.constants = b.parameters[1]
        for choice, program in enumerate(self.programs):
            state.choice = choice
            image = b.embedded(self.data.place(program.binary + b"\0"))
            module = state.address(_LoadedState.module)
            status = b.call_c(self.names.load, I32, module, image) if program.entries else b.constant(0, I32)
            with b.if_(status.eq(0)):
                b.return_(b.call(self._find_kernels(program), state.base))
            state.module = _NULL
        b.return_(status)
        return b.function

    def _find_kernels(self, program: GpuProgram) -> Function:
        b = Calls(self.unit, "find_kernels", [POINTER], I32)
        state = _LoadedState(b, b.parameters[0])
        rows = [
            _KernelRow.words(
                name=self.data.place(entry.name.encode() + b"\0"),
                blocks=entry.blocks,
                cooperative_threads=entry.threads * entry.cooperative,
            )
            for entry in program.entries
        ]
        table = b.embedded(self.data.place(np.array(rows, np.int64)))
        with b.loop(0, len(rows)) as n:
            row, kernel = _KernelRow(b, table, n), _LoadedKernel(b, state.kernels, n)
            handle = kernel.address(_LoadedKernel.handle)
            b.driver(self.names.function, handle, state.module, b.embedded(row.name))
            kernel.blocks = row.blocks
            if any(entry.cooperative for entry in program.entries):
                with b.if_(row.cooperative_threads > 0):
                    resident = self._resident_blocks(b, kernel.handle, row.cooperative_threads)
                    kernel.blocks = b.op("smin", row.blocks, resident)
        b.return_(0)
        return b.function

    def _resident_blocks(self, b: Calls, kernel: Value, threads: Value) -> Value:
        names, answer = self.names, b.local(I32)
        b.driver(names.device, answer)
        b.driver(names.attribute, answer, *b.small(names.multiprocessor_count), b.load(I32, answer))
        multiprocessors = b.load(I32, answer)
        b.driver(names.occupancy, answer, kernel, *b.small(threads), b.constant(0))
        return b.resize(multiprocessors * b.load(I32, answer), I64, True)

    def unload(self) -> Function:
        b = Calls(self.unit, "unload", [POINTER], I32)
        state = _LoadedState(b, b.parameters[0])
        module = state.module
        with b.if_(module.ne(_NULL)):
            state.module = _NULL
            b.driver(self.names.unload, module)
        b.return_(0)
        return b.function

    def run(self, b: Calls, state: Value, arena: Value, arrays: Sequence[Value], stream: Value) -> None:
        """Emits a run on these arguments and results."""
        bases = b.local(I64, self._constants_base + 1)
        for n, address in enumerate((arena, *arrays, _LoadedState(b, state).constants)):
            b.store(address, bases, n)
        for choice, program in enumerate(self.programs):
            routines: list[Function] = []
            for steps in (*program.routines, program.steps):  # A routine calls only those before it.
                routine = _RoutineEmitter(self, program, routines)
                routine.emit_steps(in_stretches(steps))
                routine.b.return_(0)
                routines.append(routine.b.function)
            with b.if_(_LoadedState(b, state).choice.eq(choice)):
                b.check(b.call(routines[-1], state, bases, stream))

    def locate(self, place: MemoryRange, program: GpuProgram) -> tuple[int, int]:
        """A base and an offset. Here all constants share one base."""
        if (number := place.base - self._constants_base) < 0:
            return place.base, place.offset
        return self._constants_base, self._embedded.offset_of(program.constants[number])

    def issue(self) -> Function:
        """(state, bases, stream, rows, count)."""
        b, names = Calls(self.unit, "issue", [POINTER, POINTER, I64, POINTER, I64], I32), self.names
        state, bases, stream, first, count = b.parameters
        values, pointers = b.local(I64, self._most_places), b.local(POINTER, self._most_places)
        cursor, null = b.variable(first), b.constant(_NULL)
        with b.loop(0, count):
            row = _WorkRow(b, cursor.get())
            with b.loop(0, row.place_count) as n:
                base, offset = b.load(I64, row.places, 2 * n), b.load(I64, row.places, 2 * n + 1)
                b.store(b.load(I64, bases, base) + offset, values, n)
                b.store(b.offset(values, n, I64), pointers, n)
            with b.if_(row.kind.eq(_COPY)):
                b.driver(names.copy, b.load(I64, values, 0), b.load(I64, values, 1), row.size, stream)
            with b.else_():
                kernel = _LoadedKernel(b, _LoadedState(b, state).kernels, row.kernel)
                arguments = kernel.handle, *b.small(kernel.blocks, 1, 1, row.size, 1, 1, 0), stream, pointers
                with b.if_(row.kind.eq(_LAUNCH)):
                    b.driver(names.launch, *arguments, null)
                with b.else_():
                    b.driver(names.cooperative_launch, *arguments)
            cursor.set(b.offset(row.places, 2 * row.place_count, I64))
        b.return_(0)
        return b.function


class _RoutineEmitter(StepEmitter[GpuStep, MemoryRange]):
    """Steps as a function of (state, bases, stream)."""

    def __init__(self, host: HostCode, program: GpuProgram, routines: Sequence[Function]) -> None:
        self.b: Calls = Calls(host.unit, "routine", [POINTER, POINTER, I64], I32)
        self.host, self.program, self.routines = host, program, routines

    def read(self, cell: MemoryRange, type: Type) -> Value:
        _, bases, stream = self.b.parameters
        base, offset = self.host.locate(cell, self.program)
        return self.b.read(self.host.names, self.b.load(I64, bases, base) + offset, type, stream)

    def perform(self, step: GpuStep) -> None:
        b = self.b
        match step:
            case Stretch():
                rows = np.concatenate(list(map(self._row, step.work)), dtype=np.int64)
                issue = b.unit.shared("issue", self.host.issue)
                b.check(b.call(issue, *b.parameters, b.embedded(self.host.data.place(rows)), len(step.work)))
            case Call():
                b.check(b.call(self.routines[step.routine], *b.parameters))

    def _row(self, step: DeviceLaunch | DeviceCopy) -> list[int]:
        count = len(step.places)
        if isinstance(step, DeviceCopy):
            head = _WorkRow.words(kind=_COPY, size=step.places[0].nbytes, place_count=count)
        else:
            entry = self.program.entries[step.entry]
            kind = _COOPERATIVE if entry.cooperative else _LAUNCH
            head = _WorkRow.words(kind=kind, kernel=step.entry, size=entry.threads, place_count=count)
        return head + [word for place in step.places for word in self.host.locate(place, self.program)]
