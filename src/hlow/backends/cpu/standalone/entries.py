"""The functions that a C program calls to run a program."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from hlow.backends.c import sidecar
from hlow.backends.c.implicit import next_seed
from hlow.backends.c.shipment import ShippedFunction, Variant
from hlow.backends.c.state import StateBlock
from hlow.backends.c.statuses import Status
from hlow.backends.cpu.standalone.program import Routine, Standalone
from hlow.hlo.ir import Implicit
from hlow.hlo.sizes import Symbol
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, POINTER, Function, Value
from hlow.passes.plain import from_plain


class _Call(NamedTuple):
    """The parameters of the C function, in their order."""

    state: list[Value]  # one, or none
    given_sizes: dict[Symbol, Value]
    inputs: list[Value]
    outputs: list[Value]
    found_sizes: dict[Symbol, Value]  # pointers
    workspace: Value
    threads: Value


class Entry:
    """Making one adds the function's code to the program."""

    def __init__(self, program: Standalone, function: ShippedFunction, block: StateBlock) -> None:
        self._program, self._function, self._block = program, function, block
        signature = function.signature
        pinned = {
            len(signature.results) + n: len(signature.parameters) + n for n in range(len(function.state))
        }
        self._routines = [program.add(from_plain(x.module), pinned) for x in function.variants]

    @property
    def parameter_count(self) -> int:
        function = self._function
        groups = *function.signature[2:], function.given_sizes, function.found_sizes
        return bool(self._block.arrays) + sum(map(len, groups)) + 2

    def emit(self, name: str) -> Function:
        b, call = self._start()
        for symbol, size in call.given_sizes.items():
            is_outside = b.compare("ugt", size - symbol.low, symbol.high - symbol.low)
            b.return_if(is_outside, Status.BAD_SIZE.value, unlikely=True)
        if self._program.has_weights_file:
            b.return_if(sidecar.address(b).eq(0), Status.NO_WEIGHTS.value, unlikely=True)
        *special, general = zip(self._function.variants, self._routines)
        for variant, routine in special:
            matches = (call.given_sizes[symbol].eq(value) for symbol, value in variant.only_for.items())
            with b.if_(functools.reduce(operator.and_, matches)):
                b.return_(self._run(b, call, variant, routine))
        b.return_(self._run(b, call, *general))
        return b.function.named(f"{name}_run")

    def _start(self) -> tuple[Builder, _Call]:
        function, has_state = self._function, bool(self._block.arrays)
        types = [POINTER] * has_state + [self._program.word] * len(function.given_sizes)
        types += [POINTER] * (self.parameter_count - len(types) - 1) + [I32]
        b = Builder(self._program.unit, "entry", types, I32)
        rest = iter(b.parameters)

        def take(count: int) -> list[Value]:
            return list(itertools.islice(rest, count))

        state, given = take(has_state), dict(zip(function.given_sizes, rest))
        inputs, outputs = take(len(function.signature.parameters)), take(len(function.signature.results))
        found = dict(zip(function.found_sizes, rest))
        return b, _Call(state, given, inputs, outputs, found, *rest)

    def _run(self, b: Builder, call: _Call, variant: Variant, routine: Routine) -> Value:
        implicit = variant.module.implicit
        state = [b.offset(call.state[0], self._block.offsets[name]) for name in self._function.state]
        arguments, results = [*call.inputs, *state], [*call.outputs, *state]
        if variant.takes_sizes:
            arguments.append(self._sizes(b, [call.given_sizes[symbol] for symbol in variant.takes_sizes]))
        if implicit.takes_seed:
            arguments.append(next_seed(b))
        if variant.gives_sizes:
            results.append(found := self._sizes(b, [b.constant(0)] * len(variant.gives_sizes)))
        if implicit.complaints:
            results.append(b.local(I32))
        status = self._program.run(b, routine, arguments, results, call.workspace, call.threads)
        for n, symbol in enumerate(variant.gives_sizes):
            b.store(b.resize(b.load(I32, found, n), self._program.word, False), call.found_sizes[symbol])
        if implicit.complaints:
            status = b.select(status.eq(0), self._renumbered(b, b.load(I32, results[-1]), implicit), status)
        return status

    def _sizes(self, b: Builder, values: Sequence[Value]) -> Value:
        array = b.local(I32, len(values) + 1 + self._program.overread_bytes // I32.nbytes)
        for n, value in enumerate(values):
            b.store(b.resize(value, I32, False), array, n)
        return array

    def _renumbered(self, b: Builder, status: Value, own: Implicit) -> Value:
        """A variant's status, as the header lists it for the whole function."""
        listed = {complaint: code for code, complaint in self._function.implicit.statuses.items()}
        result = status
        for code, complaint in own.statuses.items():
            if listed[complaint] != code:
                result = b.select(status.eq(code), listed[complaint], result)
        return result
