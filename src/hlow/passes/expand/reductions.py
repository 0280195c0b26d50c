"""Makes reductions accurate, and free to reorder.

Narrow floats accumulate in f32 and long running products in f64. A complex sum is two real ones.
"""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.combiners import can_reorder, cumulative_axis, plain_ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Node, Op
from hlow.passes.expand.complex_numbers import join, split
from hlow.passes.expand.extremes import orderless_extreme

_LONG_PRODUCT = 256  # terms; the error of a shorter chain is no more than that of a blocked sum


def _reduce_with(node: Node, op: Op, x: Node, initial: Node) -> Node:
    return build.make(node.op, x, initial, **node.attrs | {"to_apply": build.combiner(op, x.dtype)})


def _one_by_one(node: Node, found: list[Op]) -> Node | None:
    """Several independent totals, where one needs a rule that is written for a single total."""
    inputs, initial = node.operands[: len(found)], node.operands[len(found) :]
    if can_reorder(node) and not any(x.dtype.is_narrow_float or x.dtype.is_complex for x in inputs):
        return None
    return build.tuple_(_reduce_with(node, *each) for each in zip(found, inputs, initial))


def reduction(node: Node) -> Node | None:
    found = plain_ops(node.attrs["to_apply"])
    if node.is_tuple:
        return _one_by_one(node, found) if found else orderless_extreme(node)
    if not found:
        return None
    (op,) = found
    running = cumulative_axis(node)
    if running and op is ops.MULTIPLY and node.dtype is dtypes.F32 and node.dims[running[0]] > _LONG_PRODUCT:
        terms, one = build.convert(node.operands[0], dtypes.F64), build.constant(1, dtypes.F64)
        return build.convert(_reduce_with(node, op, terms, one), node.dtype)
    if node.dtype.is_narrow_float and op in (ops.ADD, ops.MULTIPLY):
        wide = [build.convert(operand, dtypes.F32) for operand in node.operands]
        return build.convert(_reduce_with(node, op, *wide), node.dtype)
    if node.dtype.is_complex and op is ops.ADD:
        parts = zip(*map(split, node.operands))
        return join(*(Term(_reduce_with(node, op, x.node, initial.node)) for x, initial in parts))
    return None
