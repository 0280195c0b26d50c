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


def may_read_what_it_changes(update: Node, position: dict[Node, int]) -> bool:
    """Whether a new element may need more of the target than the one it replaces, unlike x[i] += u."""
    targets = targets_of(update)
    memories, others = set(map(memory_of, targets)), update.operands[len(targets) :]
    first = min(position[memory] for memory in memories)
    # Each node comes with whether its elements still line up with those of the update's window.
    pending = [(x, update.op is ops.DYNAMIC_UPDATE_SLICE and not n) for n, x in enumerate(others)]
    seen = set(pending)
    while pending and len(seen) <= _MOST_SEARCHED:
        node, is_aligned = pending.pop()
        if node in memories:
            return True
        if is_aligned and _is_window_of(update, node):
            continue
        if position[node] > first and is_pointwise(node):
            stays_aligned = is_aligned and (ops.is_elementwise(node) or node.op is ops.RESHAPE)
            fresh = {(operand, stays_aligned): None for operand in node.operands}
            pending += [each for each in fresh if each not in seen]
            seen.update(fresh)
    return bool(pending)


def _is_window_of(update: Node, read: Node) -> bool:
    target, values, *starts = update.operands
    return read.op is ops.DYNAMIC_SLICE and read.operands == (target, *starts) and read.dims == values.dims
