"""Turns sums with nearly empty arrays, and selects between updates, into updates in place.

The gradient of a lookup is `table + update(zeros, g, i)`. As written it passes over the table three times,
which makes a loop of lookups quadratic. This pass knows such a *sparse* array as a `Term`, follows it through
adds, selects, pads, branches and loops, and adds only its places to the table.

The rest of the table would get +0, which changes -0 and nothing else. So either the table is proved to hold
none, or it is *settled*: once if it is outside a loop, and else by first trips that run as they were written.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.combiners import keeps_the_update, plain_ops
from hlow.hlo.ir import Computation, Module, Node, Op
from hlow.hlo.iteration import is_pointwise
from hlow.hlo.rewrite import relinked
from hlow.hlo.shapes import leaves
from hlow.passes.loops.control import is_shared_call
from hlow.passes.loops.dce import dce
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.simplify import simplify
from hlow.passes.simplify.arithmetic import number
from hlow.passes.sparse import control, terms
from hlow.passes.sparse.negative_zeros import NegativeZeros, Variable
from hlow.passes.sparse.places import Place, Window, are_apart, place_of
from hlow.passes.sparse.selects import select_in_place
from hlow.passes.sparse.terms import Patch, Sum, Term

_SMALLEST = 128  # elements; a pass over fewer takes no longer than an update
_MOST_PATCHES = 16  # in one term, as each takes kernels of its own
_DENSE_PASSES = 2  # that a sparse array costs as written: one to fill it, and one to add it
# A pad is computed where it is read, with no memory of its own, so it must be small to be worth an update.
_PAD_SHARE, _SMALLEST_PADDED = 8, 4096
_CHOOSING = (ops.MAXIMUM, ops.MINIMUM, ops.OR)
_FLOATS = (dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64)


class _Known(NamedTuple):
    """An array is `base`, or zeros if there is none, with the terms added to it in order."""

    base: Node | None
    terms: tuple[Term, ...] = ()


def _is_candidate(node: Node) -> bool:
    is_large = not node.is_tuple and node.array.size >= _SMALLEST
    return is_large and (node.dtype.is_integer or node.dtype in _FLOATS)


def _starts_a_term(node: Node) -> bool:
    if node.op is ops.PAD:
        is_small = _PAD_SHARE * node.operands[0].array.size <= node.array.size >= _SMALLEST_PADDED
        return is_small and _only_surrounds(node) and _is_candidate(node)
    is_update = node.op in (ops.DYNAMIC_UPDATE_SLICE, ops.SCATTER) and _is_candidate(node)
    return is_update and number(node.operands[0]) == 0


def _only_surrounds(pad: Node) -> bool:
    edges = pad.attrs["padding"]
    return number(pad.operands[1]) == 0 and all(min(edge) == edge.interior == 0 for edge in edges)


def _plus_zero(x: Node) -> Node:
    return build.make(ops.ADD, x, build.full_like(x, 0))


def _scattered_into(node: Node) -> Node | None:
    """max(x, scatter-max(lowest, i, u)) -> scatter-max(x, i, u), and the like, where order changes no bit."""
    for x, scatter in node.operands, node.operands[::-1]:
        if _is_into_neutral(scatter, node.op):
            return scatter.with_operands([x, *scatter.operands[1:]])
    return None


def _is_into_neutral(node: Node, op: Op) -> bool:
    start = number(node.operands[0]) if node.op is ops.SCATTER and not node.is_tuple else None
    if start is None or plain_ops(node.attrs["to_apply"]) != [op]:
        return False
    lowest, highest = node.dtype.bounds
    return bool(start == {ops.MAXIMUM: lowest, ops.MINIMUM: highest, ops.OR: 0}[op])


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


class _Rewriter:
    """Facts are about the module's own nodes. Terms are written in the new ones."""

    def __init__(self, module: Module, settled: Collection[Variable] = ()) -> None:
        self.negative_zeros, self.settled = NegativeZeros(module, settled), settled
        self.unsettled: set[Variable] = set()  # those that would gain from it
        self.has_gained = False
        self._new: dict[Node, Node] = {}
        self._known: dict[Node, _Known] = {}
        self._exported: dict[Node, control.Terms] = {}
        self._risky_places: dict[Node, list[Place]] = {}
        self._done: dict[Computation, Computation] = {}
        loops = [node for node in module.nodes if node.op is ops.WHILE]
        # Settling would run a loop's test once more, so it is only for loops without effects.
        self._bodies = {x.attrs["body"] for x in loops} - {x.attrs["body"] for x in loops if x.has_effect}
        for computation in module.computations:
            self._done[computation] = self._rewrite(computation)
        self.module = replace(module, entry=self._done[module.entry])

    def _rewrite(self, computation: Computation) -> Computation:
        self._computation, new, effects = computation, self._new, []
        for old in computation.nodes:
            operands = tuple([new[operand] for operand in old.operands])
            node = relinked(old if operands == old.operands else old.with_operands(operands), self._done)
            if old.op is ops.WHILE:
                node = self._loop(old, node)
            elif old.op is ops.CONDITIONAL:
                node = self._conditional(old, node)
            new[old] = node
            if old.has_effect:
                effects.append(node)
            if old in self._exported:
                parts = build.elements(node)[: len(build.elements(old))]
                new[old] = build.tuple_(parts) if old.is_tuple else parts[0]
            if not old.is_tuple and old.array.size >= _SMALLEST:
                if _is_candidate(old) and (known := self._learn(old, node)):
                    self._known[old] = known
                if (better := self._in_place(old, node)) is not None:
                    new[old], self.has_gained = build.labelled(better, old.name, old.metadata), True
        if new[computation.root] is computation.root and tuple(effects) == computation.effects:
            return computation
        return Computation(computation.name, computation.parameters, new[computation.root], effects)

    # What is sparse

    def _term(self, old: Node) -> Term | None:
        """If the array is sparse enough to gain by it."""
        base, parts = self._known.get(old) or (old, ())
        if base or not parts:
            return None
        term = parts[0] if len(parts) == 1 else Sum(parts)
        is_cheap = terms.cost_of(term) <= _DENSE_PASSES * old.array.size
        return term if is_cheap and len(terms.patches(term)) <= _MOST_PATCHES else None

    def _is_zero(self, old: Node) -> bool:
        return number(old) == 0

    def _learn(self, old: Node, node: Node) -> _Known | None:
        if old.op is ops.ADD and (pair := self._table_and_term(old)):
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
        if old.op in (ops.NEGATE, ops.PAD) and (term := self._term(old.operands[0])):
            return _negated(term) if old.op is ops.NEGATE else _padded(term, old)
        if not _starts_a_term(old):
            return None
        if old.op is ops.PAD:
            starts = tuple(build.constant(edge.low, dtypes.S64) for edge in old.attrs["padding"])
            return Patch(Window(starts, old.operands[0].dims), node.operands[0])
        place = place_of(node)
        if not place or old.op is ops.DYNAMIC_UPDATE_SLICE:
            return place and Patch(place, node.operands[1])
        combiner = old.attrs["to_apply"]
        is_like_adding = plain_ops(combiner) == [ops.ADD] or place.is_unique and keeps_the_update(combiner)
        return Patch(place, node.operands[2]) if is_like_adding else None

    def _selected(self, old: Node, condition: Node) -> Term | None:
        parts = []
        for side, holds in zip(old.operands[1:], (condition, build.make(ops.NOT, condition))):
            if term := self._term(side):
                parts.append(_masked(term, holds))
            elif not self._is_zero(side):
                return None
        return Sum(tuple(parts)) if len(parts) > 1 else parts[0] if parts else None

    def _table_and_term(self, old: Node) -> tuple[Node, Node, Term] | None:
        """Of a sum: one operand, the other, and the term that the other is. That is the smaller one."""
        x, y = old.operands
        first, second = self._term(x), self._term(y)
        if first and (not second or terms.cost_of(first) < terms.cost_of(second)):
            return y, x, first
        return (x, y, second) if second else None

    def _conditional(self, old: Node, node: Node) -> Node:
        roots = [branch.root for branch in old.called]
        if is_shared_call(old) or any(root.is_tuple and root.op is not ops.TUPLE for root in roots):
            return node
        sparse = {}
        for n, results in enumerate(zip(*map(build.elements, roots))):
            found = [self._term(result) for result in results]
            if any(found) and all(term or self._is_zero(x) for term, x in zip(found, results)):
                sparse[n] = found
        if sparse:
            node, self._exported[old] = control.out_of_branches(node, sparse)
        return node

    def _loop(self, old: Node, node: Node) -> Node:
        body = old.attrs["body"]
        if places := [n for n in range(len(leaves(old.shape))) if (body, n) in self.settled]:
            return node.with_operands([control.until_settled(old, node.operands[0], places)])
        if body.root.op is not ops.TUPLE:
            return node
        sums = {}
        for n, (start, result) in enumerate(zip(build.elements(old.operands[0]), body.root.operands)):
            base, parts = self._known.get(result) or (None, ())
            if base and _place_in_state(base) == n and self._is_zero(start):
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

    # What gains by it

    def _in_place(self, old: Node, node: Node) -> Node | None:
        if old.op is ops.SELECT:
            return select_in_place(node)
        if old.op in _CHOOSING:
            return _scattered_into(node)
        if old.op is not ops.ADD or not _is_candidate(old):
            return None
        if pair := self._table_and_term(old):
            return self._added(old, *pair)
        for table, view in old.operands, old.operands[::-1]:
            if view.op is ops.RESHAPE and (term := self._term(view.operands[0])):
                return self._added(old, table, view.operands[0], term)
        return None

    def _added(self, old: Node, table: Node, sparse: Node, term: Term) -> Node | None:
        x, own = self._new[table], self._plain_window(table)
        if sparse.op is ops.PAD and self._plain_window(sparse) and is_pointwise(x) and not own:
            return None  # The two will share one pass.
        if own:
            x = own.place.write(build.full_like(x, 0), own.values)
        # The only places where the table may hold -0, or None if that is anywhere.
        risky = [own.place] if own else self._risky_places.get(table)
        risky = risky if self.negative_zeros.may_be_in(table) else []
        settled = _plus_zero(x) if risky is None else x
        for place in risky or ():
            settled = place.write(settled, _plus_zero(place.read(settled)))
        if risky is None:
            self._note_unsettled(table)
        x, settled = build.reshape(x, sparse.dims), build.reshape(settled, sparse.dims)

        patch = self._plain_window(sparse)
        is_apart = patch and risky and x.dims == old.dims and are_apart(patch.place, risky[0], x.dims)
        if risky == [] or is_apart or not self.negative_zeros.may_be_in(sparse):
            self._risky_places[old] = []
            return build.reshape(terms.added_to(settled, term), old.dims)
        if not patch:
            return None
        if x.dims == old.dims:
            self._risky_places[old] = [patch.place]
        total = build.make(ops.ADD, patch.place.read(x), patch.values)
        return build.reshape(patch.place.write(settled, total), old.dims)

    def _plain_window(self, old: Node) -> Patch | None:
        """If the array is one window, in every bit, with +0 around it."""
        if old.op not in (ops.PAD, ops.DYNAMIC_UPDATE_SLICE) or not _starts_a_term(old):
            return None
        term, around = self._term(old), old.operands[old.op is ops.PAD]
        is_plain = not self._term(old.operands[0]) and not self.negative_zeros.may_be_in(around)
        return term if is_plain and isinstance(term, Patch) else None

    def _note_unsettled(self, table: Node) -> None:
        """Follows the table back to the loop's variable that it is an update of."""
        while (n := _place_in_state(table)) is None:
            if table.op is ops.ADD and (pair := self._table_and_term(table)):
                table = pair[0]
            elif place_of(table) or table.op in (ops.SELECT, ops.RESHAPE):
                table = table.operands[-1 if table.op is ops.SELECT else 0]
            else:
                return
        if self._computation in self._bodies:
            self.unsettled.add((self._computation, n))


def _place_in_state(node: Node) -> int | None:
    is_variable = node.op is ops.GET_TUPLE_ELEMENT and node.operands[0].op is ops.PARAMETER
    return node.attrs["index"] if is_variable else None


def _has_work(node: Node) -> bool:
    if node.op is ops.SELECT:
        return node.array.size >= _SMALLEST and any(map(place_of, node.operands[1:]))
    if node.op in _CHOOSING:
        return any(_is_into_neutral(x, node.op) for x in node.operands)
    return _starts_a_term(node)


def update_in_place(module: Module) -> Module:
    if not any(map(_has_work, module.nodes)):
        return module
    rewriter = _Rewriter(module)
    if wanted := rewriter.unsettled:
        # Settling helps only where no trip can bring a -0 back.
        after = NegativeZeros(module, wanted)
        lasting = {(body, n) for body, n in wanted if not after.may_be_in(build.elements(body.root)[n])}
        rewriter = _Rewriter(module, lasting) if lasting else rewriter
    if not rewriter.has_gained:
        return module
    module = simplify(rewriter.module)
    while (trimmed := dce(module)) is not module:  # Each round frees one more level of a nest.
        module = trimmed
    return module
