"""Arrays that are zero in all but a few places, and how to add one to a table without forming it.

The sums keep their order, so `table + (a + b)` does not become `(table + a) + b`: a large total would swallow
small terms. Instead the table lends its own places to work out `a + b` in, and then gets its values back.

Nothing here minds the sign of a zero. That is right for a table that holds no -0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.ir import Node
from hlow.passes.loops.closures import counted_loop
from hlow.passes.sparse.places import Place

_LENDING_COST = 4  # passes over the places: to read, clear, read again and restore


class Patch(NamedTuple):
    """The values, added into zeros at the place."""

    place: Place
    values: Node


class Sum(NamedTuple):
    """The terms, added from first to last. With `trips`, again for each row of their arrays."""

    terms: tuple[Term, ...]
    trips: int | None = None


Term = Patch | Sum


def patches(term: Term) -> list[Patch]:
    return [term] if isinstance(term, Patch) else [patch for each in term.terms for patch in patches(each)]


def mapped(term: Term, change: Callable[[Patch], Patch]) -> Term:
    if isinstance(term, Patch):
        return change(term)
    return term._replace(terms=tuple(mapped(each, change) for each in term.terms))


def arrays_of(term: Term) -> list[Node]:
    """All that it is made from."""
    return [array for place, values in patches(term) for array in (*place.arrays, values)]


def with_arrays(term: Term, arrays: Iterator[Node]) -> Term:
    return mapped(term, lambda patch: Patch(patch.place.with_arrays(arrays), next(arrays)))


def _adds_once(term: Term) -> bool:
    """Whether adding it straight into a table gives the same sums."""
    return not patches(term)[0].values.dtype.is_float or isinstance(term, Patch) and term.place.is_unique


def cost_of(term: Term) -> int:
    """Of `added_to`."""
    own = sum(patch.place.cost for patch in patches(term))
    filling = own if isinstance(term, Patch) else sum(map(cost_of, term.terms))
    return filling if _adds_once(term) else filling + _LENDING_COST * own


def added_to(table: Node, term: Term) -> Node:
    if _adds_once(term):
        return _filled(table, term)
    places = [patch.place for patch in patches(term)]
    olds = [place.read(table) for place in places]
    for place, old in zip(places, olds):
        table = place.write(table, build.full_like(old, 0))
    table = _filled(table, term)
    totals = [build.make(ops.ADD, old, place.read(table)) for place, old in zip(places, olds)]
    for place, total in zip(places, totals):  # Where places overlap, they write the same.
        table = place.write(table, total)
    return table


def _filled(table: Node, term: Term) -> Node:
    """The term's values, in a table that is zero at its places."""
    if isinstance(term, Patch):
        return term.place.add(table, term.values)
    if term.trips is not None:
        return _replayed(table, term, term.trips)
    table = _filled(table, term.terms[0])
    for each in term.terms[1:]:
        table = added_to(table, each)
    return table


def _replayed(table: Node, term: Sum, trips: int) -> Node:
    stacks = arrays_of(term)

    def add_terms(trip: Node, carried: list[Node]) -> list[Node]:
        (total,), rows = carried, iter([build.row_at(stack, trip) for stack in stacks])
        for each in term.terms:
            total = added_to(total, with_arrays(each, rows))
        return [total]

    return counted_loop(trips, [table], add_terms, stacks)[0]
