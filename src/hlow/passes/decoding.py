"""Finds the ops that decode a contraction's factor from narrower weights: a dequantisation, however spelled.

It is known by what it does. A few cheap ops on each element give far more bytes than they read. Storing that
would undo what the weights were narrowed for, so these ops stay in the contraction's own loops.
"""

from __future__ import annotations

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.iteration import CONTRACTIONS, is_pointwise, rough_cost
from hlow.hlo.rewrite import rewrite_ops

WIDENED_BYTES = 1 << 16  # So little stays in the cache even when wide, and is then best decoded once.
_MOST_NODES = 96
_MOST_COST = 24  # instructions for each vector of the factor
_COSTLIEST_OP = 4  # a division, or a look-up
_MOST_BYTES = 0.7  # of the wide factor's, that it may be made from
_SHIFTS = (ops.SHIFT_LEFT, ops.SHIFT_RIGHT_LOGICAL, ops.SHIFT_RIGHT_ARITHMETIC)


def _is_cheap(node: Node) -> bool:
    return is_pointwise(node) and rough_cost(node) <= _COSTLIEST_OP


def _reads_part(node: Node) -> bool:
    """As of a stack of layers or experts, or of a table."""
    return node.op in (ops.SLICE, ops.DYNAMIC_SLICE, ops.GATHER) and not _is_cheap(node.operands[0])


def decoder_of(contraction: Node, factor: Node) -> frozenset[Node]:
    """Empty unless the factor is large, and decoded."""
    size = factor.array.size
    if size * contraction.dtype.itemsize <= WIDENED_BYTES or not _is_cheap(factor):
        return frozenset()
    nodes, own, nbytes = [factor], set(), 0
    seen = {factor}
    for node in nodes:
        if len(nodes) > _MOST_NODES:
            return frozenset()
        if not _is_cheap(node):
            nbytes += node.array.nbytes
            continue
        own.add(node)
        if reads_part := _reads_part(node):
            nbytes += min(node.array.nbytes, node.operands[0].array.nbytes)
        for operand in node.operands[reads_part:]:
            if operand not in seen:
                seen.add(operand)
                nodes.append(operand)
    # Under a bit for each element is no code, but something that repeats, such as a mask or an outer product.
    if not size / 8 <= nbytes <= _MOST_BYTES * size * factor.dtype.itemsize:
        return frozenset()
    cost = sum(rough_cost(node) * min(node.array.size / size, 1) for node in own)
    has_codes = any(x.dtype.is_integer or x.dtype.is_narrow_float for x in nodes if 32 * x.array.size >= size)
    return frozenset(own if has_codes and cost <= _MOST_COST else ())


def decoders_in(nodes: list[Node]) -> set[Node]:
    contractions = (node for node in nodes if node.op in CONTRACTIONS)
    return set().union(*(decoder_of(node, x) for node in contractions for x in node.operands))


def count_shifts(module: Module) -> Module:
    """x >> broadcast([0, 4, 8]) -> x >> 4 * iota, so that each copy of an unrolled loop knows its amount."""

    def rule(node: Node) -> Node | None:
        if (spread := node.operands[1]).op is not ops.BROADCAST:
            return None
        amounts = spread.operands[0]
        values = amounts.attrs["value"] if amounts.op is ops.CONSTANT else None
        if not isinstance(values, np.ndarray) or values.ndim != 1 or node.dtype.bits < 8:
            return None
        numbers = values.astype(np.int64)
        if len(steps := np.unique(np.diff(numbers))) != 1:
            return None
        first, step = (build.full_like(node, x.astype(values.dtype)) for x in (numbers[0], steps[0]))
        places = build.iota(node.dims, spread.attrs["dimensions"][0], node.dtype)
        counted = build.make(ops.ADD, build.make(ops.MULTIPLY, places, step), first)
        return node.with_operands([node.operands[0], counted])

    return rewrite_ops(module, _SHIFTS, rule)
