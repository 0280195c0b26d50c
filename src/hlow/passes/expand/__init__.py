"""Rewrites the long tail of HLO into the small core that `core.py` defines. It runs after inlining."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.ir import Module, Node, Op
from hlow.hlo.rewrite import Rule, rewrite_module, rewrite_ops
from hlow.passes import scalar_functions
from hlow.passes.expand import (
    batch_norm,
    bitcasts,
    complex_numbers,
    contractions,
    custom_calls,
    linear_algebra,
    odd_ffts,
    random_bits,
    reductions,
    select_and_scatter,
)
from hlow.passes.expand.calls import calls_to_conditionals
from hlow.passes.expand.core import check_core
from hlow.passes.expand.rng import expand_rng
from hlow.passes.expand.sweep import Expander

__all__ = ["check_core", "expand"]


def _first_operand(node: Node) -> Node:
    return node.operands[0]


_RULES: dict[Op, Rule] = {
    **dict.fromkeys((ops.COPY, ops.ADD_DEPENDENCY), _first_operand),
    ops.BATCH_NORM_INFERENCE: batch_norm.inference,
    ops.BATCH_NORM_TRAINING: batch_norm.training,
    ops.BATCH_NORM_GRAD: batch_norm.grad,
    ops.BITCAST_CONVERT: bitcasts.bitcast_convert,
    **complex_numbers.RULES,
    **contractions.RULES,
    ops.CUSTOM_CALL: custom_calls.custom_call,
    ops.CHOLESKY: linear_algebra.cholesky,
    ops.TRIANGULAR_SOLVE: linear_algebra.triangular_solve,
    ops.RNG_BIT_GENERATOR: random_bits.rng_bit_generator,
    ops.REDUCE: reductions.reduction,
    ops.REDUCE_WINDOW: reductions.reduction,
    ops.FFT: odd_ffts.odd_real_fft,
    ops.MAP: scalar_functions.map_,
    ops.SELECT_AND_SCATTER: select_and_scatter.select_and_scatter,
}


def expand(module: Module) -> Module:
    present = module.ops
    if ops.BITCAST in present:
        module = rewrite_module(module, bitcasts.resolve_layouts)
    if ops.RNG in present:
        module = expand_rng(module)
    module = rewrite_ops(module, (ops.CALL, ops.FUSION), calls_to_conditionals())
    return Expander(_RULES).run(module)
