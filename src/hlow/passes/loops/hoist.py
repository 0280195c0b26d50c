"""Compute before a loop what every trip would compute alike."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.rewrite import Code, copy_nodes
from hlow.hlo.shapes import total_bytes
from hlow.passes.decoding import decoders_in
from hlow.passes.loops.control import rewrite_control
from hlow.passes.loops.loop_form import OpenLoop

# An elementwise result may be this large even if what it is made from is smaller.
_SMALL_BYTES = 1 << 16
# These cost nothing once fused into their users.
_FREE = (ops.PARAMETER, ops.CONSTANT, ops.IOTA, ops.BROADCAST, ops.RESHAPE, ops.SLICE, ops.TUPLE)
# These might fail or never end, so they must not run for a loop that would not have run them.
_UNSAFE = (ops.WHILE, ops.CONDITIONAL, ops.CALL, ops.CUSTOM_CALL)


def hoist_invariants(module: Module) -> Module:
    """Inner loops go first, so a value leaves as many loops as it can."""
    return rewrite_control(module, (ops.WHILE,), _hoist)


def _hoist(node: Node, read: set[int] | None) -> Code | None:
    loop = OpenLoop(node)
    roots = loop.roots()
    nodes = post_order(roots)
    invariant, decoders = _invariants(loop, nodes), decoders_in(nodes)
    # Walk down from what stays in the loop to the first nodes that are worth a variable.
    inside = set(roots)
    hoisted = []
    for each in reversed(nodes):
        if each not in inside:
            continue
        if each in invariant and each not in decoders and _is_worth_hoisting(each, invariant[each]):
            hoisted.append(each)
        else:
            inside.update(each.operands)
    if not hoisted:
        return None
    outside = dict(loop.initial)
    copy_nodes(hoisted, outside)
    for each in reversed(hoisted):
        loop.substitutes[each] = loop.add_invariant(outside[each])
    return loop.close(read)


def _invariants(loop: OpenLoop, nodes: list[Node]) -> dict[Node, int]:
    """The nodes that are equal on every trip, each with the bytes of the largest stored array behind it."""
    runs = bool(loop.trip_count())
    found = {variable: variable.array.nbytes for variable in loop.variables if loop.is_invariant(variable)}
    for node in nodes:
        if node.op is ops.PARAMETER or not all(operand in found for operand in node.operands):
            continue
        if any(operand.op in (ops.PACK, ops.OPT_BARRIER) for operand in node.operands):
            continue
        if node.has_effect or (node.op in _UNSAFE and not runs):
            continue
        if node.op in (ops.BROADCAST, ops.IOTA, ops.RESHAPE) or ops.is_elementwise(node):
            found[node] = max((found[operand] for operand in node.operands), default=0)
        else:
            found[node] = total_bytes(node.shape)
    return found


def _is_worth_hoisting(node: Node, stored_bytes: int) -> bool:
    if node.op in _FREE or node.is_tuple:
        return False
    return not ops.is_elementwise(node) or node.array.nbytes <= max(stored_bytes, _SMALL_BYTES)
