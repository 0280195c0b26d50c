"""max(x, scatter-max(lowest, i, u)) -> scatter-max(x, i, u), and the like, where order changes no bit."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.combiners import plain_ops
from hlow.hlo.ir import Node, Op
from hlow.passes.simplify.arithmetic import number

CHOOSING = (ops.MAXIMUM, ops.MINIMUM, ops.OR)


def scattered_into(node: Node) -> Node | None:
    for x, scatter in node.operands, node.operands[::-1]:
        if _is_into_neutral(scatter, node.op):
            return scatter.with_operands([x, *scatter.operands[1:]])
    return None


def _is_into_neutral(node: Node, op: Op) -> bool:
    start = number(node.operands[0]) if node.op is ops.SCATTER and not node.is_tuple else None
    if start is None or plain_ops(node.attrs["to_apply"]) != [op]:
        return False
    lowest, highest = node.dtype.bounds
    return bool(start == {ops.MAXIMUM: lowest, ops.MINIMUM: highest, ops.OR: 0}[op])
