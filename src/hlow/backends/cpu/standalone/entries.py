"""The functions that a C program calls to run a program."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.backends.c import entry, sidecar
from hlow.backends.c.implicit import next_seed
from hlow.backends.c.shipment import ShippedFunction
from hlow.backends.c.state import StateBlock
from hlow.backends.c.statuses import Status
from hlow.backends.cpu.standalone import amx_request
from hlow.backends.cpu.standalone.program import Standalone
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, POINTER, Function, Value
from hlow.passes.plain import from_plain


class Entry:
    """Making one adds the function's code to the program."""

    def __init__(self, program: Standalone, function: ShippedFunction, block: StateBlock) -> None:
        self._program, self._function, self._block = program, function, block
        self._routines = [program.add(from_plain(x.module), function.pinned) for x in function.variants]
        self.parameter_types = [*entry.parameter_types(function, block, program.word), POINTER, I32]

    def emit(self, name: str) -> Function:
        """(the function's own parameters..., workspace, threads)."""
        b = Builder(self._program.unit, "entry", self.parameter_types, I32)
        if self._program.unit.uses_amx:
            b.return_if(~amx_request.is_granted(b), Status.NO_AMX.value, unlikely=True)
        call = entry.checked_call(b, self._function, self._block, b.parameters[:-2])
        if self._program.has_weights_file:
            b.return_if(sidecar.address(b).eq(0), Status.NO_WEIGHTS.value, unlikely=True)
        entry.run_a_variant(b, self._function, call, lambda number: self._run(b, call, number))
        return b.function.named(f"{name}_run")

    def _run(self, b: Builder, call: entry.Call, number: int) -> Value:
        variant, (workspace, threads) = self._function.variants[number], b.parameters[-2:]
        implicit = variant.module.implicit
        arguments, results = [*call.inputs, *call.state], [*call.outputs, *call.state]
        if variant.takes_sizes:
            arguments.append(self._sizes(b, [call.given_sizes[symbol] for symbol in variant.takes_sizes]))
        if implicit.takes_seed:
            arguments.append(next_seed(b))
        if variant.gives_sizes:
            found = self._sizes(b, [b.constant(0)] * len(variant.gives_sizes))
            results.append(found)
        if implicit.complaints:
            results.append(b.local(I32))
        status = self._program.run(b, self._routines[number], arguments, results, workspace, threads)
        for n, symbol in enumerate(variant.gives_sizes):
            b.store(b.resize(b.load(I32, found, n), self._program.word, False), call.found_sizes[symbol])
        return b.select(status.eq(0), b.load(I32, results[-1]), status) if implicit.complaints else status

    def _sizes(self, b: Builder, values: Sequence[Value]) -> Value:
        array = b.local(I32, len(values) + 1 + self._program.overread_bytes // I32.nbytes)
        for n, value in enumerate(values):
            b.store(b.resize(value, I32, False), array, n)
        return array
