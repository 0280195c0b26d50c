"""The one walk that emits the loops and branches of `plan.control` as kernel IR."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, Type, Value
from hlow.plan.control import CellT, Repeat, StepT, Switch, WhileLoop


class StepEmitter(ABC, Generic[StepT, CellT]):
    b: Builder

    @abstractmethod
    def perform(self, step: StepT) -> None:
        """Emits a step that is neither a loop nor a branch."""

    @abstractmethod
    def read(self, cell: CellT, type: Type) -> Value: ...

    def end_of_body(self, loop: Any) -> None:  # noqa: B027
        """Emits the end of a `WhileLoop`'s body."""

    def emit_steps(self, steps: Iterable[StepT]) -> None:
        b = self.b
        for step in steps:
            match step:
                case Repeat():
                    with b.loop(0, step.trips):
                        self.emit_steps(step.body)
                case WhileLoop():
                    with b.forever():
                        self.emit_steps(step.condition)
                        b.leave_if(self.read(step.predicate, I8).eq(0))
                        self.emit_steps(step.body)
                        self.end_of_body(step)
                case Switch():
                    if step.selector.nbytes == 1:
                        taken = b.cast("zext", self.read(step.selector, I8).eq(0), I32)
                    else:
                        taken = b.op("umin", self.read(step.selector, I32), len(step.branches) - 1)
                    for number, branch in enumerate(step.branches):
                        with b.if_(taken.eq(number)):
                            self.emit_steps(branch)
                case _:
                    self.perform(step)
