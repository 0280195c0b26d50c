"""Puts the kernels, tables and constants of some modules, and the interpreter into one object file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hlow.backends.artifact import Array, as_blob, place_of
from hlow.backends.c import data, sidecar
from hlow.backends.c.names import custom_call_symbol
from hlow.backends.cpu.build import lower
from hlow.backends.interface import Options, Signature
from hlow.backends.weights_file import WeightsFile
from hlow.codegen import communicator
from hlow.codegen.generator import Generator
from hlow.codegen.kernels import External, Launch
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Value
from hlow.kernel.render import llvm
from hlow.runtime.image import Static
from hlow.runtime.interpreter import RunContext, interpreter
from hlow.runtime.shared_pool import lend_shared_pool
from hlow.target.machine import Machine
from hlow.toolchain import hexagon, libm, llvm_driver, native
from hlow.toolchain.linking import is_small
from hlow.toolchain.tools import Piece


class Routine(NamedTuple):
    """One module's part of the object file."""

    table: int  # its offset in the data
    symbol: str  # of the addresses of its statics
    statics: list[str | int]  # each is a symbol, or the number of a constant
    is_parallel: bool


class Standalone:
    """Modules that share kernels and constants. Add them all, emit entry points, then make the object."""

    def __init__(
        self, machine: Machine, options: Options, freestanding: bool, has_weights_file: bool = False
    ) -> None:
        self.machine, self._options, self.has_weights_file = machine, options, has_weights_file
        self._generator: Generator[Launch] = Generator(machine)
        self.unit, self.data = self._generator.unit, data.Data()
        self.word = I32 if is_small(machine) else I64  # C's size_t
        self.has_c_library = not (freestanding or is_small(machine))
        # LLVM loads half an HVX vector by loading a whole one.
        self.overread_bytes = machine.integer_vector_bytes
        self.workspace_bytes = self.bytes_per_extra_thread = self._array_bytes = 0
        self.lapack_symbols: dict[str, None] = {}
        self.user_symbols: dict[str, str] = {}  # symbol -> the custom call's target
        self._routines: list[Routine] = []
        self._constants: list[Array] = []
        self._constant_numbers: dict[tuple[int, int], int] = {}  # by their place in memory
        self._functions: dict[Function, None] = {}
        self._definitions: dict[str, str] = {}

    def add(self, module: Module, pinned: Mapping[int, int] | None = None) -> Routine:
        """`pinned` gives, for some results, the argument that each overwrites."""
        pinned = pinned or {}
        options = replace(self._options, pinned=pinned)
        assembler = lower(module, self.machine, list(pinned.values()), options, self._generator)
        image, signature = assembler.image(), Signature.of(module)
        is_parallel = self.has_c_library and image.is_parallel
        workspace_bytes = data.ALIGNMENT + image.workspace_bytes(1) + self.overread_bytes
        self.workspace_bytes = max(self.workspace_bytes, workspace_bytes)
        self.bytes_per_extra_thread = max(self.bytes_per_extra_thread, image.scratch_bytes * is_parallel)
        results = (shape for n, shape in enumerate(signature.results) if n not in pinned)
        self._array_bytes = max(self._array_bytes, sum(x.nbytes for x in (*signature.parameters, *results)))
        self._functions |= assembler.functions
        symbol, statics = f"hlow.statics.{len(self._routines)}", list(map(self._resolved, image.statics))
        self._routines.append(Routine(self.data.place(image.table), symbol, statics, is_parallel))
        return self._routines[-1]

    @property
    def is_parallel(self) -> bool:
        return any(routine.is_parallel for routine in self._routines)

    @cached_property
    def weights_file(self) -> WeightsFile:
        return WeightsFile([*self._constants, self._readable_end()])

    def _readable_end(self) -> Array:
        return np.zeros(max(self.overread_bytes, data.ALIGNMENT), np.uint8)

    def _resolved(self, static: Static) -> str | int:
        if not isinstance(static, np.ndarray):
            return static if isinstance(static, str) else self._external(static)
        dense = np.ascontiguousarray(static)
        number = self._constant_numbers.setdefault(place_of(as_blob(dense)), len(self._constants))
        if number == len(self._constants):
            self._constants.append(dense)
        return number

    def _include(self, function: Function) -> str:
        self._functions[function] = None
        return function.name

    def _external(self, external: External) -> str:
        match external:
            case ("lapack", name):
                self.lapack_symbols[symbol := f"{name}_"] = None
                self._definitions[symbol] = f"declare void @{symbol}()"
            case ("user", name):
                symbol = custom_call_symbol(name, self.user_symbols)
                self._definitions[symbol] = f'declare i32 @{symbol}(ptr, ptr) "wasm-import-name"="{symbol}"'
            case ("lapack-threads", "get"):  # The library that the user links manages its own threads.
                b = Builder(self.unit, "get", [], I32)
                b.return_(1)
                symbol = self._include(b.function)
            case ("lapack-threads", name):
                symbol = self._include(Builder(self.unit, name, [I32]).function)
            case ("user-failure" | "user-site", _):  # A failure shows in the status alone; no site is read.
                symbol = self._include(Builder(self.unit, "ignore_failure", [POINTER, I32]).function)
            case (communicator.PROVIDER, count):
                raise HlowError(f"this program needs {count} devices, and a library runs on one")
            case (provider, name):
                raise HlowError(f"this program calls {provider} ({name}), which a library cannot reach")
        return symbol

    def run(
        self,
        b: Builder,
        routine: Routine,
        arguments: list[Value],
        results: list[Value],
        workspace: Value,
        threads: Value,
    ) -> Value:
        """Emits a run of the program, and gives its status. The workspace need not be aligned."""
        lists = [b.local(POINTER, len(arrays) + 1) for arrays in (arguments, results)]
        for slots, arrays in zip(lists, (arguments, results)):
            for n, address in enumerate(arrays):
                b.store(address, slots, n)
        context = RunContext.local(b)
        if routine.is_parallel:
            self._definitions |= lend_shared_pool(b, context, b.resize(threads, I64, True))
        aligned = b.offset(workspace, -b.cast("ptrtoint", workspace, I64) & data.ALIGNMENT - 1)
        table, statics = b.offset(b.address_of(self.data.symbol), routine.table), self._statics(b, routine)
        run = self.unit.shared("interpreter", lambda: interpreter(self.unit))
        return b.call(run, table, *lists, statics, aligned, context.base)

    def _statics(self, b: Builder, routine: Routine) -> Value:
        """The linker cannot know where a file of weights will be, so each call fills in those addresses."""
        linked = b.address_of(routine.symbol)
        if not self.has_weights_file:
            return linked
        places = [0 if isinstance(x, str) else self.weights_file.offsets[x] for x in routine.statics]
        offsets = b.offset(b.address_of(self.data.symbol), self.data.place(np.array(places, np.int64)))
        start, addresses = b.cast("inttoptr", sidecar.address(b), POINTER), b.local(POINTER, len(places) + 1)
        with b.loop(0, len(places)) as n:
            offset = b.load(I64, offsets, n)
            b.store(b.select(offset.eq(0), b.load(POINTER, linked, n), b.offset(start, offset)), addresses, n)
        return addresses

    def _lay_out(self) -> list[data.Data]:
        """Defines the data, and the addresses of each routine's statics."""
        self.data.place(self._readable_end())
        blocks, addresses = [self.data], ["null"] * len(self._constants)
        if self._constants and not self.has_weights_file:
            blocks.append(weights := data.Data("hlow.weights", may_be_far=True))
            offsets = list(map(weights.place, self._constants))
            addresses = [f"getelementptr (i8, ptr @{weights.symbol}, i64 {offset})" for offset in offsets]
            weights.place(self._readable_end())
        constant_bytes = sum(constant.nbytes for constant in self._constants)
        needed = self._array_bytes + self.workspace_bytes + self.data.nbytes + constant_bytes
        if is_small(self.machine) and needed >= 1 << 31:
            raise HlowError(f"this program needs {needed:,} bytes, and a 32-bit target is held to 2 GiB")
        self._definitions |= {block.symbol: block.definition(self.machine) for block in blocks}
        for _, symbol, statics, _ in self._routines:
            members = ", ".join(f"ptr @{x}" if isinstance(x, str) else f"ptr {addresses[x]}" for x in statics)
            self._definitions[symbol] = f"@{symbol} = internal constant [{len(statics)} x ptr] [{members}]"
        return blocks

    def object_file(self, entries: list[Function], definitions: dict[str, str] | None = None) -> list[Piece]:
        """Only the entries are visible. `definitions` has LLVM text for other names that they use."""
        blocks, observe = self._lay_out(), self._options.observe
        functions, is_hexagon = [*entries, *self._functions], self.machine.triple.startswith("hexagon")
        if is_hexagon:
            functions = hexagon.legalised(functions, self.machine)
        entries = functions[: len(entries)]
        entries[0].callees |= dict.fromkeys(functions[len(entries) :])
        definitions = self._definitions | (definitions or {})
        if not self.has_c_library:  # With one thread, nothing ever waits for another.
            definitions["sched_yield"] = "define internal i32 @sched_yield() { ret i32 0 }"
        text = llvm.render(entries, self.machine, definitions)
        if missing := libm.lacking(self.unit, text):
            entries[0].callees |= dict.fromkeys(missing)
            text = llvm.render(entries, self.machine, definitions)
        for symbol, name in self.user_symbols.items():
            if re.search(rf"^(define .*@{symbol}\(|@{symbol} =)", text, re.MULTILINE):
                raise HlowError(
                    f"the custom call {name!r} has the name of a symbol in the library: rename it"
                )
        observe("llvm", lambda: text)
        run_llvm = hexagon.run_llvm if is_hexagon else llvm_driver.run
        observe("asm", lambda: run_llvm(native.request(text, self.machine, "assembly")).decode())
        return data.filled_in(run_llvm(native.request(text, self.machine, "object")), self.machine, blocks)
