"""What profiles and explanations say about a node."""

from __future__ import annotations

import math

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.iteration import CONTRACTIONS, iteration


def inside(node: Node) -> list[Node]:
    return node.attrs["to_apply"].nodes if node.op is ops.FUSION else [node]


def flops(node: Node) -> int:
    """Arithmetic operations, where a multiply-add counts as two and a function such as exp as one."""
    total = 0
    for part in inside(node):
        if ops.ELEMENTWISE in part.op.traits:
            total += part.array.size
        elif part.op in (ops.REDUCE, ops.REDUCE_WINDOW, *CONTRACTIONS):
            total += math.prod(iteration(part).sizes) * (2 if part.op in CONTRACTIONS else 1)
    return total


def sources(node: Node) -> tuple[str, ...]:
    """The lines of the user's program that the node came from."""
    places = {
        (part.metadata.source_file, part.metadata.source_line) for part in inside(node) if part.metadata
    }
    return tuple(f"{file}:{line}" for file, line in sorted(places) if file)
