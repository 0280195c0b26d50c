"""Moves a transpose up through a reduction over devices, to a dot that can write its result in that order.

    transpose(all-reduce(dot(a, b)))    ->    all-reduce(transpose(dot(a, b)))

The gradient of a weight has this form. Left as it is, the optimiser's update would read it across the rows.
"""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Node
from hlow.passes.fusion.replacing import replace_nodes


def transpose_before_sending(computation: Computation) -> Computation:
    dots: dict[Node, list[Node]] = {}  # by the transpose
    for total in computation.nodes_of([ops.ALL_REDUCE, ops.REDUCE_SCATTER]):
        dot, users = total.operands[0], computation.users
        is_of_a_dot = dot.op is ops.DOT and users[dot] == [total] and total is not computation.root
        if is_of_a_dot and [user.op for user in users[total]] == [ops.TRANSPOSE]:
            dots[users[total][0]] = [dot]

    def swapped(transpose: Node, dot: list[Node]) -> Node:
        total, order = transpose.operands[0], transpose.attrs["dimensions"]
        if total.op is ops.REDUCE_SCATTER:
            total = total.with_attrs(dimension=order.index(total.attrs["dimension"]))
        return build.make(total.op, build.transpose(dot[0], order), shape=transpose.shape, **total.attrs)

    return replace_nodes(computation, dots, swapped)
