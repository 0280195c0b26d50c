"""Shares equal pieces of work among the tasks of a launch."""

from __future__ import annotations

from dataclasses import dataclass

from hlow.hlo.shapes import ceil_div

# Enough work to hide the cost of fetching a task.
_TASK_CYCLES = 20_000


@dataclass(frozen=True)
class Tasks:
    pieces: int
    cycles: float  # for all pieces together
    pieces_per_task: int = 1

    @staticmethod
    def sharing(pieces: int, cycles_each: float) -> Tasks:
        pieces_per_task = max(int(_TASK_CYCLES // max(cycles_each, 1)), 1)
        return Tasks(pieces, pieces * cycles_each, pieces_per_task)

    @property
    def count(self) -> int:
        return ceil_div(self.pieces, self.pieces_per_task)

    def __str__(self) -> str:
        return f"{self.count}, for {self.pieces} piece{'s' * (self.pieces != 1)} and {self.cycles:.0f} cycles"
