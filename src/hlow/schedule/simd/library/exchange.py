"""The schedule of an exchange between devices."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from hlow.hlo.exchanges import COMPLETE, PERMUTE, RANK, Exchange
from hlow.hlo.ir import Node
from hlow.schedule.base import Schedule, Workspace

MESSAGES = "messages"
ROOM_BYTES = 128  # for each message in flight, and for their count


@dataclass(frozen=True)
class Messages(Schedule):
    """Point to point, from and into the arrays where they lie."""

    kind: str
    block_bytes: int = 0

    @property
    def is_asynchronous(self) -> bool:
        return self.kind != RANK


def schedule(call: Node) -> Schedule:
    exchange = Exchange.of(call)
    if exchange.kind == RANK:
        return Messages(RANK)
    most = 2 * (exchange.width - 1)
    if exchange.kind == PERMUTE:
        most = 1 + max(Counter(source for source, _ in exchange.groups).values(), default=0)
    return Messages(
        exchange.kind,
        exchange.block_bytes(call),
        updates={0: 0} if exchange.kind == COMPLETE else {},
        workspaces=(Workspace(MESSAGES, ROOM_BYTES * (1 + most)),),
    )
