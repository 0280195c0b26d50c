"""Finds masks, which are large but cheaply made from little, and remakes them after a checkpoint's barrier.

    barrier(x, mask(lengths))  ->  x, lengths = barrier(x, lengths); mask(lengths)

What crosses a barrier is stored whole. What is made after it can be made in strips.
"""

from __future__ import annotations

from collections.abc import Callable

from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.iteration import is_pointwise, rough_cost
from hlow.hlo.rewrite import copy_nodes, rewrite_ops
from hlow.passes.simplify import simplify
from hlow.passes.strips.families import swells
from hlow.passes.strips.limits import Limits

_MOST_MASK_COST = 12  # instructions for an element: a few comparisons, and nothing approximate


def cone(root: Node, is_inside: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """The nodes behind the root that pass the test, and what those are made from."""
    inside, sources, pending, seen = [], [], [root], {root}
    while pending:
        node = pending.pop()
        is_number = node.op is ops.CONSTANT and node.array.size == 1
        if is_number or node.op in (ops.IOTA, ops.BROADCAST) or is_inside(node):
            inside.append(node)
            fresh = [x for x in dict.fromkeys(node.operands) if x not in seen]
            seen.update(fresh)
            pending += fresh
        else:
            sources.append(node)
    return inside, sources


def mask_sources(value: Node, limits: Limits) -> list[Node] | None:
    """The small arrays that a mask is made from, or None if the value is no mask."""
    if value.is_tuple or value.array.size * limits.swelling < limits.huge:
        return None
    small = value.array.size // limits.swelling
    inside, sources = cone(value, lambda x: is_pointwise(x) and x.array.size > small)
    is_cheap = sum(map(rough_cost, inside)) <= _MOST_MASK_COST
    return sources if is_cheap and all(x.array.size <= small for x in sources) else None


def remake_after_barriers(module: Module, limits: Limits) -> Module:
    if ops.OPT_BARRIER not in module.ops:
        return module
    if not any(swells(node, limits) for node in module.nodes_of([ops.DOT])):
        return module
    result = rewrite_ops(module, [ops.OPT_BARRIER], lambda node: _after_barrier(node, limits))
    return module if result is module else simplify(result)


def _after_barrier(node: Node, limits: Limits) -> Node | None:
    if node.operands[0].op is not ops.TUPLE:
        return None
    values = node.operands[0].operands
    masks = {x: sources for x in values if (sources := mask_sources(x, limits)) is not None}
    crossing = list(dict.fromkeys(each for x in values for each in masks.get(x, [x])))
    if not masks or not crossing:
        return None
    barrier = build.labelled(build.make(ops.OPT_BARRIER, build.tuple_(crossing)), node.name, node.metadata)
    copies = dict(zip(crossing, build.elements(barrier)))
    copy_nodes(masks, copies)
    return build.tuple_(copies[x] for x in values)
