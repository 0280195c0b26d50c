"""Makes reductions accurate, and free to reorder.

Narrow floats accumulate in f32, a complex sum is two real ones, and argmax tells NaNs apart by their index.
"""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.choices import with_nans_by_index
from hlow.hlo.combiners import can_reorder, plain_ops
from hlow.hlo.expression import Expr
from hlow.hlo.ir import Node, Op
from hlow.hlo.rewrite import Rule
from hlow.passes.expand.complex_numbers import join, split


def _reduce_with(node: Node, op: Op, x: Node, initial: Node) -> Node:
    return build.make(node.op, x, initial, **{**node.attrs, "to_apply": build.combiner(op, x.dtype)})


def _one_by_one(node: Node, found: list[Op]) -> Node | None:
    """Several independent totals, where one needs a rule that is written for a single total."""
    inputs, initial = node.operands[: len(found)], node.operands[len(found) :]
    if can_reorder(node) and not any(x.dtype.is_narrow_float or x.dtype.is_complex for x in inputs):
        return None
    return build.tuple_(_reduce_with(node, *each) for each in zip(found, inputs, initial))


def _counts_up(indices: Node) -> bool:
    while indices.op in (ops.BROADCAST, ops.RESHAPE, ops.CONVERT, ops.COPY):
        indices = indices.operands[0]
    return indices.op is ops.IOTA


def _arg_extreme(node: Node) -> Node | None:
    orderless = (
        len(node.operands) == 4
        and _counts_up(node.operands[1])
        and with_nans_by_index(node.attrs["to_apply"])
    )
    return build.make(node.op, *node.operands, **{**node.attrs, "to_apply": orderless}) if orderless else None


def _reduction(node: Node) -> Node | None:
    found = plain_ops(node.attrs["to_apply"])
    if node.is_tuple:
        return _one_by_one(node, found) if found else _arg_extreme(node)
    if not found:
        return None
    (op,) = found
    if node.dtype.is_narrow_float and op in (ops.ADD, ops.MULTIPLY):
        wide = [build.convert(operand, dtypes.F32) for operand in node.operands]
        return build.convert(_reduce_with(node, op, *wide), node.dtype)
    if node.dtype.is_complex and op is ops.ADD:
        parts = zip(*map(split, node.operands))
        return join(*(Expr(_reduce_with(node, op, x.node, initial.node)) for x, initial in parts))
    return None


RULES: dict[Op, Rule] = {ops.REDUCE: _reduction, ops.REDUCE_WINDOW: _reduction}
