"""Computes at compile time what shrinks a constant, however large that is.

    reduce(convert(s8 weights))  ->  the column sums that take a zero point out of an integer matmul
    convert(f32 weights)         ->  the bf16 weights of a program under autocast

`fold` leaves large constants alone, since a result may take more room than they do. These take less.
"""

from __future__ import annotations

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.rewrite import rewrite_ops, weight_of
from hlow.hlo.weights import snapshot
from hlow.passes.fold import Array, is_exact, is_literal, rearranged_constant
from hlow.reference import evaluate_node

_STEPS = {*ops.MAYBE_ELEMENTWISE, ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.REVERSE}
_MOST_STEPS = 8  # between a reduction and its constants; this bounds the search
_MOST_ELEMENTS = 1 << 27  # Each step is held whole, and may be eight times as wide as the weights.


def _is_known(x: Node, steps: int = _MOST_STEPS) -> bool:
    if x.op is ops.CONSTANT:
        return is_literal(x)
    if not steps or x.op not in _STEPS or x.is_tuple or not is_exact(x):
        return False
    return all(_is_known(each, steps - 1) for each in x.operands)


def _shrinks_constants(node: Node) -> bool:
    if node.op is ops.CONVERT:
        source = rearranged_constant(node)
        is_rounding = node.dtype.is_narrow_float and node.operands[0].dtype.is_float
        return bool(source and is_rounding and node.dtype.bits < source.dtype.bits)
    if node.op is not ops.REDUCE or node.is_tuple or not is_exact(node):
        return False
    if not all(map(_is_known, node.operands)):
        return False
    # A reduction of a broadcast may read far more than is stored.
    stored = max(x.array.size for x in post_order(node.operands) if x.op is ops.CONSTANT)
    return node.operands[0].array.size <= min(stored, _MOST_ELEMENTS)


def _computed(node: Node) -> Node:
    steps = list(post_order([node]))
    values: dict[Node, Array] = {}
    for step in steps:
        operands = [values[x] for x in step.operands]
        values[step] = np.asarray(step.value if step.op is ops.CONSTANT else evaluate_node(step, operands))
    is_shared = any(weight.is_shared for weight in map(weight_of, steps) if weight)
    return build.constant(snapshot(np.asarray(values[node], order="C"), is_shared), node.dtype)


def precompute(module: Module) -> Module:
    def rule(node: Node) -> Node | None:
        return _computed(node) if _shrinks_constants(node) else None

    return rewrite_ops(module, (ops.CONVERT, ops.REDUCE), rule)
