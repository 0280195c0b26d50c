"""Packs the temporary buffers into one arena, so that only those that are never live together overlap."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlow.plan.thunks import Buffer, Conditional, Plan, Run, Thunk, While, buffers_in, buffers_of

ALIGNMENT = 64


class Lifetimes:
    """When each buffer is first and last needed, in thunks since the start. A routine's always are."""

    def __init__(self, plan: Plan) -> None:
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self.times: dict[Thunk, int] = {}
        self.now = 0
        self.visit(plan.thunks)
        for routine in plan.routines:
            for buffer in buffers_in(routine):
                self.first[buffer], self.last[buffer] = 0, self.now

    def touch(self, thunk: Thunk) -> None:
        is_beside = isinstance(thunk, Run) and thunk.is_beside_previous
        self.times[thunk] = self.now = self.now + (not is_beside)
        reads, writes = buffers_of(thunk)
        for buffer in reads + writes:
            self.first.setdefault(buffer, self.now)
            self.last[buffer] = self.now

    def visit(self, thunks: Sequence[Thunk]) -> None:
        for thunk in thunks:
            if isinstance(thunk, While):
                start = self.now
                self.visit(thunk.condition)
                self.touch(thunk)
                self.visit(thunk.body)
                # What enters a loop is needed until its last iteration ends.
                self.last.update((b, self.now) for b in buffers_in([thunk]) if self.first[b] <= start)
            else:
                self.touch(thunk)
                for branch in thunk.branches if isinstance(thunk, Conditional) else ():
                    self.visit(branch)


def assign_offsets(plan: Plan) -> int:
    """Places the largest buffers first, each in the lowest gap that fits. Returns the arena's size."""
    lifetimes = Lifetimes(plan)
    buffers = sorted((b for b in lifetimes.first if b.kind == "temporary"), key=lambda buffer: -buffer.nbytes)
    first, last, start, end = np.zeros((4, len(buffers)), np.int64)
    for n, buffer in enumerate(buffers):
        size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        first[n], last[n] = lifetimes.first[buffer], lifetimes.last[buffer]
        (rivals,) = ((first[:n] <= last[n]) & (last[:n] >= first[n])).nonzero()
        if len(rivals):
            # Buffers of one size mostly lie in the order in which they were placed, which a merge sort finds.
            rivals = rivals[start[rivals].argsort(kind="stable")]
            starts, floors = start[rivals], np.maximum.accumulate(end[rivals])
            if starts[0] < size:
                (gaps,) = (starts[1:] - floors[:-1] >= size).nonzero()
                buffer.number = int(floors[gaps[0] if len(gaps) else -1])
        start[n], end[n] = buffer.number, buffer.number + size
    return int(end.max(initial=0))
