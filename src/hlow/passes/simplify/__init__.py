"""Algebraic simplification, constant folding and CSE in one sweep. No rewrite changes a value."""

from __future__ import annotations

from weakref import WeakSet

from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.shapes import ArrayShape
from hlow.passes.cse import settle, unify_computations
from hlow.passes.fold import FOLDABLE, fold
from hlow.passes.simplify import (  # noqa: F401 (importing registers their rules)
    arithmetic,
    barriers,
    elementwise,
    indexing,
    reductions,
    repeated_factors,
    slices,
    structure,
    views,
)
from hlow.passes.simplify.empty import without_empty_arrays
from hlow.passes.simplify.registry import RULES

# Computations never change, so one that has been simplified need not be swept again.
_SIMPLIFIED: WeakSet[Computation] = WeakSet()


def simplify(module: Module) -> Module:
    return module if module.entry in _SIMPLIFIED else unify_computations(module, _simplify_computation)


def _simplify_computation(computation: Computation) -> Computation:
    if computation not in _SIMPLIFIED:
        computation = settle(computation, _apply_rules)
        _SIMPLIFIED.add(computation)
    return computation


def _apply_rules(node: Node) -> Node | None:
    for each in (node, *node.operands):
        if isinstance(each.shape, ArrayShape) and 0 in each.shape.dims:
            return without_empty_arrays(node)
    for rule in RULES[node.op]:
        if result := rule(node):
            return result
    return fold(node) if node.op in FOLDABLE else None
