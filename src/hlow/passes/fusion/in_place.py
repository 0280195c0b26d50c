"""What fusion must mind so that an update stays in place: nothing may read its target late, or elsewhere."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.iteration import UPDATES, is_pointwise
from hlow.hlo.shapes import leaves

_MOST_SEARCHED = 64  # nodes


def memory_of(node: Node) -> Node:
    while node.op is ops.RESHAPE:
        node = node.operands[0]
    return node


def targets_of(node: Node) -> tuple[Node, ...]:
    """The arrays that the node changes in place, if it is an update."""
    is_update = node.op in UPDATES and not is_pointwise(node)
    return node.operands[: len(leaves(node.shape))] if is_update else ()


def first_overwrites(computation: Computation) -> dict[Node, int]:
    """For each target, the position of the first node that changes it."""
    found: dict[Node, int] = {}
    for position, node in enumerate(computation.nodes):
        for target in targets_of(node):
            found.setdefault(memory_of(target), position)
    return found


def reads_only_its_window(update: Node, position: dict[Node, int]) -> bool:
    """Whether each new element needs no more of the target than the one that it replaces, as in x[i] += u."""
    if update.op is not ops.DYNAMIC_UPDATE_SLICE:
        return False
    target, values, *starts = update.operands
    memory = memory_of(target)
    pending = [(values, True), *((start, False) for start in starts)]
    seen = set(pending)
    while pending and len(seen) <= _MOST_SEARCHED:
        node, is_aligned = pending.pop()
        if node is memory:
            return False
        if node.op is ops.DYNAMIC_SLICE and node.operands == (target, *starts) and node.dims == values.dims:
            if not is_aligned:
                return False
        elif position[node] > position[memory] and is_pointwise(node) or node.op is ops.RESHAPE:
            stays_aligned = is_aligned and (ops.is_elementwise(node) or node.op is ops.RESHAPE)
            fresh = {(operand, stays_aligned): None for operand in node.operands}
            pending += [each for each in fresh if each not in seen]
            seen.update(fresh)
    return not pending
