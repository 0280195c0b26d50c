"""Finds the sparse arrays: updates of zeros, followed through adds, selects, pads, branches and loops."""

from __future__ import annotations

from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.combiners import keeps_the_update, plain_ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.passes.loops.control import is_shared_call
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.simplify.arithmetic import number
from hlow.passes.sparse import control, terms
from hlow.passes.sparse.places import Window, place_of
from hlow.passes.sparse.terms import Patch, Sum, Term

SMALLEST = 128  # elements; a pass over fewer takes no longer than an update
_MOST_PATCHES = 16  # in one term, as each takes kernels of its own
_DENSE_PASSES = 2  # that a sparse array costs as written: one to fill it, and one to add it
# A pad is computed where it is read, with no memory of its own, so it must be small to be worth an update.
_PAD_SHARE, _SMALLEST_PADDED = 8, 4096
_FLOATS = (dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64)


class _Known(NamedTuple):
    """An array is `base`, or zeros if there is none, with the terms added to it in order."""

    base: Node | None
    terms: tuple[Term, ...] = ()


def is_candidate(node: Node) -> bool:
    is_large = not node.is_tuple and node.array.size >= SMALLEST
    return is_large and (node.dtype.is_integer or node.dtype in _FLOATS)


def starts_a_term(node: Node) -> bool:
    if node.op is ops.PAD:
        is_small = _PAD_SHARE * node.operands[0].array.size <= node.array.size >= _SMALLEST_PADDED
        if not (is_small and _adds_zeros(node) and is_candidate(node)):
            return False
        return _PAD_SHARE * _window_of(node).array.size <= node.array.size
    is_update = node.op in (ops.DYNAMIC_UPDATE_SLICE, ops.SCATTER) and is_candidate(node)
    return is_update and number(node.operands[0]) == 0


def _adds_zeros(pad: Node) -> bool:
    return number(pad.operands[1]) == 0 and all(min(edge) >= 0 for edge in pad.attrs["padding"])


def _only_surrounds(pad: Node) -> bool:
    return _adds_zeros(pad) and not any(edge.interior for edge in pad.attrs["padding"])


def _window_of(pad: Node) -> Node:
    """What lies within its edges. The gradient of a strided slice has zeros in there too."""
    x, fill = pad.operands
    return build.pad(x, fill, [Padding(0, 0, edge.interior) for edge in pad.attrs["padding"]])


def place_in_state(node: Node) -> int | None:
    is_variable = node.op is ops.GET_TUPLE_ELEMENT and node.operands[0].op is ops.PARAMETER
    return node.attrs["index"] if is_variable else None


def _negated(term: Term) -> Term:
    return terms.mapped(term, lambda patch: patch._replace(values=build.make(ops.NEGATE, patch.values)))


def _masked(term: Term, condition: Node) -> Term:
    def mask(patch: Patch) -> Patch:
        kept = build.select(patch.place.read(condition), patch.values, build.full_like(patch.values, 0))
        return patch._replace(values=kept)

    return terms.mapped(term, mask)


def _padded(term: Term, pad: Node) -> Term | None:
    if not _only_surrounds(pad):
        return None
    places = [patch.place.padded(pad.operands[0].dims, pad.attrs["padding"]) for patch in terms.patches(term)]
    moved = filter(None, places)
    return terms.mapped(term, lambda patch: patch._replace(place=next(moved))) if all(places) else None


class SparseArrays:
    """Facts are about a module's `old` nodes. Terms are written in the new ones that a pass makes of them."""

    def __init__(self) -> None:
        self._known: dict[Node, _Known] = {}
        self._exported: dict[Node, control.Terms] = {}

    def learn(self, old: Node, node: Node) -> None:
        """Operands must come first."""
        if is_candidate(old) and (known := self._as_known(old, node)):
            self._known[old] = known

    def term(self, old: Node) -> Term | None:
        """If the array is sparse enough to gain by it."""
        base, parts = self._known.get(old) or (old, ())
        if base or not parts:
            return None
        term = parts[0] if len(parts) == 1 else Sum(parts)
        is_cheap = terms.cost_of(term) <= _DENSE_PASSES * old.array.size
        return term if is_cheap and len(terms.patches(term)) <= _MOST_PATCHES else None

    def _is_zero(self, old: Node) -> bool:
        return number(old) == 0

    def _as_known(self, old: Node, node: Node) -> _Known | None:
        if old.op is ops.ADD and (pair := self.table_and_term(old)):
            table, _, term = pair
            known = self._known.get(table) or _Known(None if self._is_zero(table) else table)
            is_long = len(known.terms) >= _MOST_PATCHES
            return _Known(table, (term,)) if is_long else known._replace(terms=(*known.terms, term))
        own = self._as_term(old, node)
        return own and _Known(None, (own,))

    def _as_term(self, old: Node, node: Node) -> Term | None:
        if old in self._exported:
            return self._exported[old][0]
        if old.op is ops.GET_TUPLE_ELEMENT:
            return self._exported.get(old.operands[0], {}).get(old.attrs["index"])
        if old.op is ops.SELECT:
            return self._selected(
                old, build.broadcast(node.operands[0], old.dims, range(node.operands[0].rank))
            )
        if old.op in (ops.NEGATE, ops.PAD) and (term := self.term(old.operands[0])):
            return _negated(term) if old.op is ops.NEGATE else _padded(term, old)
        if not starts_a_term(old):
            return None
        if old.op is ops.PAD:
            starts = tuple(build.constant(edge.low, dtypes.S64) for edge in old.attrs["padding"])
            values = _window_of(node)
            return Patch(Window(starts, values.dims), values)
        place = place_of(node)
        if not place or old.op is ops.DYNAMIC_UPDATE_SLICE:
            return place and Patch(place, node.operands[1])
        combiner = old.attrs["to_apply"]
        is_like_adding = plain_ops(combiner) == [ops.ADD] or place.is_unique and keeps_the_update(combiner)
        return Patch(place, node.operands[2]) if is_like_adding else None

    def _selected(self, old: Node, condition: Node) -> Term | None:
        parts = []
        for side, holds in zip(old.operands[1:], (condition, build.make(ops.NOT, condition))):
            if term := self.term(side):
                parts.append(_masked(term, holds))
            elif not self._is_zero(side):
                return None
        return Sum(tuple(parts)) if len(parts) > 1 else parts[0] if parts else None

    def table_and_term(self, old: Node) -> tuple[Node, Node, Term] | None:
        """Of a sum: one operand, the other, and the term that the other is. That is the smaller one."""
        x, y = old.operands
        first, second = self.term(x), self.term(y)
        if first and (not second or terms.cost_of(first) < terms.cost_of(second)):
            return y, x, first
        return (x, y, second) if second else None

    def widened_conditional(self, old: Node, node: Node) -> Node:
        """With further results, which its sparse ones are made from."""
        roots = [branch.root for branch in old.called]
        if is_shared_call(old) or any(root.is_tuple and root.op is not ops.TUPLE for root in roots):
            return node
        sparse = {}
        for n, results in enumerate(zip(*map(build.elements, roots))):
            found = [self.term(result) for result in results]
            if any(found) and all(term or self._is_zero(x) for term, x in zip(found, results)):
                sparse[n] = found
        if sparse:
            node, self._exported[old] = control.out_of_branches(node, sparse)
        return node

    def widened_loop(self, old: Node, node: Node) -> Node:
        """With further results, from which the sparse sums that it makes from zero can be made again."""
        body = old.attrs["body"]
        if body.root.op is not ops.TUPLE:
            return node
        sums = {}
        for n, (start, result) in enumerate(zip(build.elements(old.operands[0]), body.root.operands)):
            base, parts = self._known.get(result) or (None, ())
            if base and place_in_state(base) == n and self._is_zero(start):
                sums[n] = Sum(parts)
        trips = OpenLoop(old).trip_count() if sums else None
        if not trips:
            return node
        sizes = [leaf.size for leaf in leaves(old.shape)]
        sums = {
            n: term for n, term in sums.items() if trips * terms.cost_of(term) <= _DENSE_PASSES * sizes[n]
        }
        if sums:
            node, self._exported[old] = control.out_of_loop(node, sums, trips)
        return node
