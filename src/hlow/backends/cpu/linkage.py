"""Divides a program's functions among object files, so that LLVM never compiles the same one twice.

A function is named after a digest of its text, which has nothing of its program in it. So editing one layer
changes one object file, and the rest are found in the cache.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

from hlow.backends.cpu.objects import Objects
from hlow.kernel.builder import Builder
from hlow.kernel.ir import Function, Unit, with_callees
from hlow.kernel.render import llvm
from hlow.runtime.image import Code
from hlow.target.machine import Machine
from hlow.toolchain import native
from hlow.toolchain.llvm_driver import LlvmRequest

# An object file costs LLVM as much as 80 lines do, so short kernels share one, of about this many lines.
_OBJECT_LINES = 700
_FEWEST_COLD_LINES = 120  # that repay an object file of their own
_UNNAMED = "unnamed.function"


class _Shared(NamedTuple):
    """What a process remembers of a microkernel or its like, so that later programs need not build it."""

    declaration: Function
    request: LlvmRequest
    callees: tuple[_Shared, ...]


_SHARED: dict[tuple[Machine, Hashable], _Shared] = {}


class SeparateUnit(Unit):
    """Sends each function to `objects` as soon as it is built, so that LLVM works beside the Python."""

    def __init__(self, machine: Machine, objects: Objects) -> None:
        super().__init__(machine)
        self._objects = objects
        self._symbols: dict[Function, str] = {}
        self._defined: set[str] = set()
        self._unsent: dict[bool, list[llvm.Definitions]] = {False: [], True: []}  # by whether they are cold
        self._own: list[str] = []  # keys in `objects`
        self._used: dict[str, tuple[_Shared, str]] = {}  # by symbol, with its key in `objects`

    def shared(self, key: Hashable, build: Callable[[], Function]) -> Function:
        if (found := _SHARED.get((self.machine, key))) is None:
            found = _SHARED[self.machine, key] = self._make_shared(build())
        self._use(found)
        return found.declaration

    def _make_shared(self, function: Function) -> _Shared:
        callees = tuple(self._used[each.name][0] for each in with_callees([function]) if each.is_external)
        symbol, definitions = self._define(function, function.name.rpartition("_")[0])
        types = [parameter.type for parameter in function.parameters]
        declaration = Builder(Unit(self.machine), "", types, function.result).function.named(symbol)
        declaration.is_external = True
        return _Shared(declaration, self._request([definitions]), callees)

    def _use(self, shared: _Shared) -> None:
        if shared.declaration.name not in self._used:
            for callee in shared.callees:
                self._use(callee)
            self._used[shared.declaration.name] = shared, self._objects.want(shared.request)

    def symbol(self, function: Function, is_cold: bool) -> str:
        """Of a finished function that the program launches. A cold one gets code that is quicker to make."""
        if function.is_external:
            return function.name
        if function not in self._symbols:
            symbol, definitions = self._define(function, "cold" if is_cold else "kernel")
            self._symbols[function] = symbol
            if symbol not in self._defined:
                self._defined.add(symbol)
                self._add(symbol, definitions, is_cold)
        return self._symbols[function]

    def _define(self, function: Function, stem: str) -> tuple[str, llvm.Definitions]:
        inside = [each for each in with_callees([function]) if not each.is_external]
        for number, each in enumerate(inside):
            each.named(f"{_UNNAMED}.{number}" if number else _UNNAMED)
        text, declarations = llvm.define([function], self.machine, f"{_UNNAMED}.table")
        symbol = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        return symbol, llvm.Definitions(text.replace(f"@{_UNNAMED}", f"@{symbol}"), declarations)

    def _add(self, symbol: str, definitions: llvm.Definitions, is_cold: bool) -> None:
        # The function alone decides whether it ends an object file, so that an edit moves no later border.
        if int(symbol[-8:], 16) % _OBJECT_LINES < definitions.text.count("\n"):
            self._send([*self._unsent[is_cold], definitions], is_cold)
            self._unsent[is_cold] = []
        else:
            self._unsent[is_cold].append(definitions)
            self._objects.attend()

    def _request(self, parts: list[llvm.Definitions], is_cold: bool = False) -> LlvmRequest:
        return native.request(llvm.module(parts, self.machine), self.machine, "object", is_cold)

    def _send(self, parts: list[llvm.Definitions], is_cold: bool) -> None:
        self._own.append(self._objects.want(self._request(parts, is_cold)))

    def code(self) -> Code:
        """Waits for all of it."""
        hot, cold = self._unsent[False], self._unsent[True]
        if hot and sum(part.text.count("\n") for part in cold) < _FEWEST_COLD_LINES:
            self._unsent = {False: hot + cold}
        for is_cold, parts in self._unsent.items():
            if parts:
                self._send(parts, is_cold)
        self.discard()  # while LLVM works
        made = self._objects.all()
        return Code(
            [made[key] for key in self._own], {name: made[key] for name, (_, key) in self._used.items()}
        )
