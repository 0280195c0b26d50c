"""A loop for the rules whose number of steps depends on values or sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.hlo import build, ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Node


def _terms(state: Node) -> list[Term]:
    return list(map(Term, build.elements(state)))


def repeat_while(
    goes_on: Callable[..., Term], step: Callable[..., Sequence[Term]], start: Sequence[Term]
) -> list[Term]:
    """Both functions take all the values, and may use no other. `step` gives the first few anew."""

    def trip(state: Node) -> Node:
        old = _terms(state)
        new = step(*old)
        return build.tuple_(x.node for x in (*new, *old[len(new) :]))

    state = build.tuple_(x.node for x in start)
    condition = build.computation("goes_on", [state.shape], lambda state: goes_on(*_terms(state)).node)
    body = build.computation("step", [state.shape], trip)
    return _terms(build.make(ops.WHILE, state, condition=condition, body=body))
