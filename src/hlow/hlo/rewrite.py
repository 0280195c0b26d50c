"""The drivers that passes are written with. Each is linear, and none recurses on the graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Computation, Module, Node, Op, post_order
from hlow.hlo.weights import Weight, is_weight, snapshot

K = TypeVar("K")
T = TypeVar("T")
Rule = Callable[[Node], Node | None]


class Code(NamedTuple):
    """A value, and the nodes with effects that run, in order, while it is computed."""

    value: Node
    effects: tuple[Node, ...] = ()


def rewrite_nodes(computation: Computation, rule: Rule, only: Collection[Op] | None = None) -> Computation:
    """Offer each node, with its operands already rewritten, to `rule`, which returns an equal value or None.

    Nodes that the rule makes take the metadata of the node they replace, and are not offered again.
    Returns the same computation if nothing changed; otherwise dead nodes are dropped.
    With `only`, the rule is offered just the nodes of those ops.
    """
    offered = computation.ops if only is None else computation.ops.intersection(only)
    for node in computation.nodes if offered else ():
        if node.op in offered and (result := rule(node)) and result is not node:
            return _rewritten_from(computation, node, result, rule, offered)
    return computation


def _rewritten_from(
    computation: Computation, first: Node, replacement: Node, rule: Rule, offered: set[Op]
) -> Computation:
    """Goes on from the first node that the rule replaces."""
    start = computation.nodes.index(first)
    earlier = computation.nodes[:start]
    known = set(earlier)
    new = dict(zip(earlier, earlier))
    labelled: dict[Node, Node] = {}
    effects = [node for node in computation.effects if node in known]
    with_effects = set(computation.effects)
    for old in computation.nodes[start:]:
        node = moved(old, new)
        known.add(node)
        result = replacement if old is first else node.op in offered and rule(node)
        if result and result is not node:
            made = []
            for fresh in post_order([result], known):
                labelled[fresh] = successor(fresh, old, labelled, takes_name=fresh is result)
                made.append(labelled[fresh])
            known.update(made)
            node = labelled.get(result, result)
            if old in with_effects:
                effects += [fresh for fresh in made if fresh.has_effect]
        elif old in with_effects and node.has_effect:
            effects.append(node)
        new[old] = node
    return Computation(
        computation.name, [new[p] for p in computation.parameters], new[computation.root], effects
    )


def images(keys: Sequence[K], new: Mapping[K, T]) -> tuple[T, ...]:
    """What `new` has for each key. Every pass asks this of operands, so the usual counts take no loop."""
    count = len(keys)
    if count == 1:
        return (new[keys[0]],)
    if count == 2:
        return new[keys[0]], new[keys[1]]
    return tuple(map(new.__getitem__, keys)) if count else ()


def moved(node: Node, new: Mapping[Node, Node]) -> Node:
    """The node on what `new` has for its operands. It is itself if they are the same."""
    operands = images(node.operands, new)
    if operands == node.operands:
        return node
    return Node(node.op, node.shape, operands, node.attrs, node.name, node.metadata)


def successor(fresh: Node, old: Node, copies: Mapping[Node, Node], takes_name: bool) -> Node:
    """The fresh node on the copies of its operands, with the old one's metadata unless it has its own."""
    operands = tuple(map(copies.get, fresh.operands, fresh.operands))
    name = fresh.name or (old.name if takes_name else "")
    metadata = fresh.metadata or old.metadata
    if (operands, name, metadata) == (fresh.operands, fresh.name, fresh.metadata):
        return fresh
    return Node(fresh.op, fresh.shape, operands, fresh.attrs, name, metadata)


def relinked(node: Node, done: Mapping[Computation, Computation]) -> Node:
    """The node, calling `done[callee]` in place of each one there. It is itself if none of them changes."""
    changes: Any = {}
    for name in node.op.callee_names:
        value = node.attrs.get(name)
        if isinstance(value, Computation) and done.get(value, value) is not value:
            changes[name] = done[value]
        elif isinstance(value, tuple) and (callees := tuple(map(done.get, value, value))) != value:
            changes[name] = callees
    return node.with_attrs(**changes) if changes else node


def calls_any_changed(computation: Computation, done: Mapping[Computation, Computation]) -> bool:
    callees = computation.callees
    return bool(callees) and list(map(done.get, callees, callees)) != callees


def relinked_computation(computation: Computation, done: Mapping[Computation, Computation]) -> Computation:
    if not calls_any_changed(computation, done):
        return computation
    calling = [op for op in computation.ops if op.callee_names]
    return rewrite_nodes(computation, partial(relinked, done=done), calling)


def rewrite_computations(module: Module, transform: Callable[[Computation], Computation]) -> Module:
    """Apply `transform` to every computation, callees first."""
    done: dict[Computation, Computation] = {}
    is_changed = False
    for old in module.computations:
        done[old] = transform(relinked_computation(old, done) if is_changed else old)
        is_changed = is_changed or done[old] is not old
    return module if done[module.entry] is module.entry else replace(module, entry=done[module.entry])


def rewrite_module(module: Module, rule: Rule) -> Module:
    return rewrite_computations(module, lambda computation: rewrite_nodes(computation, rule))


def rewrite_ops(module: Module, only: Collection[Op], rule: Rule) -> Module:
    """`rewrite_module`, for a rule that is about these ops alone."""
    if module.ops.isdisjoint(only):
        return module
    return rewrite_computations(module, lambda computation: rewrite_nodes(computation, rule, only))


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
        if (value := node.attrs["value"]) is None:
            return None
        is_new = are_shared and not value.is_shared if isinstance(value, Weight) else is_weight(value)
        return node.with_attrs(value=snapshot(value, are_shared)) if is_new else None

    return rewrite_ops(module, [ops.CONSTANT], rule)


def with_arrays(module: Module) -> Module:
    """The module with each `Weight` laid out as a dense array. Equal ones become the same array."""
    laid_out = cache(Weight.laid_out)

    def rule(node: Node) -> Node | None:
        weight = weight_of(node)
        return node.with_attrs(value=laid_out(weight)) if weight else None

    return rewrite_ops(module, [ops.CONSTANT], rule)


def weight_of(node: Node) -> Weight | None:
    value = node.attrs["value"] if node.op is ops.CONSTANT else None
    return value if isinstance(value, Weight) else None


def copy_nodes(roots: Iterable[Node], copies: dict[Node, Node]) -> None:
    """Add to `copies` a copy of all that the roots reach, stopping at what it already holds."""
    _copy_in_order(post_order(roots, set(copies)), copies)


def _copy_in_order(nodes: Iterable[Node], copies: dict[Node, Node]) -> None:
    for node in nodes:
        operands = images(node.operands, copies)
        if node.op is ops.GET_TUPLE_ELEMENT and operands[0].op is ops.TUPLE:
            copies[node] = operands[0].operands[node.attrs["index"]]
        else:
            copies[node] = Node(node.op, node.shape, operands, node.attrs, node.name, node.metadata)


def copy_code(code: Code, copies: dict[Node, Node]) -> Code:
    copy_nodes([*code.effects, code.value], copies)
    return Code(copies[code.value], tuple(copies[effect] for effect in code.effects))


def inlined(computation: Computation, arguments: Sequence[Node]) -> Code:
    """A copy of the computation's nodes, on these arguments."""
    copies = dict(zip(computation.parameters, arguments))
    _copy_in_order(computation.nodes[len(copies) :], copies)
    return Code(copies[computation.root], images(computation.effects, copies))
