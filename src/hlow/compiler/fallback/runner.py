"""Loads and runs the pieces of a partition. An array is copied only when it changes sides."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from hlow.backends import registry
from hlow.backends.artifact import Artifact, unpack
from hlow.backends.interface import Backend, Options, Runner, Signature
from hlow.compiler.arguments import prepare
from hlow.compiler.compiled import COMPILED_CLASSES, Compiled
from hlow.errors import FallbackWarning
from hlow.hlo.shapes import ArrayShape
from hlow.plan.control import StepRunner, Switch, WhileLoop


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


_STORED_CLASSES = *COMPILED_CLASSES, SplitRoutine, Slot, RunPiece, RunRoutine, Assign, Drop, WhileLoop, Switch


def warn_of_fallbacks(compiled: Compiled, backend: Backend) -> None:
    if compiled.fallbacks:
        listed = ", ".join(
            name + f" ({n} times)" * (n > 1) for name, n in Counter(compiled.fallbacks).items()
        )
        message = f"{backend.target} leaves these ops of {compiled.signature.name} to the CPU: {listed}"
        warnings.warn(message, FallbackWarning, stacklevel=4)


class SplitRunner(Runner):
    """The artifact holds the routines, with the entry last, and each piece with whether it is for the CPU."""

    def __init__(self, artifact: Artifact, backend: Backend, options: Options) -> None:
        self._routines, pieces = unpack(artifact, _STORED_CLASSES)
        self._pieces: list[tuple[Signature, Runner]] = []
        self._device: Runner | None = None
        host, options = registry.find("cpu"), replace(options, donated=())
        for piece, on_cpu in pieces:
            runner = (host if on_cpu else backend).load(piece.artifact, piece.signature, options)
            self._pieces.append((piece.signature, runner))
            if not on_cpu and self._device is None:
                self._device = runner
        passed_on = sum(shape.nbytes for signature, _ in self._pieces for shape in signature.results)
        self.temp_bytes = passed_on + max((runner.temp_bytes for _, runner in self._pieces), default=0)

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
        signature, runner = self._pieces[number]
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
