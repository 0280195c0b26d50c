"""A loop for the rules whose number of steps depends on values or sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.hlo import build, ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Node
from hlow.readers.aten.arrays import reduce


def _terms(state: Node) -> list[Term]:
    return list(map(Term, build.elements(state)))


def _any(x: Term) -> Node:
    return reduce(ops.OR, x, range(len(x.dims))).node


def repeat_while(
    goes_on: Callable[..., Term], step: Callable[..., Sequence[Term]], start: Sequence[Term]
) -> list[Term]:
    """Until no element of `goes_on` is true. `step` gives the first few values anew.

    Both functions take all the values, and may use no other.
    """

    def trip(state: Node) -> Node:
        old = _terms(state)
        new = step(*old)
        return build.tuple_(x.node for x in (*new, *old[len(new) :]))

    state = build.tuple_(x.node for x in start)
    condition = build.computation("goes_on", [state.shape], lambda state: _any(goes_on(*_terms(state))))
    body = build.computation("step", [state.shape], trip)
    return _terms(build.make(ops.WHILE, state, condition=condition, body=body))
