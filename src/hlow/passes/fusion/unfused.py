"""Why a value goes through memory between two kernels, as the fusion pass decided it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.passes.fusion.stages import Stages

# For (a stage's node, the first node of a group): why the group closed without it, or what it still lacked.
Refusals = dict[tuple[Node, Node], str | Node]

_BORDERS = (ops.RESHAPE, ops.PACK)
_FREE = (*_BORDERS, ops.GET_TUPLE_ELEMENT, ops.TUPLE)  # Outside a fusion, these move no data.


class Edge(NamedTuple):
    """Each node is a stage in a fusion's body, or an instruction that is in no fusion."""

    value: Node
    reader: Node
    reason: str  # why the two do not share their loops
    stored: str  # why the reader does not compute the value itself, if it could have


listener: ContextVar[list[Edge] | None] = ContextVar("listener", default=None)


@contextmanager
def listening() -> Iterator[list[Edge]]:
    edges: list[Edge] = []
    token = listener.set(edges)
    try:
        yield edges
    finally:
        listener.reset(token)


def _makers(value: Node) -> Iterator[tuple[Node, Node | None]]:
    """What computes a value, behind free ops, each with the reshape or pack on the way if there is one."""
    pending: list[tuple[Node, Node | None]] = [(value, None)]
    while pending:
        node, border = pending.pop()
        if node.op in _FREE:
            pending += [(x, border or (node if node.op in _BORDERS else None)) for x in node.operands]
        elif node.op not in (ops.PARAMETER, ops.CONSTANT):
            yield node, border


def _stands_alone(node: Node) -> str:
    if node.op in (ops.WHILE, ops.CONDITIONAL):
        return f"nothing is fused across the border of a {node.op.name}"
    return f"a {node.op.name} has no loops that another op could share"


class Log:
    """What fusing one computation decided."""

    def __init__(self) -> None:
        self.refusals: Refusals = {}
        self._seeds: dict[Node, Node] = {}  # the first node of each node's group
        self._copies: dict[Node, Node] = {}

    def add_group(self, copies: Mapping[Node, Node]) -> None:
        self._copies |= copies
        self._seeds |= dict.fromkeys(copies, next(iter(copies)))

    def report(self, found: Stages) -> None:
        edges = listener.get()
        assert edges is not None
        for reader, seed in self._seeds.items():
            stage = found.stages.get(reader)
            inputs = stage.inputs if stage else () if reader.op in _FREE else reader.operands
            for maker, border in dict(pair for x in inputs for pair in _makers(x)).items():
                if self._seeds.get(maker, seed) is not seed:
                    reasons = self._reason(found, maker, border, reader), found.reasons.get(maker, "")
                    edges.append(Edge(self._copies[maker], self._copies[reader], *reasons))

    def _reason(self, found: Stages, maker: Node, border: Node | None, reader: Node) -> str:
        if reader not in found.stages or maker not in found.stages:
            return _stands_alone(maker if reader in found.stages else reader)
        if border and border.op is ops.PACK:
            return "it is packed in the order in which the reader runs fastest"
        if border:
            because = found.reasons.get(border, "something outside any fusion reads it")
            return f"no fusion spans a reshape whose value is stored, and this one is, as {because}"
        refusal = self.refusals[reader, self._seeds[maker]]
        if isinstance(refusal, Node):
            return f"the reader also needs %{refusal.name}, which was not ready when this fusion was closed"
        return refusal
