"""Combines the values of a team of threads: by shuffles within a warp, and through shared memory beyond."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlow.codegen.simt.kernels import NestsTask
from hlow.kernel.ir import BOOL, I8, Value
from hlow.schedule.simt.threads import Team

Values = Sequence[Value]
Combine = Callable[[Values, Values], Values]


class TeamExchange(NamedTuple):
    """The whole block must take part."""

    b: NestsTask
    team: Team

    def total(self, values: Values, combine: Combine) -> Values:
        """The order is fixed, so the result is the same on every run."""
        return self.scan(values, combine, None)[0]

    def scan(self, values: Values, combine: Combine, start: Values | None) -> tuple[Values, Values]:
        """The total, and `start` combined with the values of the members before this one."""
        b, span = self.b, self.team.spacing
        before: Values = start or []
        others: Values

        def include(others: Values, condition: Value) -> Values:
            pairs = zip(combine(before, others), before) if start else ()
            return [b.select(condition, new, old) for new, old in pairs]

        for _ in range(self.team.shuffles):
            others = [b.warp_shuffle(x, b.thread_id & b.gpu.warp - 1 ^ span) for x in values]
            before = include(others, (b.thread_id & span).ne(0))
            values = combine(values, others)
            span *= 2
        for count in self.team.fan_ins:
            own = b.thread_id & (count - 1) * span
            partners = [b.thread_id - own + n * span for n in range(count)]
            for n, others in enumerate(self._exchange(values, partners)):
                before = include(others, own > n * span)
                values = combine(values, others) if n else others
            span *= count
        return values, before

    def _exchange(self, values: Values, threads: Values) -> list[Values]:
        """The values of each of these threads."""
        b = self.b
        stored = [b.cast("zext", x, I8) if x.type == BOOL else x for x in values]
        scratch, columns = b.scratch(sum(x.type.nbytes for x in stored) * b.threads), []
        for x in stored:
            columns.append(scratch)
            b.store(x, scratch, b.thread_id)
            scratch = b.offset(scratch, b.threads * x.type.nbytes)
        b.barrier()
        loaded = [
            [b.load(x.type, column, thread) for x, column in zip(stored, columns)] for thread in threads
        ]
        b.barrier()
        return [[new.ne(0) if old.type == BOOL else new for old, new in zip(values, row)] for row in loaded]
