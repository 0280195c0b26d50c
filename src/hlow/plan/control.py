"""Loops and branches over steps of any kind, and the one walk that runs them in Python.

A plan's thunks, a GPU's launches and a split program's pieces share these. Each brings its own plain steps,
and its own cells, which hold a predicate or a selector. `codegen.control` emits them as native code.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

StepT = TypeVar("StepT")
CellT = TypeVar("CellT")  # It has `nbytes`.


@dataclass(eq=False)
class Repeat(Generic[StepT]):
    trips: int
    body: list[StepT]


@dataclass(eq=False)
class WhileLoop(Generic[StepT, CellT]):
    condition: list[StepT]
    predicate: CellT  # one byte, which the condition sets
    body: list[StepT]


@dataclass(eq=False)
class Switch(Generic[StepT, CellT]):
    """A selector of one byte takes the first branch if it is true. An s32 out of range takes the last."""

    selector: CellT
    branches: list[list[StepT]]


class StepRunner(ABC, Generic[StepT, CellT]):
    @abstractmethod
    def perform(self, step: StepT) -> None:
        """Runs a step that is neither a loop nor a branch."""

    @abstractmethod
    def read(self, cell: CellT) -> int: ...

    def after_trip(self, trips: int) -> None:  # noqa: B027
        """Told how many trips a `Repeat` has made."""

    def run_steps(self, steps: Iterable[StepT]) -> None:
        for step in steps:
            match step:
                case Repeat():
                    for trip in range(1, step.trips + 1):
                        self.run_steps(step.body)
                        self.after_trip(trip)
                case WhileLoop():
                    self.run_steps(step.condition)
                    while self.read(step.predicate):
                        self.run_steps(step.body + step.condition)
                case Switch():
                    value = self.read(step.selector)
                    taken = int(not value) if step.selector.nbytes == 1 else value
                    self.run_steps(step.branches[taken if 0 <= taken < len(step.branches) else -1])
                case _:
                    self.perform(step)


def with_bodies(step: Any, change: Callable[[list[Any]], list[Any]]) -> Any:
    """The step, with each list of steps directly inside it changed."""
    match step:
        case Repeat():
            return replace(step, body=change(step.body))
        case WhileLoop():
            return replace(step, condition=change(step.condition), body=change(step.body))
        case Switch():
            return replace(step, branches=list(map(change, step.branches)))
    return step


def _section(title: str, steps: Iterable[object], describe: Callable[[Any], str]) -> list[str]:
    return [f"{title}:", *(f"  {line}" for line in lines(steps, describe))]


def lines(
    steps: Iterable[Any], describe: Callable[[Any], str], routines: Iterable[Any] = ()
) -> Iterator[str]:
    """`describe` takes plain steps and cells."""
    for step in steps:
        match step:
            case Repeat():
                yield from _section(f"repeat {step.trips} times", step.body, describe)
            case WhileLoop():
                yield from _section("while", step.condition, describe)
                yield from _section(f"do, if {describe(step.predicate)}", step.body, describe)
            case Switch():
                for number, branch in enumerate(step.branches):
                    yield from _section(f"branch {number} of {describe(step.selector)}", branch, describe)
            case _:
                yield describe(step)
    for number, routine in enumerate(routines):
        yield from _section(f"routine {number}", routine, describe)
