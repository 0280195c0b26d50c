"""Chooses the order in which exchanges are posted. As effects, they keep it through every later step.

Messages match by their order, and the devices of one job may have different processors, and so different
kernels and plans. That is why it is decided here, from the program alone.

What has been computed, such as a gradient, leaves as early as it can. What comes almost straight from the
arguments, such as a weight, leaves only when it is about to be needed.
"""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.exchanges import is_exchange
from hlow.hlo.ir import Node

_REAL_WORK = (ops.DOT, ops.CONVOLUTION, ops.REDUCE, ops.WHILE, ops.CONDITIONAL, ops.CALL)


def ordered_effects(nodes: list[Node]) -> list[Node]:
    """Operands come first among the nodes. Effects other than exchanges keep their order there."""
    own_effects = [node for node in nodes if node.has_effect and not is_exchange(node)]
    previous = dict(zip(own_effects[1:], own_effects))
    time: dict[Node, int] = {}  # the length of the longest chain up to it
    computed = set(own_effects)
    for node in nodes:
        inputs = [*node.operands, *([previous[node]] if node in previous else [])]
        time[node] = 1 + max(map(time.__getitem__, inputs), default=0)
        if node.op in _REAL_WORK or not computed.isdisjoint(inputs):
            computed.add(node)
    needed_at: dict[Node, int] = {}
    for node in reversed(nodes):
        if node not in computed and node in needed_at:
            time[node] = needed_at[node] - 1
        for operand in node.operands:
            needed_at[operand] = min(needed_at.get(operand, time[node]), time[node])
    return sorted((node for node in nodes if node.has_effect), key=time.__getitem__)
