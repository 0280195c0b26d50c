"""A plan as people read it: its steps, and when and where each buffer lives."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlow.nests.printer import print_nests
from hlow.plan.arena import Lifetimes
from hlow.plan.thunks import BESIDE, Buffer, Call, Conditional, Copy, Plan, Run, Thunk, While, buffers_of


class ListedThunk(NamedTuple):
    thunk: Thunk
    time: int | None  # None in a routine, and for a heading
    text: str


class Tenancy(NamedTuple):
    buffer: Buffer
    first: int
    last: int
    writers: list[Thunk]

    @property
    def holds(self) -> list[str]:
        def label(thunk: Thunk) -> str:
            is_workspace = isinstance(thunk, Run) and self.buffer in thunk.workspaces
            return name_of(thunk) + " (workspace)" * is_workspace

        return list(dict.fromkeys(map(label, self.writers)))


def name_of(thunk: Thunk) -> str:
    if isinstance(thunk, Copy | Call):
        return type(thunk).__name__.lower()
    return thunk.node.name or thunk.node.op.name


def nests_and_schedule(run: Run) -> str:
    nests = [print_nests(run.schedule.nests)] if run.schedule.nests else []
    return "\n".join([*nests, f"schedule: {run.schedule}"])


class PlanView:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        lifetimes = Lifetimes(plan)
        self._times, self.duration = lifetimes.times, lifetimes.now
        self.steps = list(self._steps(plan.thunks, 0))
        for number, routine in enumerate(plan.routines):
            self.steps += [ListedThunk(Call(number), None, f"routine {number}:"), *self._steps(routine, 1)]
        writers: dict[Buffer, list[Thunk]] = {}
        for step in self.steps:
            for buffer in buffers_of(step.thunk)[1]:
                writers.setdefault(buffer, []).append(step.thunk)
        self.temporaries = [
            Tenancy(buffer, first, lifetimes.last[buffer], writers.get(buffer, []))
            for buffer, first in lifetimes.first.items()
            if buffer.kind == "temporary" and buffer.nbytes
        ]

    def _steps(self, thunks: Sequence[Thunk], depth: int) -> Iterator[ListedThunk]:
        indent = "  " * depth
        for thunk in thunks:
            time = self._times.get(thunk)
            if isinstance(thunk, While):
                form = ", as one function" if thunk.whole else ""
                yield ListedThunk(thunk, None, f"{indent}loop {name_of(thunk)}{form}:")
                yield from self._steps(thunk.condition, depth + 1)
                yield ListedThunk(thunk, time, f"{indent}  leave unless {thunk.predicate}")
                yield from self._steps(thunk.body, depth + 1)
            elif isinstance(thunk, Conditional):
                for number, branch in enumerate(thunk.branches):
                    yield ListedThunk(
                        thunk, None if number else time, f"{indent}branch {number} of {thunk.selector}:"
                    )
                    yield from self._steps(branch, depth + 1)
            elif isinstance(thunk, Call):
                yield ListedThunk(thunk, time, f"{indent}call routine {thunk.routine}")
            else:
                read, written = (", ".join(map(str, buffers)) for buffers in buffers_of(thunk))
                beside = BESIDE * (isinstance(thunk, Run) and thunk.is_beside_previous)
                yield ListedThunk(thunk, time, f"{indent}{name_of(thunk)}({read}) -> {written}{beside}")

    def peak(self) -> tuple[ListedThunk | None, list[Tenancy]]:
        """The step at which the most of the arena is live, and what is, largest first."""
        changes = [0] * (self.duration + 2)
        for each in self.temporaries:
            changes[each.first] += each.buffer.nbytes
            changes[each.last + 1] -= each.buffer.nbytes
        live = list(itertools.accumulate(changes))
        when = max(live.index(max(live)), 1) if any(live) else 0
        alive = [each for each in self.temporaries if each.first <= when <= each.last]
        step = next((step for step in self.steps if step.time == when), None)
        return step, sorted(alive, key=lambda each: -each.buffer.nbytes)

    def thunks_text(self) -> str:
        return "\n".join(f"{step.time or '':>4}  {step.text}" for step in self.steps)

    def nests_text(self) -> str:
        kernels = (
            f"%{run.node!r}\n{textwrap.indent(nests_and_schedule(run), '  ')}" for run in self.plan.kernels
        )
        return "\n\n".join(kernels)

    def schedule_text(self) -> str:
        timed = [
            (time, thunk) for thunk, time, _ in self.steps if time and not isinstance(thunk, Copy | Call)
        ]
        return "\n".join(f"{time:>4}  %{x.node!r}" for time, x in timed)

    def buffers_text(self) -> str:
        lines = [
            f"arena: {self.plan.arena_bytes} bytes",
            f"{'offset':>12}{'bytes':>12}  {'live in steps':15}holds",
        ]
        for each in self.temporaries:
            live = f"{each.first}-{each.last}"
            lines.append(
                f"{each.buffer.number:12}{each.buffer.nbytes:12}  {live:15}{', then '.join(each.holds)}"
            )
        lines += [f"result {n}: {x.nbytes} bytes in {x}" for n, x in enumerate(self.plan.results)]
        return "\n".join(lines)
