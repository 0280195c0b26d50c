"""A plan: what to run, in order, and on which memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.plan.control import Switch, WhileLoop, lines
from hlow.schedule.base import Schedule


@dataclass(eq=False)
class Buffer:
    nbytes: int
    kind: Literal["argument", "result", "constant", "temporary"] = "temporary"
    number: int = 0  # of an argument or result; for a temporary, its offset in the arena
    data: np.ndarray[Any, Any] | None = None
    is_short: bool = False  # It is a result that ends with its real rows, so nothing else may lie in it.

    def __str__(self) -> str:
        if self.kind == "temporary":
            return f"arena[{self.number}:{self.number + self.nbytes}]"
        return f"constant<{self.nbytes}>" if self.kind == "constant" else f"{self.kind}{self.number}"


# (node, result, operand) -> whether the two may lie in the same memory, where the kernel would allow it.
MayShare = Callable[[Node, int, int], bool]


BESIDE = ", beside the one before"


@dataclass(eq=False)
class Run:
    node: Node
    operands: list[Buffer]
    results: list[Buffer]
    workspaces: list[Buffer]
    schedule: Schedule
    is_beside_previous: bool = False  # It may run at the same time as the group of runs just before it.
    # An asynchronous kernel is two runs on the same buffers, which nothing between them may change.
    phase: Literal["post", "wait"] | None = None

    def __str__(self) -> str:
        name = self.node.name or self.node.op.name
        text = f"{', '.join(map(str, self.results))} = {name}({', '.join(map(str, self.operands))})"
        return text + (f", {self.phase}" if self.phase else "") + BESIDE * self.is_beside_previous


class Part(NamedTuple):
    """The real elements of a padded array."""

    shape: ArrayShape
    needed: Dims  # Some are `Size`s.


@dataclass(eq=False)
class Copy:
    source: Buffer
    target: Buffer
    part: Part | None = None  # if that is enough

    @property
    def cycles(self) -> float:
        return self.target.nbytes / 16

    def __str__(self) -> str:
        return f"{self.target} = copy({self.source})"


class WholeLoop(NamedTuple):
    cycles: float  # of one trip, with one trip of each loop inside it
    in_registers: list[Buffer]


@dataclass(eq=False)
class While(WhileLoop["Thunk", Buffer]):
    node: Node
    state: list[Buffer]  # what one trip leaves for the next
    whole: WholeLoop | None = None  # if it runs as one function


@dataclass(eq=False)
class Conditional(Switch["Thunk", Buffer]):
    node: Node


@dataclass(eq=False)
class Call:
    """Runs one of the plan's routines, whose memory is its own."""

    routine: int

    def __str__(self) -> str:
        return f"call routine {self.routine}"


Thunk = Run | Copy | While | Conditional | Call


def walk(thunks: Sequence[Thunk]) -> Iterator[Thunk]:
    for thunk in thunks:
        yield thunk
        if isinstance(thunk, While):
            yield from walk(thunk.condition + thunk.body)
        elif isinstance(thunk, Conditional):
            yield from walk([inner for branch in thunk.branches for inner in branch])


def grouped(thunks: Sequence[Thunk]) -> list[list[Any]]:
    """Each list is runs that are side by side, or one thunk of any kind."""
    groups: list[list[Any]] = []
    for thunk in thunks:
        if isinstance(thunk, Run) and thunk.is_beside_previous:
            groups[-1].append(thunk)
        else:
            groups.append([thunk])
    return groups


def buffers_of(thunk: Thunk) -> tuple[list[Buffer], list[Buffer]]:
    """What the thunk itself reads, and what it writes."""
    if isinstance(thunk, Run) and thunk.phase == "wait":
        return thunk.operands + thunk.results + thunk.workspaces, thunk.results
    if isinstance(thunk, Run):
        return thunk.operands, thunk.results + thunk.workspaces
    if isinstance(thunk, Copy):
        return [thunk.source], [thunk.target]
    if isinstance(thunk, Call):
        return [], []
    return [thunk.predicate if isinstance(thunk, While) else thunk.selector], []


def buffers_in(thunks: Sequence[Thunk]) -> list[Buffer]:
    """Those that they or the thunks inside them touch, in order of first use."""
    accesses = map(buffers_of, walk(thunks))
    return list(dict.fromkeys(buffer for read, written in accesses for buffer in read + written))


@dataclass(eq=False)
class Plan:
    thunks: list[Thunk]
    results: list[Buffer]  # a donated argument stands here for the result that takes its memory
    routines: list[list[Thunk]] = field(default_factory=list)
    arena_bytes: int = 0
    sizes: Buffer | None = None  # the argument from which kernels learn where their loops stop

    @property
    def donations(self) -> dict[int, int]:
        """Result -> the argument whose memory it takes."""
        return {n: buffer.number for n, buffer in enumerate(self.results) if buffer.kind == "argument"}

    def all_thunks(self) -> Iterator[Thunk]:
        return walk([*self.thunks, *(thunk for routine in self.routines for thunk in routine)])

    @property
    def kernels(self) -> list[Run]:
        """The first run of each."""
        first: dict[int, Run] = {}
        for thunk in self.all_thunks():
            if isinstance(thunk, Run):
                first.setdefault(id(thunk.schedule), thunk)
        return list(first.values())

    def __str__(self) -> str:
        return "\n".join([f"arena: {self.arena_bytes} bytes", *lines(self.thunks, str, self.routines)])
