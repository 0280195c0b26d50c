"""Tools for the passes that take loops and branches apart."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from hlow.hlo import ops
from hlow.hlo.ir import Computation, Module, Node, Op
from hlow.hlo.rewrite import Code, calls_any_changed, moved, relinked, relinked_computation
from hlow.hlo.shapes import TupleShape


def code_of(node: Node) -> Code:
    return Code(node, (node,) if node.has_effect else ())


def is_shared_call(conditional: Node) -> bool:
    """A conditional of one branch stands for a call that was too big to copy into each of its callers."""
    return len(conditional.attrs["branches"]) == 1


def elements_read(computation: Computation, node: Node) -> set[int] | None:
    """The elements of a tuple that are read, or None if it is used whole or is an array."""
    if node is computation.root or not isinstance(node.shape, TupleShape):
        return None
    users = computation.users[node]
    if any(user.op is not ops.GET_TUPLE_ELEMENT for user in users):
        return None
    return {user.attrs["index"] for user in users}


def rewrite_control(
    module: Module, targets: Collection[Op], rule: Callable[[Node, set[int] | None], Code | None]
) -> Module:
    """Offer each node of the target ops to `rule(node, elements read)`.

    It may answer with a tuple that holds anything in the places that nobody reads.
    """

    done: dict[Computation, Computation] = {}

    def transform(computation: Computation) -> Computation:
        if computation.ops.isdisjoint(targets):
            return relinked_computation(computation, done)
        new: dict[Node, Node] = {}
        effects: list[Node] = []
        changed = is_stale = calls_any_changed(computation, done)
        for old in computation.nodes:
            # Until something changes, there is nothing to copy.
            node = moved(old, new) if changed else old
            if is_stale and old.op.callee_names:
                node = relinked(node, done)
            code = rule(node, elements_read(computation, old)) if old.op in targets else None
            if code:
                node, changed = code.value, True
                effects += code.effects
            elif changed and node.op is ops.GET_TUPLE_ELEMENT and node.operands[0].op is ops.TUPLE:
                node = node.operands[0].operands[node.attrs["index"]]
            elif computation.effects and node.has_effect:
                effects.append(node)
            new[old] = node
        if not changed:
            return computation
        return Computation(computation.name, computation.parameters, new[computation.root], effects)

    if module.ops.isdisjoint(targets):
        return module
    for computation in module.computations:
        done[computation] = transform(computation)
    return module if done[module.entry] is module.entry else replace(module, entry=done[module.entry])
