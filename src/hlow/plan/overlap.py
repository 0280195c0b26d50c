"""Says when to wait for the messages that a plan has posted, so that other work hides their journey."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

from hlow.hlo import costs, ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import total_bytes

WaitT = TypeVar("WaitT", bound=Hashable)

# A plan cannot know its links, so it allows for a network: some tens of microseconds, and a few GB/s. Between
# threads, the same slack lets one device run ahead of another.
_LATENCY_CYCLES, _CYCLES_A_BYTE = 100_000, 1
# What is in flight takes memory, and leaves the cache. Beyond this, only the latest exchange may go on.
_MOST_BYTES = 1 << 23
_FLOPS_A_CYCLE, _BYTES_A_CYCLE = 32, 16


def _rough_cycles(node: Node) -> float:
    if node.op in (ops.WHILE, ops.CONDITIONAL):
        return _LATENCY_CYCLES + _CYCLES_A_BYTE * _MOST_BYTES
    return costs.flops(node) / _FLOPS_A_CYCLE + total_bytes(node.shape) / _BYTES_A_CYCLE


class InFlight(Generic[WaitT]):
    """Follows a plan as its steps are chosen."""

    def __init__(self) -> None:
        self._now = 0.0
        self._arrivals: dict[WaitT, tuple[float, int]] = {}  # when each is due, and its bytes; oldest first
        self._nbytes = 0

    def __bool__(self) -> bool:
        return bool(self._arrivals)

    def post(self, wait: WaitT, node: Node) -> None:
        nbytes = total_bytes(node.shape)
        self._arrivals[wait] = self._now + _LATENCY_CYCLES + _CYCLES_A_BYTE * nbytes, nbytes
        self._nbytes += nbytes

    def run(self, node: Node) -> None:
        if self._arrivals:
            self._now += _rough_cycles(node)

    def is_crowded(self) -> bool:
        return len(self._arrivals) > 1 and self._nbytes > _MOST_BYTES

    def is_due(self) -> bool:
        """Whether the oldest has had the time that it needs."""
        return next(iter(self._arrivals.values()))[0] <= self._now

    def take(self) -> WaitT:
        wait = next(iter(self._arrivals))
        self._nbytes -= self._arrivals.pop(wait)[1]
        return wait
