"""What one line became, kept so that lines of the same form need neither a handler nor checks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.rewrite import images
from hlow.hlo.shapes import Shape
from hlow.readers.stablehlo.tree import Form

# How the names start of the ops that become several nodes, and look at nothing but their operands' types.
_SPELT_OUT = ("broadcast_in_dim", "call", "chlo.", "clamp", "constant", "select")


# A third of JAX's lines spell the same constants and broadcasts again, which need no nodes of their own.
_FILLERS = (ops.CONSTANT, ops.BROADCAST)


class Step(NamedTuple):
    """A place counts through the line's operands, and then through the nodes that earlier steps made."""

    model: Node
    places: tuple[int, ...]  # of its operands
    is_filler: bool


class Example(NamedTuple):
    shapes: list[Shape]  # of the operands
    steps: list[Step]
    results: list[int]  # places
    is_plain: bool  # It is one node, on the line's operands, and no filler.


def _step(model: Node, places: Iterable[int]) -> Step:
    is_elided = model.op is ops.CONSTANT and model.attrs["value"] is None
    return Step(model, tuple(places), model.op in _FILLERS and not is_elided)


def example_of(
    form: Form, operands: list[Node], fresh: list[Node], results: list[Node], has_open_sizes: bool
) -> Example | None:
    """None if other operands of the same shapes might give other nodes."""
    shapes = [operand.shape for operand in operands]
    if len(fresh) == 1 and fresh == results and list(fresh[0].operands) == operands:
        # With open sizes, any other op may depend on its operands' values too.
        if has_open_sizes and ops.ELEMENTWISE not in fresh[0].op.traits:
            return None
        step = _step(fresh[0], range(len(operands)))
        return Example(shapes, [step], [len(operands)], is_plain=not step.is_filler)
    if has_open_sizes or not form.name.startswith(_SPELT_OUT):
        return None
    places = {node: place for place, node in enumerate([*operands, *fresh])}
    reached = {*results, *fresh, *(x for node in fresh for x in node.operands)}
    # An operand that is given twice has no one place, and one that is not read may have lent its value.
    if len(places) < len(operands) + len(fresh) or reached != places.keys():
        return None
    steps = [_step(node, images(node.operands, places)) for node in fresh]
    return Example(shapes, steps, [places[node] for node in results], is_plain=False)
