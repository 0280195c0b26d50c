"""Runs the pieces of a partition. An array is copied only when it changes sides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.interface import Runner, Signature
from hlow.compiler.arguments import prepare
from hlow.hlo.shapes import ArrayShape


class LoadedPiece(NamedTuple):
    signature: Signature
    runner: Runner
    on_cpu: bool


class SplitRunner(Runner):
    def __init__(self, routines: Sequence[Any], pieces: Sequence[LoadedPiece]) -> None:
        self._routines, self._pieces = routines, pieces
        self._device = next((piece.runner for piece in pieces if not piece.on_cpu), None)
        self._last_reads = [_last_reads(*routine) for routine in routines]
        passed_on = sum(shape.nbytes for piece in pieces for shape in piece.signature.results)
        self.temp_bytes = passed_on + max((piece.runner.temp_bytes for piece in pieces), default=0)

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        return self._device.adopt(value, shape) if self._device else None

    def run(self, arguments: tuple[Any, ...]) -> list[Any]:
        seen, results = set(map(id, arguments)), []
        for result in self._routine(-1, arguments):
            results.append(np.array(result) if id(result) in seen else result)
            seen.add(id(result))
        return results

    def _routine(self, number: int, arguments: Sequence[Any]) -> list[Any]:
        (steps, results), slots = self._routines[number], list(arguments)
        for (kind, what, operands), spent in zip(steps, self._last_reads[number]):
            slots += _STEPS[kind](self, what, [slots[n] for n in operands])
            for n in spent:
                slots[n] = None
        return [slots[n] for n in results]

    def _piece(self, number: int, values: list[Any]) -> Sequence[Any]:
        signature, runner, _ = self._pieces[number]
        return runner.run(prepare(values, signature, (), runner))

    def _loop(self, routines: Sequence[int], state: list[Any]) -> list[Any]:
        condition, body = routines
        while np.asarray(self._routine(condition, state)[0]):
            state = self._routine(body, state)
        return state

    def _conditional(self, branches: Sequence[Sequence[int]], values: list[Any]) -> list[Any]:
        selector = np.asarray(values[0])
        chosen = int(not selector) if selector.dtype == bool else int(selector)
        chosen = chosen if 0 <= chosen < len(branches) else len(branches) - 1
        start, (routine, count) = 1 + sum(count for _, count in branches[:chosen]), branches[chosen]
        return self._routine(routine, values[start : start + count])


_STEPS: dict[str, Any] = {
    "run": SplitRunner._piece,
    "while": SplitRunner._loop,
    "conditional": SplitRunner._conditional,
}


def _last_reads(steps: Sequence[Any], results: Sequence[int]) -> list[set[int]]:
    """For each step, the slots that nothing reads after it."""
    needed, spent = set(results), []
    for *_, operands in reversed(steps):
        spent.append(set(operands) - needed)
        needed.update(operands)
    return spent[::-1]
