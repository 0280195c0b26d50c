"""The functions that a C program calls in a library for a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from hlow.backends.artifact import Array
from hlow.backends.c import entry
from hlow.backends.c.implicit import next_seed
from hlow.backends.c.shipment import Shipment, ShippedFunction, Variant
from hlow.backends.c.state import StateBlock
from hlow.backends.gpu.host_code import Calls, Embedded, HostCode
from hlow.backends.gpu.module_api import DriverNames
from hlow.backends.gpu.program import GpuProgram
from hlow.kernel.ir import I32, I64, POINTER, Function, Unit, Value
from hlow.target.gpu import Gpu

# Gives a variant's program for each chip, in the order in which to try them.
Lower = Callable[[ShippedFunction, Variant], Sequence[GpuProgram]]

_SLOT_BYTES = 16  # how kernels expect arrays to be aligned
_FIRST_ZEROS = 4096  # bytes; copies on the device then double them


class _Slots:
    """Where in the workspace a variant's small arrays lie, which the host writes or reads."""

    def __init__(self, variant: Variant, arena_bytes: int) -> None:
        implicit = variant.module.implicit
        self.end = arena_bytes
        self.given_sizes = self._take(I32.nbytes * len(variant.takes_sizes))
        self.seed = self._take(I64.nbytes * implicit.takes_seed)
        self.found_sizes = self._take(I32.nbytes * len(variant.gives_sizes))
        self.status = self._take(I32.nbytes * bool(implicit.complaints))

    def _take(self, nbytes: int) -> int:
        start = self.end + -self.end % _SLOT_BYTES
        if nbytes:
            self.end = start + nbytes
        return start


class Entries:
    """What the header calls a program holds the loaded kernels of each variant, one after another."""

    def __init__(self, unit: Unit, names: DriverNames, gpu: Gpu, shipment: Shipment, lower: Lower) -> None:
        self.unit, self.names = unit, names
        self.block = StateBlock(shipment.state, overread_bytes=0)
        programs = {x.name: [lower(x, variant) for variant in x.variants] for x in shipment.functions}
        self.embedded = Embedded([program for each in programs.values() for x in each for program in x])
        self._hosts: dict[str, list[HostCode]] = {}
        self._slots: dict[HostCode, _Slots] = {}
        for function in shipment.functions:
            for variant, choices in zip(function.variants, programs[function.name]):
                host = HostCode(unit, names, choices, variant.module, gpu, self.embedded)
                self._hosts.setdefault(function.name, []).append(host)
                self._slots[host] = _Slots(variant, host.arena_bytes)
        *starts, self.program_bytes = [0, *itertools.accumulate(host.loaded_bytes for host in self._slots)]
        self._starts = dict(zip(self._slots, starts))
        self.workspace_bytes = max(slots.end for slots in self._slots.values())
        self.chips = [program.chip for program in next(iter(self._slots)).programs]

    def load(self) -> Function:
        """(program, constants, stream)."""
        b = Calls(self.unit, "load", [POINTER, I64, I64], I32)
        program, constants, stream = b.parameters
        for host, start in self._starts.items():  # Unloading must work after any failure below.
            host.mark_unloaded(b, b.offset(program, start))
        if nbytes := self.embedded.constant_bytes:
            b.driver(self.names.write, constants, b.embedded(0), b.constant(nbytes), stream)
            b.driver(self.names.wait, stream)
        for host, start in self._starts.items():
            b.check(b.call(host.load(), b.offset(program, start), constants))
        b.return_(0)
        return b.function

    def unload(self) -> Function:
        b = Calls(self.unit, "unload", [POINTER], I32)
        for host, start in self._starts.items():
            b.check(b.call(host.unload(), b.offset(b.parameters[0], start)))
        b.return_(0)
        return b.function

    def reset(self) -> Function:
        """(state, stream)."""
        b, names, nbytes = Calls(self.unit, "reset", [I64, I64], I32), self.names, self.block.nbytes
        state, stream = b.parameters

        def write(offset: int, content: bytes | Array) -> None:
            source = b.embedded(self.embedded.data.place(content))
            b.driver(names.write, state + offset, source, b.constant(len(content)), stream)

        if zeroed := min(nbytes, _FIRST_ZEROS):
            write(0, bytes(zeroed))
        while zeroed < nbytes:
            count = min(zeroed, nbytes - zeroed)
            b.driver(names.copy, state + zeroed, state, b.constant(count), stream)
            zeroed += count
        for array in self.block.arrays:
            if array.initial is not None:
                write(self.block.offsets[array.name], array.initial)
        b.return_(0)
        return b.function

    def run(self, function: ShippedFunction) -> Function:
        """(program, the function's own parameters..., workspace, stream)."""
        types = [POINTER, *entry.parameter_types(function, self.block, I64), I64, I64]
        b = Calls(self.unit, "run", types, I32)
        call = entry.checked_call(b, function, self.block, b.parameters[1:-2])

        def run_variant(number: int) -> Value:
            return self._run(b, call, function.variants[number], self._hosts[function.name][number])

        entry.run_a_variant(b, function, call, run_variant)
        return b.function

    def _run(self, b: Calls, call: entry.Call, variant: Variant, host: HostCode) -> Value:
        program, *_, workspace, stream = b.parameters
        names, slots, implicit = self.names, self._slots[host], variant.module.implicit
        arguments = [b.cast("ptrtoint", x, I64) for x in (*call.inputs, *call.state)]
        results = [b.cast("ptrtoint", x, I64) for x in (*call.outputs, *call.state)]

        def add_argument(slot: int, source: Value, nbytes: int) -> None:
            arguments.append(workspace + slot)
            b.driver(names.write, arguments[-1], source, b.constant(nbytes), stream)
            b.driver(names.wait, stream)  # The copy reads this function's stack.

        if count := len(variant.takes_sizes):
            given = b.local(I32, count)
            for n, symbol in enumerate(variant.takes_sizes):
                b.store(b.resize(call.given_sizes[symbol], I32, False), given, n)
            add_argument(slots.given_sizes, given, count * I32.nbytes)
        if implicit.takes_seed:
            add_argument(slots.seed, next_seed(b), I64.nbytes)
        if variant.gives_sizes:
            results.append(workspace + slots.found_sizes)
        if implicit.complaints:
            results.append(workspace + slots.status)
        host.run(b, b.offset(program, self._starts[host]), workspace, [*arguments, *results], stream)
        for n, symbol in enumerate(variant.gives_sizes):
            found = b.read(names, workspace + slots.found_sizes + n * I32.nbytes, I32, stream)
            b.store(b.resize(found, I64, False), call.found_sizes[symbol])
        return (
            b.read(names, workspace + slots.status, I32, stream)
            if implicit.complaints
            else b.constant(0, I32)
        )
