"""Plain sums and products of narrow floats accumulate in f32, and complex sums are two real ones."""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.combiners import plain_ops
from hlow.hlo.expression import Expr
from hlow.hlo.ir import Node, Op
from hlow.hlo.rewrite import Rule
from hlow.passes.expand.complex_numbers import join, split


def _reduce_with(node: Node, op: Op, x: Node, initial: Node) -> Node:
    return build.make(node.op, x, initial, **{**node.attrs, "to_apply": build.combiner(op, x.dtype)})


def _reduction(node: Node) -> Node | None:
    found = None if node.is_tuple else plain_ops(node.attrs["to_apply"])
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
