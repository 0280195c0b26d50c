"""The drivers that passes are written with. Each is linear, and none recurses on the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Computation, Module, Node, post_order
from hlow.hlo.weights import Weight, is_weight, snapshot

Rule = Callable[[Node], Node | None]


class Code(NamedTuple):
    """A value, and the nodes with effects that run, in order, while it is computed."""

    value: Node
    effects: tuple[Node, ...] = ()


def rewrite_nodes(computation: Computation, rule: Rule) -> Computation:
    """Offer each node, with its operands already rewritten, to `rule`, which returns an equal value or None.

    Nodes that the rule makes take the metadata of the node they replace, and are not offered again.
    Returns the same computation if nothing changed; otherwise dead nodes are dropped.
    """
    new: dict[Node, Node] = {}
    known: set[Node] = set()
    labelled: dict[Node, Node] = {}
    effects: list[Node] = []
    changed = False
    for old in computation.nodes:
        node = old
        if changed:
            operands = tuple([new[operand] for operand in old.operands])
            if operands != old.operands:
                node = old.with_operands(operands)
        known.add(node)
        result = rule(node) or node
        made = [node]
        if result is not node:
            changed = True
            made = []
            for fresh in post_order([result], known):
                labelled[fresh] = successor(fresh, old, labelled, takes_name=fresh is result)
                made.append(labelled[fresh])
            known.update(made)
            result = labelled.get(result, result)
        if computation.effects and old.has_effect:
            effects += [fresh for fresh in made if fresh.has_effect]
        new[old] = result
    if not changed:
        return computation
    return Computation(
        computation.name, [new[p] for p in computation.parameters], new[computation.root], effects
    )


def successor(fresh: Node, old: Node, copies: Mapping[Node, Node], takes_name: bool) -> Node:
    """The fresh node on the copies of its operands, with the old one's metadata unless it has its own."""
    operands = tuple([copies.get(operand, operand) for operand in fresh.operands])
    name = fresh.name or (old.name if takes_name else "")
    metadata = fresh.metadata or old.metadata
    if (operands, name, metadata) == (fresh.operands, fresh.name, fresh.metadata):
        return fresh
    return Node(fresh.op, fresh.shape, operands, fresh.attrs, name, metadata)


def relinked(node: Node, done: Mapping[Computation, Computation]) -> Node:
    """The node, calling `done[callee]` in place of each callee. It is itself if none of them changes."""
    if "calls" not in node.op.traits or all(done[callee] is callee for callee in node.called):
        return node
    changes: Any = {}
    for key, value in node.attrs.items():
        if isinstance(value, Computation):
            changes[key] = done[value]
        elif isinstance(value, tuple) and value and isinstance(value[0], Computation):
            changes[key] = tuple(done[callee] for callee in value)
    return node.with_attrs(**changes)


def rewrite_computations(module: Module, transform: Callable[[Computation], Computation]) -> Module:
    """Apply `transform` to every computation, callees first."""
    done: dict[Computation, Computation] = {}
    relink = partial(relinked, done=done)
    for computation in module.computations:
        stale = any(done[callee] is not callee for callee in computation.callees)
        done[computation] = transform(rewrite_nodes(computation, relink) if stale else computation)
    return module if done[module.entry] is module.entry else replace(module, entry=done[module.entry])


def rewrite_module(module: Module, rule: Rule) -> Module:
    return rewrite_computations(module, lambda computation: rewrite_nodes(computation, rule))


def bind_parameters(module: Module, values: Mapping[int, Any]) -> Module:
    """The module with copies of these arrays in place of those parameters, and the others renumbered."""
    entry = module.entry
    numbers = {old: new for new, old in enumerate(n for n in range(len(entry.parameters)) if n not in values)}
    nodes = [
        parameter.with_attrs(number=numbers[n]) if n in numbers else _snapshot(values[n], parameter.dtype)
        for n, parameter in enumerate(entry.parameters)
    ]
    bound = Computation(entry.name, [nodes[n] for n in numbers], *inlined(entry, nodes))
    aliases = tuple(
        a._replace(parameter=numbers[a.parameter]) for a in module.aliases if a.parameter in numbers
    )
    donors = tuple(numbers[n] for n in module.donors if n in numbers)
    return replace(module, entry=bound, aliases=aliases, donors=donors)


def _snapshot(value: Any, dtype: DType) -> Node:
    is_typed = isinstance(value, Weight) and value.store.dtype is dtype
    typed = value if is_typed else np.asarray(value, dtype.numpy)
    return build.constant(snapshot(typed), dtype)


def with_weights(module: Module, are_shared: bool = False) -> Module:
    """The module with a `Weight` as the value of each large constant."""

    def rule(node: Node) -> Node | None:
        if node.op is not ops.CONSTANT or (value := node.attrs["value"]) is None:
            return None
        is_new = are_shared and not value.is_shared if isinstance(value, Weight) else is_weight(value)
        return node.with_attrs(value=snapshot(value, are_shared)) if is_new else None

    return rewrite_module(module, rule)


def with_arrays(module: Module) -> Module:
    """The module with each `Weight` laid out as a dense array. Equal ones become the same array."""
    laid_out = cache(Weight.laid_out)

    def rule(node: Node) -> Node | None:
        weight = weight_of(node)
        return node.with_attrs(value=laid_out(weight)) if weight else None

    return rewrite_module(module, rule)


def weight_of(node: Node) -> Weight | None:
    value = node.attrs["value"] if node.op is ops.CONSTANT else None
    return value if isinstance(value, Weight) else None


def copy_nodes(roots: Iterable[Node], copies: dict[Node, Node]) -> None:
    """Add to `copies` a copy of all that the roots reach, stopping at what it already holds."""
    for node in post_order(roots, set(copies)):
        operands = [copies[operand] for operand in node.operands]
        if node.op is ops.GET_TUPLE_ELEMENT and operands[0].op is ops.TUPLE:
            copies[node] = operands[0].operands[node.attrs["index"]]
        else:
            copies[node] = node.with_operands(operands)


def copy_code(code: Code, copies: dict[Node, Node]) -> Code:
    copy_nodes([*code.effects, code.value], copies)
    return Code(copies[code.value], tuple(copies[effect] for effect in code.effects))


def inlined(computation: Computation, arguments: Sequence[Node]) -> Code:
    """A copy of the computation's nodes, on these arguments."""
    code = Code(computation.root, computation.effects)
    return copy_code(code, dict(zip(computation.parameters, arguments)))
