"""Constant folding, of what is small and quick and gives the bits that compiled code would give."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.hlo import build, dtypes, ops, orders
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import rewrite_ops, weight_of, with_arrays
from hlow.hlo.weight_store import Store
from hlow.hlo.weights import LEAST_BYTES, Weight, snapshot
from hlow.passes.unpacking import unpack_where_read
from hlow.reference import evaluate_node

Array = NDArray[Any]

# The most elements that folding makes out of fewer, and the most that it reads or writes at all.
GROWTH_LIMIT = 64
SIZE_LIMIT = 1 << 14

_REARRANGING = {ops.RESHAPE, ops.TRANSPOSE, ops.REVERSE, ops.SLICE, ops.PAD, ops.CONCATENATE}
_INDEXING = {ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE, ops.GATHER}
_LOOK_UPS = {ops.DYNAMIC_SLICE, ops.GATHER}  # They read a little of their first operand.
# Sums of floats are left alone: compiled code may order them differently.
_SUMS = {ops.REDUCE, ops.DOT}
_FIELD_OPS = {ops.AND, ops.SHIFT_LEFT, ops.SHIFT_RIGHT_LOGICAL, ops.SHIFT_RIGHT_ARITHMETIC}
_DECODING = {*_FIELD_OPS, ops.GATHER, ops.CONVERT}
SPLATS = frozenset({ops.CONSTANT, ops.BROADCAST})  # the ops that may have a `splat_value`
LITERALS = SPLATS | {ops.IOTA}
FOLDABLE = frozenset({*ops.MAYBE_ELEMENTWISE, *_REARRANGING, *_INDEXING, *_SUMS})


def splat_value(node: Node) -> Array | None:
    """The scalar that fills `node`, if it is a constant of one element or a broadcast of one."""
    if node.op is ops.BROADCAST:
        node = node.operands[0]
    if node.op is not ops.CONSTANT:
        return None
    value = node.attrs["value"]
    if not isinstance(value, np.ndarray) or value.size != 1:
        return None
    return value.reshape(()) if node.rank else value


def is_literal(node: Node) -> bool:
    """Whether the node is an iota, a known constant or a broadcast of one."""
    source = node.operands[0] if node.op is ops.BROADCAST else node
    return source.op is ops.IOTA or (source.op is ops.CONSTANT and source.attrs["value"] is not None)


def rearranged_constant(node: Node) -> Node | None:
    """The constant whose elements the node has."""
    while node.op in (ops.TRANSPOSE, ops.RESHAPE, ops.REVERSE, ops.CONVERT):
        node = node.operands[0]
    return node if node.op is ops.CONSTANT and is_literal(node) else None


def fold(node: Node) -> Node | None:
    """op(constants) -> constant"""
    for operand in node.operands:
        if operand.op not in LITERALS or not is_literal(operand):
            return None
    if node.is_tuple or not is_exact(node):
        return None
    stored, largest = 0, node.array.size
    for operand in node.operands:
        size = operand.array.size
        stored += size if operand.op is ops.CONSTANT else 0
        largest = max(largest, size)
    if node.op in _SUMS:
        limit = GROWTH_LIMIT
    else:
        is_view = node.op is ops.RESHAPE or node.op is ops.SLICE
        limit = max(GROWTH_LIMIT, stored if is_view else min(stored, SIZE_LIMIT))
    return _evaluated(node) if largest <= limit and not _decodes_a_weight(node) else None


def fold_rearrangements(module: Module) -> Module:
    """Pad, reshape and transpose constants of any size at compile time, as packing their weights asks."""

    def rule(node: Node) -> Node | None:
        if node.op is ops.PACK and rearranged_constant(node.operands[0]):
            # What is left moves nothing. It keeps the views that read it from being folded too.
            return build.pack(_evaluated(node), range(node.rank))
        if node.op is ops.PACK or node.operands[0].op is not ops.CONSTANT:
            return None
        if not all(x.op is ops.CONSTANT and is_literal(x) for x in node.operands):
            return None
        stored = sum(operand.array.size for operand in node.operands)
        return _evaluated(node) if node.array.size <= 2 * stored + SIZE_LIMIT else None

    module = rewrite_ops(module, (ops.PACK, *_REARRANGING), rule)
    if not any(map(weight_of, module.nodes_of([ops.CONSTANT]))):
        return module
    return with_arrays(unpack_where_read(_gather_from_other_layouts(module)))


def _gather_from_other_layouts(module: Module) -> Module:
    """A table that a matmul reads too, as with a tied embedding, is stored only as the matmul wants it."""
    wanted: dict[Store, list[orders.Order]] = {}
    for node in module.nodes:
        for operand in node.operands[node.op in _LOOK_UPS :]:
            if weight := weight_of(operand):
                wanted.setdefault(weight.store, []).append(weight.order)

    def rule(node: Node) -> Node | None:
        if not (table := weight_of(node.operands[0])):
            return None
        others = wanted.get(table.store, [table.order])
        if table.order in others or table.order != orders.original(table.size):
            return None
        order = others[0]
        stored = build.constant(replace(table, order=order, shape=tuple(orders.counts(order))))
        restored = build.transpose(build.pack(stored, range(stored.rank)), orders.by_falling_step(order))
        return node.with_operands([build.reshape(restored, table.shape), *node.operands[1:]])

    return rewrite_ops(module, _LOOK_UPS, rule)


def _decodes_a_weight(node: Node) -> bool:
    """Whether it starts a dequantisation, whose result would take more room than the codes and scales do."""
    if node.op not in _DECODING:
        return False
    weights = [x for x in node.operands if x.op is ops.CONSTANT and x.array.nbytes >= LEAST_BYTES]
    if node.op in _FIELD_OPS:
        return any(x.dtype.is_integer for x in weights)
    if node.op is ops.GATHER:  # The codes may be places in a table.
        return node.operands[1] in weights and node.operands[1].dtype.bits < node.dtype.bits
    is_wider = (x.dtype is not dtypes.PRED and x.dtype.bits < min(node.dtype.bits, 32) for x in weights)
    return any(is_wider)


def is_exact(node: Node) -> bool:
    op = node.op
    if op in _SUMS:
        plain = all(len(reducer.nodes) == 3 and reducer.root.op in FOLDABLE for reducer in node.called)
        return plain and node.dtype.kind not in ("float", "complex")
    if ops.APPROXIMATE in op.traits:
        return node.dtype.is_integer
    # Complex products, quotients, roots and magnitudes take several roundings.
    rounds_often = op in (ops.MULTIPLY, ops.DIVIDE, ops.SQRT, ops.ABS, ops.SIGN)
    return not (rounds_often and node.operands[0].dtype.is_complex)


def _evaluated(node: Node) -> Node:
    value = _value(node)
    return build.constant(value if isinstance(value, Weight) else np.asarray(value, order="C"), node.dtype)


def _value(node: Node) -> Any:
    operands = [x.attrs["value"] if x.op is ops.CONSTANT else _value(x) for x in node.operands]
    if not (weights := [x for x in operands if isinstance(x, Weight)]):
        return evaluate_node(node, operands)
    if node.op is ops.RESHAPE:
        return weights[0].reshape(node.dims)
    if node.op in (ops.TRANSPOSE, ops.PACK):
        return weights[0].transpose(node.attrs["dimensions"])
    return snapshot(evaluate_node(node, list(map(np.asarray, operands))), weights[0].is_shared)
