"""An opt-barrier keeps what follows it apart from equal work before it, and later than all its operands.

That is how a checkpoint's recomputation survives. But its operands are stored, so views move out of it.
"""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.ir import Node
from hlow.passes.simplify.registry import rewrite

_WHOLE_VIEWS = (ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE)


def held_by_barrier(x: Node) -> Node:
    """The value that x is, before any barrier."""
    while x.op is ops.GET_TUPLE_ELEMENT and x.operands[0].op is ops.OPT_BARRIER:
        held = x.operands[0].operands[0]
        if held.op is not ops.TUPLE:
            break
        x = held.operands[x.attrs["index"]]
    return x


def _is_given(x: Node) -> bool:
    while x.op is ops.GET_TUPLE_ELEMENT:
        x = x.operands[0]
    return x.op is ops.PARAMETER


def _is_view(x: Node) -> bool:
    """Holding the whole in place of a slice would keep it alive, unless it is alive anyway."""
    return x.op in _WHOLE_VIEWS or x.op in (ops.SLICE, ops.DYNAMIC_SLICE) and _is_given(x.operands[0])


@rewrite(ops.OPT_BARRIER)
def hold_only_what_is_stored(node: Node) -> Node | None:
    """barrier(view(x), constant, y) -> (view(x'), constant, y'), where (x', y') = barrier(x, y)"""
    (held,) = node.operands
    bases: dict[Node, None] = {}

    def find_bases(x: Node) -> None:
        if x.op is ops.TUPLE:
            for element in x.operands:
                find_bases(element)
        elif _is_view(x):
            find_bases(x.operands[0])
        elif x.op not in (ops.CONSTANT, ops.IOTA):
            bases[x] = None

    find_bases(held)
    if list(bases) == (list(held.operands) if held.op is ops.TUPLE else [held]):
        return None
    if not bases:
        return held
    released = dict(zip(bases, build.elements(build.make(ops.OPT_BARRIER, build.tuple_(bases)))))

    def rebuilt(x: Node) -> Node:
        if x.op is ops.TUPLE:
            return build.tuple_(map(rebuilt, x.operands))
        if _is_view(x):
            return x.with_operands([rebuilt(x.operands[0]), *x.operands[1:]])
        return released.get(x, x)

    return rebuilt(held)
