"""Rewrites the long tail of HLO into the small core that `core.py` defines. It runs after inlining."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.ir import Module, Node, Op
from hlow.hlo.rewrite import Rule, rewrite_module
from hlow.passes.expand import (
    batch_norm,
    bitcasts,
    complex_numbers,
    contractions,
    custom_calls,
    linear_algebra,
    random_bits,
    reductions,
    scalar_functions,
    select_and_scatter,
)
from hlow.passes.expand.calls import calls_to_conditionals
from hlow.passes.expand.core import check_core
from hlow.passes.expand.rng import expand_rng
from hlow.passes.expand.sweep import Sweep

__all__ = ["check_core", "expand"]


def _first_operand(node: Node) -> Node:
    return node.operands[0]


_RULES: dict[Op, Rule] = {
    **dict.fromkeys((ops.COPY, ops.ADD_DEPENDENCY), _first_operand),
    **batch_norm.RULES,
    **bitcasts.RULES,
    **complex_numbers.RULES,
    **contractions.RULES,
    **custom_calls.RULES,
    **linear_algebra.RULES,
    **random_bits.RULES,
    **reductions.RULES,
    **scalar_functions.RULES,
    **select_and_scatter.RULES,
}


def expand(module: Module) -> Module:
    present = {node.op for computation in module.computations for node in computation.nodes}
    if ops.BITCAST in present:
        module = rewrite_module(module, bitcasts.resolve_layouts)
    if ops.RNG in present:
        module = expand_rng(module)
    if ops.CALL in present or ops.FUSION in present:
        module = rewrite_module(module, calls_to_conditionals())
    return Sweep(_RULES).run(module)
