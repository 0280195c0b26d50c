"""A select between two updates of one array touches only the places where they differ.

    select(p, update(x, u, i), x) -> update(y, select(p[i], y[i], x[i]), i), where y = update(x, u, i)

So an update is made and then undone, and whatever reads `y` still finds it. `vmap` makes such selects of
every `cond` and `while`.
"""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.ir import Node
from hlow.passes.sparse.places import Place, place_of

_MOST_UPDATES = 32
_UNDOING_COST = 3  # passes over the places: to read the old values and the new, and to write


def _history(x: Node) -> dict[Node, Place | None]:
    """The array and those that it is an update of, latest first, each with the place that changed."""
    history = {x: place_of(x)}
    while history[x] and len(history) <= _MOST_UPDATES:
        x = x.operands[0]
        history[x] = place_of(x)
    return history


def _since(ancestor: Node, history: dict[Node, Place | None]) -> list[tuple[Node, Place]]:
    steps = list(history.items())[: list(history).index(ancestor)]
    return [(update, place) for update, place in steps if place]


def select_in_place(node: Node) -> Node | None:
    condition, if_true, if_false = node.operands
    first, second = _history(if_true), _history(if_false)
    common = next((x for x in first if x in second), None)
    if common is None:
        return None
    made, replayed = _since(common, first), _since(common, second)
    condition = build.broadcast(condition, node.dims, range(condition.rank))
    table = if_true
    if len(replayed) > len(made):
        made, replayed, table, condition = replayed, made, if_false, build.make(ops.NOT, condition)
    if _UNDOING_COST * sum(place.cost for _, place in made + replayed) > node.array.size:
        return None
    for update, place in made:
        kept = build.select(place.read(condition), place.read(table), place.read(update.operands[0]))
        table = place.write(table, kept)
    for update, place in reversed(replayed):
        updated = update.with_operands([table, *update.operands[1:]])
        kept = build.select(place.read(condition), place.read(table), place.read(updated))
        table = place.write(updated, kept)
    return table
