"""Algebraic simplification, constant folding and CSE in one sweep. No rewrite changes a value."""

from __future__ import annotations

from collections.abc import Mapping

from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import calls_any_changed
from hlow.passes.cse import settle, unify_computations
from hlow.passes.fold import FOLDABLE, LITERALS, fold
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
from hlow.passes.simplify.registry import rewrite, rules_for

rewrite(*FOLDABLE, first=LITERALS, last=LITERALS)(fold)  # It comes after every other rule.

_SIMPLIFIED = "simplified"  # a fact about a computation, which then need not be swept again


def simplify(module: Module) -> Module:
    return module if _SIMPLIFIED in module.entry.facts else unify_computations(module, _simplify_computation)


def _simplify_computation(computation: Computation, done: Mapping[Computation, Computation]) -> Computation:
    if _SIMPLIFIED not in computation.facts or calls_any_changed(computation, done):
        computation = settle(computation, done, _apply_rules)
        computation.facts[_SIMPLIFIED] = True
    return computation


def _apply_rules(node: Node) -> Node | None:
    operands = node.operands
    if not node.is_tuple and 0 in node.dims:
        return without_empty_arrays(node)
    for operand in operands:
        if not operand.is_tuple and 0 in operand.dims:
            return without_empty_arrays(node)
    for rule in rules_for(node.op, operands[0].op, operands[-1].op) if operands else rules_for(node.op):
        if result := rule(node):
            return result
    return None
