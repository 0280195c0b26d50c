"""Loops and branches whose bodies are written in terms of the values around them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Node, post_order
from hlow.hlo.rewrite import copy_nodes
from hlow.hlo.shapes import ArrayShape, TupleShape


def index(value: int) -> Node:
    return build.constant(value, dtypes.S64)


def _captured(results: Sequence[Node], own: Collection[Node], inputs: Collection[Node]) -> list[Node]:
    """The inputs that the results read, and the variables of enclosing loops."""
    nodes = [*results, *(x for node in post_order(results, set(inputs)) for x in node.operands)]
    return [x for x in dict.fromkeys(nodes) if (x in inputs or x.op is ops.PARAMETER) and x not in own]


def closed(name: str, variables: Sequence[Node], root: Node) -> Computation:
    """The computation of the root, from one tuple of the variables."""
    state = build.parameter(0, TupleShape(tuple(x.shape for x in variables)))
    copies = dict(zip(variables, build.elements(state)))
    copy_nodes([root], copies)
    return Computation(name, [state], copies[root])


def counted_loop(
    trips: int,
    start: Sequence[Node],
    trip: Callable[[Node, list[Node]], list[Node]],
    inputs: Collection[Node],
) -> list[Node]:
    """The state after `state = trip(n, state)` for each n. All but the inputs is computed in the loop."""
    counter = build.parameter(0, ArrayShape(dtypes.S64))
    state = [build.parameter(0, x.shape) for x in start]
    updated = trip(counter, state)
    captured = _captured(updated, [counter, *state], inputs)
    variables = [counter, *state, *captured]
    following = build.tuple_([build.make(ops.ADD, counter, index(1)), *updated, *captured])
    loop = build.make(
        ops.WHILE,
        build.tuple_([index(0), *start, *captured]),
        condition=closed("more_trips", variables, build.compare("LT", counter, index(trips))),
        body=closed("trip", variables, following),
    )
    return build.elements(loop)[1 : 1 + len(start)]


def unless(holds: Node, values: list[Node], otherwise: list[Node], inputs: Collection[Node]) -> list[Node]:
    """The values, if the condition holds. Only if not are the others computed, from them and the inputs."""
    captured = list(dict.fromkeys([*values, *_captured(otherwise, (), {*inputs, *values})]))
    branches = (
        closed("keep", captured, build.tuple_(values)),
        closed("redo", captured, build.tuple_(otherwise)),
    )
    operand = build.tuple_(captured)
    return build.elements(build.make(ops.CONDITIONAL, holds, operand, operand, branches=branches))
