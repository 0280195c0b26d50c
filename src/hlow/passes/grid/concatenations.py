"""Makes a long concatenation a tree of short ones, so that fusion can stop at any of them."""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import rewrite_module

MOST_PARTS = 8  # of one concatenation, whose every element chooses among them all


def split_concatenations(module: Module) -> Module:
    def rule(node: Node) -> Node | None:
        if node.op is not ops.CONCATENATE or len(node.operands) <= MOST_PARTS:
            return None
        parts, axis = list(node.operands), node.attrs["dimension"]
        while len(parts) > 1:
            runs = [parts[n : n + MOST_PARTS] for n in range(0, len(parts), MOST_PARTS)]
            parts = [build.concatenate(run, axis) for run in runs]
        return parts[0]

    return rewrite_module(module, rule)
