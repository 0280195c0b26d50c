"""Kernel IR as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hlow.kernel.ir import VOID, Block, Function, If, Loop, Type, Value, with_callees
from hlow.kernel.liveness import live_values

_LANES_SHOWN = 16


class Line(NamedTuple):
    text: str
    function: Function
    statement: Value | Loop | If | None = None


def _type(type: Type) -> str:
    return "ptr" if type.kind == "pointer" else repr(type)


def _lanes(numbers: tuple[object, ...]) -> str:
    return f"<{', '.join(map(str, numbers[:_LANES_SHOWN]))}{', ...' * (len(numbers) > _LANES_SHOWN)}>"


def _detail(detail: object) -> str:
    if isinstance(detail, Function):
        return f"@{detail.name}"
    if isinstance(detail, Type):
        return _type(detail)
    return _lanes(detail) if isinstance(detail, tuple) else str(detail)


class Listing:
    """Functions and all that they call, without the values that nothing needs."""

    def __init__(self, functions: Iterable[Function]) -> None:
        self.functions = with_callees(functions)
        self.lines: list[Line] = []
        self._numbers: dict[Block, dict[object, int]] = {}
        for function in self.functions:
            self._function = function
            self._names: dict[Value, str] = {}
            self._live = live_values(function)
            self._define(function)

    def __str__(self) -> str:
        return "\n".join(line.text for line in self.lines[:-1])

    def mark(self) -> None:
        """Makes the LLVM renderer say, in comments, which index of `lines` its instructions come from."""
        for block, numbers in self._numbers.items():
            block.lines = numbers

    def _add(self, depth: int, text: str, statement: Value | Loop | If | None = None) -> int:
        self.lines.append(Line("  " * depth + text, self._function, statement))
        return len(self.lines) - 1

    def _name(self, x: Value | None) -> str:
        assert x is not None
        if x.op == "constant":
            return f"{x.detail:.9g}" if x.type.is_float and x.type.bits < 64 else str(x.detail)
        if x.op == "table":
            return f"table<{len(x.detail)} bytes>"
        if x.op in ("vector", "address"):
            return _detail(x.detail)
        prefix = {"parameter": "arg", "index": "n", "local": "local"}.get(x.op, "v")
        return self._names.setdefault(x, f"{prefix}{len(self._names)}")

    def _define(self, function: Function) -> None:
        parameters = ", ".join(f"{self._name(x)}: {_type(x.type)}" for x in function.parameters)
        result = "" if function.result is VOID else f" -> {_type(function.result)}"
        head = self._add(0, f"function @{function.name}({parameters}){result}:")
        for slot in function.locals:
            self._add(1, f"{self._name(slot)}: ptr = local {_type(slot.detail[0])}[{slot.detail[1]}]")
        self._block(function.body, 1, head)
        self._add(0, "")

    def _block(self, block: Block, depth: int, head: int) -> None:
        numbers = self._numbers[block] = {block: head}
        for statement in block.statements:
            if isinstance(statement, Value):
                if statement in self._live:
                    numbers[statement] = self._add(depth, self._instruction(statement), statement)
                continue
            for text, inner in self._sections(statement):
                line = self._add(depth, text, statement)
                numbers.setdefault(statement, line)
                self._block(inner, depth + 1, line)

    def _sections(self, statement: Loop | If) -> Iterator[tuple[str, Block]]:
        if isinstance(statement, If):
            yield f"if {self._name(statement.condition)}:", statement.then
            if statement.otherwise:
                yield "else:", statement.otherwise
        elif statement.index is None:
            yield "loop:", statement.body
        else:
            bounds = ", ".join(map(self._name, (statement.start, statement.stop, statement.step)))
            yield f"for {self._name(statement.index)} in range({bounds}):", statement.body

    def _instruction(self, x: Value) -> str:
        detail = "" if x.detail is None else f" {_detail(x.detail)}"
        text = f"{x.op}{detail} {', '.join(self._name(arg) for arg in x.args if arg.op != 'mark')}".rstrip()
        return text if x.type is VOID else f"{self._name(x)}: {_type(x.type)} = {text}"
