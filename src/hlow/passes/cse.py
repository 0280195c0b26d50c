"""Merge equal nodes and equal computations, applying rewrites to a fixed point on the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from operator import itemgetter

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import Rule, calls_any_changed, images, relinked, relinked_computation
from hlow.hlo.shapes import leaves
from hlow.hlo.weights import Weight
from hlow.passes.fold import SPLATS, splat_value

# Larger constants are equal only if they are the same array.
_COMPARED_BYTES = 4096
# How deeply rewrites may set off others. Unbounded, each slice could sink through a whole chain of nodes.
_CASCADE = 32
_ATTRIBUTES = {op: itemgetter(*op.attribute_names) for op in ops.BY_NAME.values() if op.attribute_names}
_COMMUTATIVE = {op for op in ops.BY_NAME.values() if ops.COMMUTATIVE in op.traits}


# Gives a computation of the same meaning, which calls the mapping's value in place of a callee that it has.
Transform = Callable[[Computation, Mapping[Computation, Computation]], Computation]


def cse(module: Module) -> Module:
    return unify_computations(module, lambda computation, done: settle(computation, done, lambda node: None))


def unify_computations(module: Module, transform: Transform) -> Module:
    """Transform every computation, callees first. Those of equal structure become one."""
    *callees, entry = module.computations
    outlines = {computation: _outline(computation) for computation in callees}
    counts = Counter(outlines.values())
    known: dict[Hashable, Computation] = {}
    done: dict[Computation, Computation] = {}
    for computation in callees:
        if counts[outlines[computation]] == 1 or _reads_layouts(computation):
            done[computation] = transform(computation, done)
            continue
        linked = relinked_computation(computation, done)
        if (key := structure(linked)) not in known:
            result = transform(linked, {})
            known[key] = result if result is linked else known.setdefault(structure(result), result)
        done[computation] = known[key]
    result = transform(entry, done)
    return module if result is entry else replace(module, entry=result)


def _outline(computation: Computation) -> Hashable:
    """No transformation changes it, so computations that differ in it need never be compared."""
    return tuple([parameter.shape for parameter in computation.parameters]), computation.root.shape


def settle(computation: Computation, done: Mapping[Computation, Computation], rule: Rule) -> Computation:
    """One sweep, after which no two nodes are equal and `rule` has nothing left to rewrite.

    The rule sees settled operands, and never a node with effects. What it makes is settled in turn.
    On the way, each callee in `done` is replaced, which saves copying all the nodes for that alone.
    """
    if _reads_layouts(computation):
        return relinked_computation(computation, done)
    is_stale = calls_any_changed(computation, done)
    settled = {parameter: parameter for parameter in computation.parameters}
    by_key: dict[Hashable, Node] = {}
    replacements: dict[Node, tuple[Hashable, Node]] = {}
    effects = set(computation.effects)
    stack, origin = computation.nodes[::-1], None
    while stack:
        written = node = stack.pop()
        if node in settled:
            continue
        if not replacements:  # It is one of the computation's own, whose operands stand before it.
            origin = node.metadata
            if is_stale and node.op.callee_names:
                node = relinked(node, done)
        elif node in replacements:
            key, replacement = replacements.pop(node)
            settled[node] = by_key[key] = settled[replacement]
            continue
        elif waiting := [operand for operand in node.operands if operand not in settled]:
            stack += node, *waiting
            continue
        operands = images(node.operands, settled)
        has_effect = written in effects
        key = node if has_effect else cse_key(node, operands)
        current = by_key.get(key)
        if current is None:
            if node.op in _COMMUTATIVE and operands[0].op in SPLATS:
                operands = _constant_last(*operands)
            current, metadata = node, node.metadata or origin
            if operands != node.operands or metadata is not node.metadata:
                current = Node(node.op, node.shape, operands, node.attrs, node.name, metadata)
            # Entered before the rule runs, so that rules which undo each other stop here.
            by_key[key] = current
            result = None if has_effect or len(replacements) > _CASCADE else rule(current)
            if result is not None:
                if node.name and not result.name and result not in settled:
                    result = build.labelled(result, node.name, result.metadata)
                replacements[written] = key, result
                stack += written, result
                continue
        settled[written] = settled[current] = current
    root, kept = settled[computation.root], images(computation.effects, settled)
    if root is computation.root and kept == computation.effects:
        return computation
    return Computation(computation.name, computation.parameters, root, kept)


def _constant_last(x: Node, y: Node) -> tuple[Node, Node]:
    """The order of a commutative op's operands, which spares each rule from trying both."""
    swap = splat_value(x) is not None and splat_value(y) is None and not x.dtype.is_complex
    return (y, x) if swap else (x, y)


def _reads_layouts(computation: Computation) -> bool:
    """A bitcast tells apart values that are otherwise equal, so nothing moves until it is expanded."""
    return ops.BITCAST in computation.ops


def cse_key(node: Node, operands: tuple[Hashable, ...]) -> Hashable:
    """Equal for nodes that compute the same value from these operands."""
    op = node.op
    if op is ops.CONSTANT:
        value = node.attrs["value"]
        if value is None:
            return node
        if isinstance(value, Weight):
            return value
        return node.dtype, value.shape, value.tobytes() if value.nbytes <= _COMPARED_BYTES else id(value)
    if op in _COMMUTATIVE and not node.dtype.is_complex:
        return op, frozenset(operands)
    attributes = _ATTRIBUTES[op](node.attrs) if op.attribute_names else None
    if op is ops.CUSTOM_CALL:
        attributes = attributes, tuple(leaf.layout for leaf in leaves(node.shape))
    elif op is ops.BITCAST:
        attributes = tuple((each.array.layout, each.array.tiles) for each in (node, *node.operands))
    if node.is_tuple:
        return op, operands, attributes, node.shape
    return op, operands, attributes, node.dtype, node.dims  # These are quicker to hash than a shape.


def structure(computation: Computation) -> Hashable:
    return computation.fact(_structure)


def _structure(computation: Computation) -> Hashable:
    places = {node: place for place, node in enumerate(computation.nodes)}
    keys = [cse_key(node, images(node.operands, places)) for node in computation.nodes]
    return tuple(keys), places[computation.root]
