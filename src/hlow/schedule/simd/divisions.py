"""Strategies for a serial nest that many cores share. Each adds one last axis to the launch's tiles."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from hlow.nests.index import Index
from hlow.nests.ir import Array, Indices, Load, Tests
from hlow.schedule.simd.axes import Axis
from hlow.schedule.simd.loops import LoopStrategy, VectorLoops


@dataclass(frozen=True)
class RunningChunk:
    """One chunk of a running total. Without `carries_in` it writes only its own total, for later chunks.

    A lone thread takes the chunks in order. It skips the first launch, and writes each total in the second.
    """

    loops: VectorLoops
    carries_in: bool
    # The totals of one chunk -> those of all chunks. The first has one element along the running axis.
    carries: Mapping[Array, Array] = field(compare=False)
    indices: Indices = field(compare=False)  # in the totals of one chunk

    @property
    def order(self) -> Hashable:
        return self.loops.order


@dataclass(frozen=True)
class OwnedScatter:
    """Each task sifts all the picks for the rows that it owns, and applies those in their order."""

    owners: int
    # Each owner costs a pass over the picks, so a run with few threads has only so many for each.
    owners_for_a_thread: Fraction
    key: Index = field(compare=False)  # the part of a row's address that its pick decides
    tests: Tests = field(compare=False)
    shift: int  # Keys that differ only in so many low bits have one owner.
    outer: tuple[Axis, ...]
    picks: Axis  # those that are sifted at a time
    lanes: int
    row: tuple[Axis, ...]
    row_loops: LoopStrategy
    # No hardware can guess the rows that a task will take. Each load comes with the bytes to fetch.
    prefetches: tuple[tuple[Load, int], ...] = field(compare=False)
    ahead: int  # picks

    order = None  # The updates of an element keep their order.
