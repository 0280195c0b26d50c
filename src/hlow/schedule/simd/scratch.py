"""Lays out a thread's scratch."""

from __future__ import annotations

from hlow.schedule.base import MEMO_BYTES
from hlow.target.machine import LINE_BYTES

_LOOSEST_FIT = 4  # A small request leaves a far larger piece to one that needs it.


class Scratch:
    """Hands out offsets. What is released is reused for the next request that fits it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._sizes: dict[int, int] = {}
        self._free: list[int] = []
        self._for_nest: list[int] = []
        self._memo_slots = 0

    def lasting(self, nbytes: int) -> int:
        """Memory that nothing else ever has, so it keeps its contents from one tile to the next."""
        offset = self.nbytes
        self._sizes[offset] = -(-nbytes // LINE_BYTES) * LINE_BYTES
        self.nbytes += self._sizes[offset]
        return offset

    def take(self, nbytes: int) -> int:
        """Until it is released."""
        nbytes = -(-nbytes // LINE_BYTES) * LINE_BYTES
        fitting = [offset for offset in self._free if nbytes <= self._sizes[offset] <= _LOOSEST_FIT * nbytes]
        if not fitting:
            return self.lasting(nbytes)
        best = min(fitting, key=lambda offset: (self._sizes[offset], offset))
        self._free.remove(best)
        return best

    def brief(self, nbytes: int) -> int:
        """Until the end of the present nest."""
        self._for_nest.append(self.take(nbytes))
        return self._for_nest[-1]

    def end_nest(self, released: list[int]) -> None:
        self._free += self._for_nest + released
        self._for_nest = []

    @property
    def has_memo_slot(self) -> bool:
        return self._memo_slots < MEMO_BYTES // 8

    def memo_slot(self) -> int:
        """An i64 that is zero when the launch begins."""
        self._memo_slots += 1
        return self._memo_slots - 1
