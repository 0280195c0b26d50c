"""What kernels' schedules are made of. Each kind of kernel adds its own decisions, in a frozen subclass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from hlow.hlo.shapes import ceil_div
from hlow.schedule.printer import print_schedule, strategies

if TYPE_CHECKING:
    from hlow.nests.ir import Nests

# A CPU thread's scratch starts with this many bytes, which are zero when a launch begins and keep what a task
# leaves there for the thread's next task.
MEMO_BYTES = 64

# Enough work to hide the cost of fetching a task.
_TASK_CYCLES = 20_000


class Workspace(NamedTuple):
    """Memory that all tasks and launches of a kernel share. It starts out undefined."""

    name: str  # its own, among the kernel's workspaces
    nbytes: int

    def __str__(self) -> str:
        return f"{self.name} ({self.nbytes} bytes)"


@dataclass(frozen=True)
class Tasks:
    """Shares equal pieces of work among the tasks of a CPU's launch."""

    pieces: int
    cycles: float  # for all pieces together
    pieces_per_task: int = 1
    live_pieces: int | None = None  # a `Size`, if the rest are padding

    @staticmethod
    def sharing(pieces: int, cycles_each: float) -> Tasks:
        pieces_per_task = max(int(_TASK_CYCLES // max(cycles_each, 1)), 1)
        return Tasks(pieces, pieces * cycles_each, pieces_per_task)

    @property
    def count(self) -> int:
        return ceil_div(self.pieces, self.pieces_per_task)

    def __str__(self) -> str:
        return f"{self.count}, for {self.pieces} piece{'s' * (self.pieces != 1)} and {self.cycles:.0f} cycles"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """This much is for the planner. Operands and results count arrays, not tuples.

    A field that only points into the nests has `compare=False`, and is neither compared nor printed.
    """

    # Result -> the operand whose value it must start with, and whose memory it may take over.
    updates: Mapping[int, int] = field(default_factory=dict)
    # Result -> the operands whose memory it may take over. Results overlap nothing else.
    may_overwrite: Mapping[int, Sequence[int]] = field(default_factory=dict)
    workspaces: tuple[Workspace, ...] = ()
    nests: Nests | None = field(default=None, compare=False)  # of a fusion

    def __str__(self) -> str:
        return print_schedule(self)

    @property
    def summary(self) -> str:
        return ", ".join(dict.fromkeys(strategies(self)))

    @property
    def inline_cycles(self) -> float | None:
        """What it adds to a loop that inlines it. None if it needs a table or a function from outside."""
        return None

    @property
    def is_asynchronous(self) -> bool:
        """Whether its first launch starts the work, and its second waits for it. Others may run between."""
        return False

    @property
    def reusable(self) -> dict[int, Sequence[int]]:
        """Result -> every operand whose memory it may take over."""
        return {result: (operand,) for result, operand in self.updates.items()} | dict(self.may_overwrite)


class SelfContained(Schedule):
    """A CPU's kernel that needs only its buffers. Unless it has workspaces, it is one launch."""

    tasks: Tasks

    @property
    def inline_cycles(self) -> float | None:
        return self.tasks.cycles if self.tasks.live_pieces is None else None
