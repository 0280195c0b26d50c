"""Puts a program's kernels, its table, its constants and the interpreter into one object file."""

from __future__ import annotations

import re

import numpy as np

from hlow.backends.c import data
from hlow.backends.c.names import custom_call_symbol
from hlow.backends.cpu.build import lower
from hlow.backends.interface import Options, Signature
from hlow.codegen.kernels import External
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Value
from hlow.kernel.render import llvm
from hlow.runtime.image import Static
from hlow.runtime.interpreter import RunContext, interpreter
from hlow.runtime.pool import lend_shared_pool
from hlow.target.machine import Machine
from hlow.toolchain import hexagon, libm, llvm_driver, native
from hlow.toolchain.linking import is_small

_STATICS = "hlow.statics"


class Standalone:
    """A program that is ready for an entry point. Unless freestanding, it calls the C library for threads."""

    def __init__(self, module: Module, machine: Machine, options: Options, freestanding: bool) -> None:
        assembler = lower(module, machine, (), options)
        image = assembler.image(b"")
        self.machine, self.unit, self._observe = machine, assembler.generator.unit, options.observe
        self.has_threads = not (freestanding or is_small(machine))
        self.is_parallel = self.has_threads and image.is_parallel
        # LLVM loads half an HVX vector by loading a whole one.
        self.overread_bytes = machine.integer_vector_bytes
        self.workspace_bytes = data.ALIGNMENT + image.workspace_bytes(1) + self.overread_bytes
        self.bytes_per_extra_thread = image.scratch_bytes if self.is_parallel else 0
        self.lapack_symbols: list[str] = []
        self.user_symbols: dict[str, str] = {}  # symbol -> the custom call's target
        self._functions = dict(assembler.functions)
        self._definitions: dict[str, str] = {}
        self._data = data.Data()
        self._data.place(image.table)
        addresses = ", ".join(f"ptr {self._address(static)}" for static in image.statics)
        self._data.place(np.zeros(self.overread_bytes, np.uint8))
        self._definitions |= {
            _STATICS: f"@{_STATICS} = internal constant [{len(image.statics)} x ptr] [{addresses}]",
            data.SYMBOL: self._data.definition(),
        }
        signature = Signature.of(module)
        arrays = sum(shape.nbytes for shape in (*signature.parameters, *signature.results))
        needed = arrays + self.workspace_bytes + self._data.nbytes
        if is_small(machine) and needed >= 1 << 31:
            raise HlowError(f"this program needs {needed:,} bytes, and a 32-bit target is held to 2 GiB")

    def _address(self, static: Static) -> str:
        if isinstance(static, np.ndarray):
            return f"getelementptr (i8, ptr @{data.SYMBOL}, i64 {self._data.place(static)})"
        return f"@{static if isinstance(static, str) else self._external(static)}"

    def _include(self, function: Function) -> str:
        self._functions[function] = None
        return function.name

    def _external(self, external: External) -> str:
        match external:
            case ("lapack", name):
                self.lapack_symbols.append(symbol := f"{name}_")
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
            case ("user-failure", _):  # A failed custom call shows in the status alone.
                symbol = self._include(Builder(self.unit, "ignore_failure", [POINTER, I32]).function)
            case (provider, name):
                raise HlowError(f"this program calls {provider} ({name}), which a library cannot reach")
        return symbol

    def run(
        self, b: Builder, arguments: list[Value], results: list[Value], workspace: Value, threads: Value
    ) -> Value:
        """Emits a run of the program, and gives its status. The workspace need not be aligned."""
        lists = [b.local(POINTER, len(arrays) + 1) for arrays in (arguments, results)]
        for slots, arrays in zip(lists, (arguments, results)):
            for n, address in enumerate(arrays):
                b.store(address, slots, n)
        context = RunContext.local(b)
        if self.is_parallel:
            self._definitions |= lend_shared_pool(b, context, b.resize(threads, I64, True))
        aligned = b.offset(workspace, -b.cast("ptrtoint", workspace, I64) & data.ALIGNMENT - 1)
        table, statics = b.address_of(data.SYMBOL), b.address_of(_STATICS)
        return b.call(interpreter(self.unit), table, *lists, statics, aligned, context.base)

    def object_file(self, entries: list[Function], definitions: dict[str, str] | None = None) -> bytes:
        """Only the entries are visible. `definitions` has LLVM text for other names that they use."""
        functions, is_hexagon = [*entries, *self._functions], self.machine.triple.startswith("hexagon")
        if is_hexagon:
            functions = hexagon.legalised(functions, self.machine)
        entries = functions[: len(entries)]
        entries[0].callees |= dict.fromkeys(functions[len(entries) :])
        definitions = self._definitions | (definitions or {})
        if not self.has_threads:  # With one thread, nothing ever waits for another.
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
        self._observe("llvm", lambda: text)
        run_llvm = hexagon.run_llvm if is_hexagon else llvm_driver.run
        self._observe("asm", lambda: run_llvm(native.request(text, self.machine, "assembly")).decode())
        return self._data.filled_in(run_llvm(native.request(text, self.machine, "object")))
