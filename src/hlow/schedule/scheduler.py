"""Finds the schedule of each kernel of a fused module, once for all nodes of equal structure."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.passes.cse import structure
from hlow.schedule.base import Schedule


class Schedules:
    """Nodes that one kernel serves get the same object."""

    def __init__(self, decide: Callable[[Node], Schedule]) -> None:
        self._decide = decide
        self._by_structure: dict[Hashable, Schedule] = {}
        self.by_node: dict[Node, Schedule] = {}

    def of(self, node: Node) -> Schedule:
        if node not in self.by_node:
            key = identity(node)
            if key not in self._by_structure:
                self._by_structure[key] = self._decide(node)
            self.by_node[node] = self._by_structure[key]
        return self.by_node[node]


def identity(node: Node) -> Hashable:
    """Equal for the nodes that one kernel serves."""
    if node.op is ops.FUSION:
        return structure(node.attrs["to_apply"]), node.attrs["backend_config"]
    if node.op is ops.CUSTOM_CALL:
        return node
    return node.op, tuple(operand.shape for operand in node.operands), tuple(node.attrs.items())
