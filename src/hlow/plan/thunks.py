"""A plan: what to run, in order, and on which memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from hlow.hlo.ir import Node


@dataclass(eq=False)
class Buffer:
    nbytes: int
    kind: Literal["argument", "result", "constant", "temporary"] = "temporary"
    number: int = 0  # of an argument or result; for a temporary, its offset in the arena
    data: np.ndarray[Any, Any] | None = None

    def __str__(self) -> str:
        if self.kind == "temporary":
            return f"arena[{self.number}:{self.number + self.nbytes}]"
        return f"constant<{self.nbytes}>" if self.kind == "constant" else f"{self.kind}{self.number}"


# (node, result, operand) -> whether the two may lie in the same memory, where the kernel would allow it.
MayShare = Callable[[Node, int, int], bool]


@dataclass(eq=False)
class Run:
    node: Node
    operands: list[Buffer]
    results: list[Buffer]
    workspaces: list[Buffer]


@dataclass(eq=False)
class Copy:
    source: Buffer
    target: Buffer


@dataclass(eq=False)
class While:
    node: Node
    condition: list[Thunk]
    predicate: Buffer
    body: list[Thunk]
    state: list[Buffer]  # what one trip leaves for the next


@dataclass(eq=False)
class Conditional:
    """A selector of one byte takes the first branch if it is true. An s32 out of range takes the last."""

    node: Node
    selector: Buffer
    branches: list[list[Thunk]]


@dataclass(eq=False)
class Call:
    """Runs one of the plan's routines, whose memory is its own."""

    routine: int


Thunk = Run | Copy | While | Conditional | Call


def walk(thunks: Sequence[Thunk]) -> Iterator[Thunk]:
    for thunk in thunks:
        yield thunk
        if isinstance(thunk, While):
            yield from walk(thunk.condition + thunk.body)
        elif isinstance(thunk, Conditional):
            yield from walk([inner for branch in thunk.branches for inner in branch])


def buffers_of(thunk: Thunk) -> tuple[list[Buffer], list[Buffer]]:
    """What the thunk itself reads, and what it writes."""
    if isinstance(thunk, Run):
        return thunk.operands, thunk.results + thunk.workspaces
    if isinstance(thunk, Copy):
        return [thunk.source], [thunk.target]
    if isinstance(thunk, Call):
        return [], []
    return [thunk.predicate if isinstance(thunk, While) else thunk.selector], []


@dataclass(eq=False)
class Plan:
    thunks: list[Thunk]
    results: list[Buffer]  # a donated argument stands here for the result that takes its memory
    routines: list[list[Thunk]] = field(default_factory=list)
    arena_bytes: int = 0

    def __str__(self) -> str:
        lines = [f"arena: {self.arena_bytes} bytes", *_lines(self.thunks)]
        for number, routine in enumerate(self.routines):
            lines += _section(f"routine {number}", routine)
        return "\n".join(lines)


def _section(title: str, thunks: Sequence[Thunk]) -> list[str]:
    return [f"{title}:", *(f"  {line}" for line in _lines(thunks))]


def _lines(thunks: Sequence[Thunk]) -> Iterator[str]:
    for thunk in thunks:
        if isinstance(thunk, Run):
            name = thunk.node.name or thunk.node.op.name
            yield f"{', '.join(map(str, thunk.results))} = {name}({', '.join(map(str, thunk.operands))})"
        elif isinstance(thunk, Copy):
            yield f"{thunk.target} = copy({thunk.source})"
        elif isinstance(thunk, While):
            yield from _section("while", thunk.condition) + _section(f"do, if {thunk.predicate}", thunk.body)
        elif isinstance(thunk, Conditional):
            for number, branch in enumerate(thunk.branches):
                yield from _section(f"branch {number} of {thunk.selector}", branch)
        else:
            yield f"call routine {thunk.routine}"
