"""What one line became, kept so that lines of the same form need neither a handler nor checks."""

from __future__ import annotations

from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import Shape
from hlow.readers.stablehlo.tree import Form

# How the names start of the ops that become several nodes, and look at nothing but their operands' types.
_SPELT_OUT = ("broadcast_in_dim", "call", "chlo.", "clamp", "constant", "select")


class Example(NamedTuple):
    """A place counts through the operands, and then through the nodes that the steps have made."""

    shapes: list[Shape]  # of the operands
    steps: list[tuple[Node, list[int] | None]]  # a node to copy, and its operands' places; None for all
    results: list[int]


def example_of(
    form: Form, operands: list[Node], fresh: list[Node], results: list[Node], has_open_sizes: bool
) -> Example | None:
    """None if other operands of the same shapes might give other nodes."""
    shapes = [operand.shape for operand in operands]
    if len(fresh) == 1 and fresh == results and list(fresh[0].operands) == operands:
        # With open sizes, any other op may depend on its operands' values too.
        is_plain = not has_open_sizes or ops.ELEMENTWISE in fresh[0].op.traits
        return Example(shapes, [(fresh[0], None)], [len(operands)]) if is_plain else None
    if has_open_sizes or not form.name.startswith(_SPELT_OUT):
        return None
    places = {node: place for place, node in enumerate([*operands, *fresh])}
    reached = {*results, *fresh, *(x for node in fresh for x in node.operands)}
    # An operand that is given twice has no one place, and one that is not read may have lent its value.
    if len(places) < len(operands) + len(fresh) or reached != places.keys():
        return None
    steps: list[tuple[Node, list[int] | None]] = [(x, [places[y] for y in x.operands]) for x in fresh]
    return Example(shapes, steps, [places[node] for node in results])
