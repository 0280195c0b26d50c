"""Applies the expanders to every node, and again to the nodes that they make."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.ir import Computation, Module, Node, Op, post_order
from hlow.hlo.rewrite import Rule, relinked, rewrite_nodes, successor
from hlow.passes.expand.core import COMBINING
from hlow.passes.scalar_functions import straighten


def _place(node: Node) -> str:
    what = node.attrs["target"] if node.op is ops.CUSTOM_CALL else node.op.name
    source = node.metadata and node.metadata.source_file
    at = f"{source}:{node.metadata.source_line}: " if node.metadata and source else ""
    return f"{at}{what} {node.name}".rstrip()


class Expander:
    """Rules see a node's operands expanded and its computations as they were written."""

    def __init__(self, rules: Mapping[Op, Rule]) -> None:
        self._rules = rules
        self._expanded: dict[Computation, Computation] = {}
        self._finished: set[Node] = set()

    def run(self, module: Module) -> Module:
        # Callees first, so that nested loops and branches cost no recursion.
        for computation in module.computations:
            self._computation(computation)
        entry = self._expanded[module.entry]
        return module if entry is module.entry else replace(module, entry=entry)

    def _computation(self, computation: Computation) -> Computation:
        if computation not in self._expanded:
            offered = [op for op in computation.ops if op in self._rules or op.callee_names]
            result = rewrite_nodes(computation, self._node, offered)
            self._expanded[computation] = self._expanded[result] = result
        return self._expanded[computation]

    def _node(self, node: Node) -> Node | None:
        rule = self._rules.get(node.op)
        try:
            replacement = rule(node) if rule else None
            if replacement is None and not node.op.callee_names:
                return None
            if replacement is None and node.op in COMBINING:
                return relinked(node, {c: straighten(self._computation(c)) for c in node.called})
        except HlowError as error:
            raise HlowError(f"{_place(node)}: {error}") from None
        if replacement is None:
            return relinked(node, {callee: self._computation(callee) for callee in node.called})
        if replacement.shape != node.shape:
            raise HlowError(f"{_place(node)}: it gives {replacement.shape}, not {node.shape}")
        return self._finish(replacement, node)

    def _finish(self, replacement: Node, old: Node) -> Node:
        post_order([old], self._finished)  # All that it reads has been expanded already.
        new: dict[Node, Node] = {}
        for fresh in post_order([replacement], self._finished):
            node = successor(fresh, old, new, takes_name=fresh is replacement)
            new[fresh] = self._node(node) or node
        return new.get(replacement, replacement)
