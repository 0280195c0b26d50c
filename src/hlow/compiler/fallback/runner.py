"""Runs the pieces of a partition. An array is copied only when it changes sides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hlow.backends.interface import Runner, Signature
from hlow.compiler.arguments import prepare
from hlow.hlo.shapes import ArrayShape
from hlow.plan.control import StepRunner, Switch, WhileLoop


class LoadedPiece(NamedTuple):
    signature: Signature
    runner: Runner
    on_cpu: bool


@dataclass
class Slot:
    """A predicate's or a selector's. Arrays pass between steps in numbered slots."""

    number: int
    nbytes: int


@dataclass
class RunPiece:
    number: int
    operands: list[int]
    results: list[int]


class RunRoutine(RunPiece):
    """The same, with the number of a routine."""


@dataclass
class Assign:
    operands: list[int]
    results: list[int]


@dataclass
class Drop:
    slots: list[int]  # that nothing reads again


_Control: TypeAlias = "WhileLoop[SplitStep, Slot] | Switch[SplitStep, Slot]"
SplitStep: TypeAlias = "RunPiece | Assign | Drop | _Control"


@dataclass
class SplitRoutine:
    """Its arguments are its first slots."""

    steps: list[SplitStep]
    results: list[int]


STORED_CLASSES = Slot, RunPiece, RunRoutine, Assign, Drop, SplitRoutine


class SplitRunner(Runner):
    """The last routine is the entry."""

    def __init__(self, routines: Sequence[SplitRoutine], pieces: Sequence[LoadedPiece]) -> None:
        self._routines, self._pieces = routines, pieces
        self._device = next((piece.runner for piece in pieces if not piece.on_cpu), None)
        passed_on = sum(shape.nbytes for piece in pieces for shape in piece.signature.results)
        self.temp_bytes = passed_on + max((piece.runner.temp_bytes for piece in pieces), default=0)

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        return self._device.adopt(value, shape) if self._device else None

    def run(self, arguments: tuple[Any, ...]) -> list[Any]:
        seen, results = set(map(id, arguments)), []
        for result in self.run_routine(-1, arguments):
            results.append(np.array(result) if id(result) in seen else result)
            seen.add(id(result))
        return results

    def run_routine(self, number: int, arguments: Sequence[Any]) -> list[Any]:
        routine, frame = self._routines[number], _RoutineCall(self, arguments)
        frame.run_steps(routine.steps)
        return [frame.slots[n] for n in routine.results]

    def run_piece(self, number: int, arguments: Sequence[Any]) -> Sequence[Any]:
        signature, runner, _ = self._pieces[number]
        return runner.run(prepare(arguments, signature, (), runner))


class _RoutineCall(StepRunner[SplitStep, Slot]):
    """One call of a routine."""

    def __init__(self, runner: SplitRunner, arguments: Sequence[Any]) -> None:
        self.runner = runner
        self.slots = dict(enumerate(arguments))

    def read(self, cell: Slot) -> int:
        return int(np.asarray(self.slots[cell.number]))

    def perform(self, step: SplitStep) -> None:
        slots = self.slots
        match step:
            case RunPiece():
                run = self.runner.run_routine if isinstance(step, RunRoutine) else self.runner.run_piece
                slots.update(zip(step.results, run(step.number, [slots[n] for n in step.operands])))
            case Assign():
                slots.update(zip(step.results, [slots[n] for n in step.operands]))
            case Drop():
                for n in step.slots:
                    del slots[n]
