"""The host's code in a GPU library: it loads the embedded kernels, and launches them through the driver."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from hlow.backends.c import data
from hlow.backends.c.implicit import next_seed
from hlow.backends.gpu.module_api import DriverNames
from hlow.backends.gpu.program import Place, Program, Step, is_straight
from hlow.backends.interface import Signature
from hlow.hlo.ir import Implicit
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, Function, Operand, Unit, Value

_NULL = 0
_SLOT_BYTES = 16  # how kernels expect arrays to be aligned


class State(IntEnum):
    """The words of a loaded program. From KERNELS on, each kernel has its handle and its number of blocks."""

    MODULE = 0
    CHOICE = 1  # which of the chips' programs
    CONSTANTS = 2
    KERNELS = 3


class Row(IntEnum):
    """The words of a launch or copy in the table. From PLACES on, each place has its base and its offset."""

    KIND = 0
    KERNEL = 1
    SIZE = 2  # threads in a block, or bytes
    PLACE_COUNT = 3
    PLACES = 4


_COPY, _LAUNCH, _COOPERATIVE = range(3)


class _Calls(Builder):
    """A function that gives a status, and returns at the first that is not zero."""

    def check(self, status: Value) -> None:
        with self.if_(status.ne(0), unlikely=True):
            self.return_(status)

    def driver(self, name: str, *arguments: Value) -> Value:
        return self.call_pointer(self.address_of(name), I32, *arguments)

    def word(self, pointer: Value, index: Value | int) -> Value:
        return self.load(I64, pointer, index)

    def small(self, *numbers: Operand) -> list[Value]:
        return [self.resize(self.coerce(x, I64), I32, False) for x in numbers]

    def embedded(self, offset: Value | int) -> Value:
        return self.offset(self.address_of(data.SYMBOL), offset)


class HostCode:
    """Addresses and handles are all held as i64."""

    def __init__(
        self,
        unit: Unit,
        names: DriverNames,
        programs: Sequence[Program],
        signature: Signature,
        implicit: Implicit,
        most_buffers: int,
    ) -> None:
        self.unit, self.names, self.programs = unit, names, programs
        self.data = data.Data()
        self.implicit = implicit
        self._argument_count, self._result_count = len(signature.parameters), len(signature.results)
        implicit_count = implicit.takes_seed + bool(implicit.complaints)
        self._constants_base = 1 + self._argument_count + self._result_count + implicit_count
        # The seed and the status follow the arena, each in a slot of its own.
        arena_bytes = max(program.arena_bytes for program in programs)
        self._slots_offset = -(-arena_bytes // _SLOT_BYTES) * _SLOT_BYTES
        self.workspace_bytes = self._slots_offset + 2 * _SLOT_BYTES if implicit_count else arena_bytes
        self._offsets: dict[int, int] = {}
        for constant in (constant for program in programs for constant in program.constants):
            if id(constant) not in self._offsets:
                self._offsets[id(constant)] = self.data.place(constant)
        self.constant_bytes = self.data.nbytes
        self.state_words = State.KERNELS + 2 * max(len(program.entries) for program in programs)
        self._most_places = most_buffers + 1

    def load(self) -> Function:
        """(state, constants, stream). Uses the first code that the driver takes."""
        b = _Calls(self.unit, "load", [POINTER, I64, I64], I32)
        state, constants, stream = b.parameters
        b.store(b.constant(_NULL), state, State.MODULE)
        b.store(constants, state, State.CONSTANTS)
        if self.constant_bytes:
            b.check(
                b.driver(self.names.write, constants, b.embedded(0), b.constant(self.constant_bytes), stream)
            )
            b.check(b.driver(self.names.wait, stream))
        for choice, program in enumerate(self.programs):
            b.store(b.constant(choice), state, State.CHOICE)
            image = b.embedded(self.data.place(program.binary + b"\0"))
            status = b.driver(self.names.load, state, image) if program.entries else b.constant(0, I32)
            with b.if_(status.eq(0)):
                b.return_(b.call(self._find_kernels(program), state))
            b.store(b.constant(_NULL), state, State.MODULE)
        b.return_(status)
        return b.function

    def _find_kernels(self, program: Program) -> Function:
        b, names = _Calls(self.unit, "find_kernels", [POINTER], I32), self.names
        (state,), number = b.parameters, b.local(I32)
        rows = [
            [self.data.place(entry.name.encode() + b"\0"), entry.blocks, entry.threads * entry.cooperative]
            for entry in program.entries
        ]
        table = b.embedded(self.data.place(np.array(rows, np.int64)))
        with b.loop(0, len(rows)) as n:
            name, blocks, threads = (b.word(table, 3 * n + field) for field in range(3))
            kernel = b.offset(state, State.KERNELS + 2 * n, I64)
            b.check(b.driver(names.function, kernel, b.word(state, State.MODULE), b.embedded(name)))
            b.store(blocks, kernel, 1)
            if any(entry.cooperative for entry in program.entries):
                with b.if_(threads > 0):
                    b.check(b.driver(names.device, number))
                    which = b.small(names.multiprocessor_count)
                    b.check(b.driver(names.attribute, number, *which, b.load(I32, number)))
                    multiprocessors = b.load(I32, number)
                    b.check(
                        b.driver(names.occupancy, number, b.word(kernel, 0), *b.small(threads), b.constant(0))
                    )
                    resident = b.resize(multiprocessors * b.load(I32, number), I64, True)
                    b.store(b.op("smin", blocks, resident), kernel, 1)
        b.return_(0)
        return b.function

    def unload(self) -> Function:
        b = _Calls(self.unit, "unload", [POINTER], I32)
        module = b.word(b.parameters[0], State.MODULE)
        with b.if_(module.ne(_NULL)):
            b.store(b.constant(_NULL), b.parameters[0], State.MODULE)
            b.check(b.driver(self.names.unload, module))
        b.return_(0)
        return b.function

    def run(self) -> Function:
        """(state, arguments..., results..., workspace, stream)."""
        b = _Calls(self.unit, "run", [POINTER] + [I64] * (self._argument_count + self._result_count + 2), I32)
        state, *arrays, workspace, stream = b.parameters
        if self.implicit.takes_seed:
            seed = workspace + self._slots_offset
            arrays.insert(self._argument_count, seed)
            b.check(b.driver(self.names.write, seed, next_seed(b), b.constant(8), stream))
            b.check(b.driver(self.names.wait, stream))  # The copy reads this function's stack.
        if self.implicit.complaints:
            arrays.append(workspace + self._slots_offset + _SLOT_BYTES)
        bases = b.local(I64, self._constants_base + 1)
        for n, address in enumerate((workspace, *arrays, b.word(state, State.CONSTANTS))):
            b.store(address, bases, n)
        for choice, program in enumerate(self.programs):
            routines: list[Function] = []
            for steps in (*program.routines, program.steps):  # A routine calls only those before it.
                inner = _Calls(self.unit, "routine", [POINTER, POINTER, I64], I32)
                self._steps(inner, steps, program, routines)
                if steps is program.steps and self.implicit.complaints:
                    status = self._read(inner, [self._constants_base - 1, 0], 4)
                    inner.check(*inner.small(status))
                inner.return_(0)
                routines.append(inner.function)
            with b.if_(b.word(state, State.CHOICE).eq(choice)):
                b.return_(b.call(routines[-1], state, bases, stream))
        b.return_(1)
        return b.function

    def _place(self, place: Place, program: Program) -> Place:
        if (number := place[0] - self._constants_base) < 0:
            return place
        return [self._constants_base, self._offsets[id(program.constants[number])]]

    def _read(self, b: _Calls, place: Place, nbytes: int) -> Value:
        (_, bases, stream), type = b.parameters, I8 if nbytes == 1 else I32
        source, slot = b.word(bases, place[0]) + place[1], b.local(type)
        b.check(b.driver(self.names.read, slot, source, b.constant(nbytes), stream))
        b.check(b.driver(self.names.wait, stream))
        return b.resize(b.load(type, slot), I64, False)

    def _row(self, step: Step, program: Program) -> list[int]:
        if step[0] == "copy":
            head, places = [_COPY, 0, step[3]], step[1:3]
        else:
            entry, places = program.entries[step[1]], step[2]
            head = [_COOPERATIVE if entry.cooperative else _LAUNCH, step[1], entry.threads]
        return [*head, len(places), *(word for place in places for word in self._place(place, program))]

    def _steps(self, b: _Calls, steps: list[Step], program: Program, routines: list[Function]) -> None:
        for straight, run in itertools.groupby(steps, is_straight):
            if not straight:
                for step in run:
                    self._control(b, step, program, routines)
                continue
            rows = [self._row(step, program) for step in run]
            table = b.embedded(self.data.place(np.concatenate(rows, dtype=np.int64)))
            b.check(b.call(self.unit.shared("issue", self._issue), *b.parameters, table, len(rows)))

    def _control(self, b: _Calls, step: Step, program: Program, routines: list[Function]) -> None:
        match step:
            case ["repeat", trips, body]:
                with b.loop(0, trips):
                    self._steps(b, body, program, routines)
            case ["while", condition, predicate, body]:
                with b.forever():
                    self._steps(b, condition, program, routines)
                    b.leave_if(self._read(b, self._place(predicate, program), 1).eq(0))
                    self._steps(b, body, program, routines)
            case ["switch", selector, nbytes, branches]:
                value = self._read(b, self._place(selector, program), nbytes)
                choice = (
                    b.resize(value.eq(0), I64, False)
                    if nbytes == 1
                    else b.op("smin", value, len(branches) - 1)
                )
                for number, branch in enumerate(branches):
                    with b.if_(choice.eq(number)):
                        self._steps(b, branch, program, routines)
            case ["call", routine]:
                b.check(b.call(routines[routine], *b.parameters))

    def _issue(self) -> Function:
        """(state, bases, stream, rows, count)."""
        b, names = _Calls(self.unit, "issue", [POINTER, POINTER, I64, POINTER, I64], I32), self.names
        state, bases, stream, first, count = b.parameters
        values, pointers = b.local(I64, self._most_places), b.local(POINTER, self._most_places)
        cursor, null = b.variable(first), b.constant(_NULL)
        with b.loop(0, count):
            row = cursor.get()
            kind, kernel, size, place_count = (b.word(row, field) for field in range(Row.PLACES))
            with b.loop(0, place_count) as n:
                base, offset = (b.word(row, Row.PLACES + 2 * n + field) for field in range(2))
                b.store(b.word(bases, base) + offset, values, n)
                b.store(b.offset(values, n, I64), pointers, n)
            with b.if_(kind.eq(_COPY)):
                b.check(b.driver(names.copy, b.word(values, 0), b.word(values, 1), size, stream))
            with b.else_():
                function, blocks = (b.word(state, State.KERNELS + 2 * kernel + field) for field in range(2))
                arguments = function, *b.small(blocks, 1, 1, size, 1, 1, 0), stream, pointers
                with b.if_(kind.eq(_LAUNCH)):
                    b.check(b.driver(names.launch, *arguments, null))
                with b.else_():
                    b.check(b.driver(names.cooperative_launch, *arguments))
            cursor.set(b.offset(row, Row.PLACES + 2 * place_count, I64))
        b.return_(0)
        return b.function
