"""Runs independent kernels as one launch, where each is too small for the cores and together they pay.

    a = f(x)                    b = large(y)
    b = large(y)       ->       a = f(x)
    c = g(b)                    c = g(b)      beside the one before

Small kernels are held back until something needs them, and those then at the same depth make a group. It
takes the place of its last member, and nothing moves but members and the small steps that depend on them.

This comes before the arena is laid out, when two steps share memory only if they name the same buffer. The
arena then keeps a group's buffers apart.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hlow.plan.arena import Lifetimes
from hlow.plan.thunks import Buffer, Conditional, Copy, Plan, Run, Thunk, While, buffers_of
from hlow.schedule.base import Schedule, SelfContained
from hlow.schedule.simd.fusion import TiledFusion
from hlow.schedule.simd.library.sort import SortingNetwork
from hlow.target.machine import LINE_BYTES, MOST_CORES, PARALLEL_CYCLES, Machine
from hlow.target.widths import launch_width

# A kernel on another core waits for its arguments, then for each line that the caller's cache had.
_MOVE_CYCLES, _LINE_CYCLES = 400, 20
# Twice what a launch needs, as the estimates of tiny kernels are high. Fewer gained nothing on two cores.
_LEAST_SAVED_CYCLES = 2 * PARALLEL_CYCLES
# Holding kernels back keeps their buffers alive, so the arena may grow by the larger of these.
_HELD_SHARE, _HELD_BYTES_A_CORE = 1 / 16, 64 << 10


class _Work(NamedTuple):
    cycles: float
    width: int


def _work(schedule: Schedule, machine: Machine) -> _Work | None:
    """None if it might fail or call out, or its sizes vary."""
    if isinstance(schedule, SelfContained | SortingNetwork):
        cycles = schedule.tasks.cycles if schedule.tasks.live_pieces is None else None
        tasks = schedule.tasks.count
    elif isinstance(schedule, TiledFusion):
        cycles, tasks = schedule.inline_cycles, max(each.tiling.task_count for each in schedule.launches)
    else:
        cycles, tasks = schedule.inline_cycles, MOST_CORES
    return None if cycles is None else _Work(cycles, launch_width(machine, cycles, tasks))


@dataclass(eq=False)
class _Entry:
    thunk: Thunk
    number: int
    is_movable: bool = False  # other steps may pass it
    is_small: bool = False  # it leaves half of the cores idle
    worth: float = 0  # the cycles that it gives a group; it joins none unless this is positive
    follows: list[_Entry] = field(default_factory=list)  # those that were held when it came
    depth: int = 0
    # It runs after the step that was at this number, and after this many others that moved there.
    place: tuple[int, int] = (0, 0)
    leader: int = 0  # the number of the first of its group

    def wait_for_earlier(self) -> None:
        self.place = max([self.place, *((at, turn + 1) for at, turn in (x.place for x in self.follows))])


def _entry(thunk: Thunk, number: int, works: dict[int, _Work | None], machine: Machine) -> _Entry:
    entry = _Entry(thunk, number, place=(number, 0), leader=number)
    if isinstance(thunk, Copy):
        entry.is_movable, entry.is_small = not thunk.part, thunk.cycles < PARALLEL_CYCLES
    elif isinstance(thunk, Run) and not thunk.node.has_effect and (work := works[id(thunk.schedule)]):
        entry.is_movable, entry.is_small = True, 2 * work.width <= machine.cores
        if entry.is_small:
            made = {each for each in thunk.operands + thunk.results if each.kind == "temporary"}
            moving = _MOVE_CYCLES + _LINE_CYCLES * sum(each.nbytes for each in made) / LINE_BYTES
            # The other cores all fetch at once, and a kernel that has threads pays for moving as it is.
            entry.worth = work.cycles - (moving / (machine.cores - 1) if work.width == 1 else 0)
    return entry


def _pays(members: Iterable[_Entry]) -> bool:
    """Whether enough could run while the longest does."""
    worths = [max(each.worth, 0) for each in members]
    return sum(worths) - max(worths, default=0) >= _LEAST_SAVED_CYCLES


class _Holder:
    """Takes a sequence's steps in order, and gives each its place."""

    def __init__(self, most_bytes: float, lasting: set[Buffer]) -> None:
        self._most_bytes, self._lasting = most_bytes, lasting
        self._held: dict[_Entry, int] = {}  # with the bytes that it keeps alive
        self._nbytes = 0
        self._writer: dict[Buffer, _Entry] = {}
        self._readers: dict[Buffer, list[_Entry]] = defaultdict(list)

    def add(self, entry: _Entry) -> None:
        if not entry.is_movable:
            return self.release_all()
        reads, writes = buffers_of(entry.thunk)
        nbytes = sum(x.nbytes for x in {*reads, *writes} if x.kind == "temporary" and x not in self._lasting)
        is_held = entry.is_small and nbytes <= self._most_bytes
        if is_held and self._nbytes + nbytes > self._most_bytes:
            self.release_all()
        earlier = [self._writer[each] for each in reads + writes if each in self._writer]
        earlier += (reader for each in writes for reader in self._readers.pop(each, ()))
        entry.follows = [each for each in dict.fromkeys(earlier) if each in self._held]
        if not is_held:
            return self._release(entry.follows)
        self._held[entry] = nbytes
        self._nbytes += nbytes
        self._writer.update(dict.fromkeys(writes, entry))
        for each in reads:
            self._readers[each].append(entry)

    def release_all(self) -> None:
        self._release(self._held)

    def _release(self, needed: Iterable[_Entry]) -> None:
        """Places these, and all that they wait for."""
        released, stack = set(), list(needed)
        while stack:
            if (entry := stack.pop()) in self._held:
                self._nbytes -= self._held.pop(entry)
                released.add(entry)
                stack += entry.follows
        # Only possible members add to the depth, so that a tiny step before one does not set it apart.
        levels: dict[int, list[_Entry]] = defaultdict(list)
        for entry in sorted(released, key=lambda each: each.number):
            entry.depth = max((x.depth + (x.worth > 0) for x in entry.follows if x in released), default=0)
            levels[entry.depth].append(entry)
        for _, level in sorted(levels.items()):
            for entry in level:
                entry.wait_for_earlier()
            if _pays(members := [each for each in level if each.worth > 0]):
                place = max(each.place for each in members)
                for each in members:
                    each.place, each.leader = place, members[0].number


def _sequences(plan: Plan) -> Iterator[tuple[list[Thunk], list[Buffer]]]:
    """Each with the state of the loop that it is the body of, which is alive throughout."""
    yield from ((each, []) for each in (plan.thunks, *plan.routines))
    for thunk in plan.all_thunks():
        if isinstance(thunk, While):
            yield from ((thunk.condition, []), (thunk.body, thunk.state))
        elif isinstance(thunk, Conditional):
            yield from ((each, []) for each in thunk.branches)


def _peak_bytes(plan: Plan) -> int:
    lifetimes = Lifetimes(plan)
    changes = [0] * (lifetimes.now + 2)
    for buffer, first in lifetimes.first.items():
        if buffer.kind == "temporary":
            changes[first] += buffer.nbytes
            changes[lifetimes.last[buffer] + 1] -= buffer.nbytes
    return max(itertools.accumulate(changes))


def group_small_kernels(plan: Plan, machine: Machine) -> None:
    works = {id(run.schedule): _work(run.schedule, machine) for run in plan.kernels}
    most_bytes = 0.0
    for thunks, state in list(_sequences(plan)):
        entries = [_entry(thunk, number, works, machine) for number, thunk in enumerate(thunks)]
        if not _pays(entries):
            continue
        most_bytes = most_bytes or max(_HELD_SHARE * _peak_bytes(plan), _HELD_BYTES_A_CORE * machine.cores)
        holder = _Holder(most_bytes, set(state))
        for entry in entries:
            holder.add(entry)
        holder.release_all()
        entries.sort(key=lambda each: (each.place, each.leader, each.number))
        thunks[:] = [each.thunk for each in entries]
        for entry in entries:
            if entry.leader != entry.number:
                assert isinstance(entry.thunk, Run)
                entry.thunk.is_beside_previous = True
