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

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import is_pointwise
from hlow.hlo.rewrite import moved, relinked
from hlow.hlo.shapes import leaves
from hlow.passes.loops.dce import dce_throughout
from hlow.passes.simplify import simplify
from hlow.passes.sparse import control, terms
from hlow.passes.sparse.negative_zeros import NegativeZeros, Variable
from hlow.passes.sparse.neutral_scatters import CHOOSING, scattered_into
from hlow.passes.sparse.places import Place, are_apart, place_of
from hlow.passes.sparse.recognition import SMALLEST, SparseArrays, is_candidate, place_in_state, starts_a_term
from hlow.passes.sparse.selects import select_in_place
from hlow.passes.sparse.terms import Patch, Term

_STARTS = (ops.SELECT, *CHOOSING, ops.PAD, ops.DYNAMIC_UPDATE_SLICE, ops.SCATTER)  # of any work


def _plus_zero(x: Node) -> Node:
    return build.make(ops.ADD, x, build.full_like(x, 0))


def _without_further_results(wider: Node, old: Node) -> Node:
    parts = build.elements(wider)[: len(build.elements(old))]
    return build.tuple_(parts) if old.is_tuple else parts[0]


class _Rewriter:
    def __init__(self, module: Module, settled: Collection[Variable] = ()) -> None:
        self.negative_zeros, self.settled = NegativeZeros(module, settled), settled
        self.unsettled: set[Variable] = set()  # those that would gain from it
        self.has_gained = False
        self._new: dict[Node, Node] = {}
        self._sparse = SparseArrays()
        self._risky_places: dict[Node, list[Place]] = {}
        self._done: dict[Computation, Computation] = {}
        loops = module.nodes_of([ops.WHILE])
        # Settling would run a loop's test once more, so it is only for loops without effects.
        self._bodies = {x.attrs["body"] for x in loops} - {x.attrs["body"] for x in loops if x.has_effect}
        for computation in module.computations:
            self._done[computation] = self._rewrite(computation)
        self.module = replace(module, entry=self._done[module.entry])

    def _rewrite(self, computation: Computation) -> Computation:
        self._computation, new, effects = computation, self._new, []
        for old in computation.nodes:
            node = moved(old, new)
            if old.op.callee_names:
                node = relinked(node, self._done)
            new[old] = node
            if old.op is ops.WHILE or old.op is ops.CONDITIONAL:
                widen = self._loop if old.op is ops.WHILE else self._sparse.widened_conditional
                node = widen(old, node)
                new[old] = node if node.shape == old.shape else _without_further_results(node, old)
            if computation.effects and old.has_effect:
                effects.append(node)
            if not old.is_tuple and old.array.size >= SMALLEST:
                self._sparse.learn(old, node)
                if (better := self._in_place(old, node)) is not None:
                    new[old], self.has_gained = build.labelled(better, old.name, old.metadata), True
        if new[computation.root] is computation.root and tuple(effects) == computation.effects:
            return computation
        return Computation(computation.name, computation.parameters, new[computation.root], effects)

    def _loop(self, old: Node, node: Node) -> Node:
        body = old.attrs["body"]
        if places := [n for n in range(len(leaves(old.shape))) if (body, n) in self.settled]:
            return node.with_operands([control.until_settled(old, node.operands[0], places)])
        return self._sparse.widened_loop(old, node)

    def _in_place(self, old: Node, node: Node) -> Node | None:
        if old.op is ops.SELECT:
            return select_in_place(node)
        if old.op in CHOOSING:
            return scattered_into(node)
        if old.op is not ops.ADD or not is_candidate(old):
            return None
        if pair := self._sparse.table_and_term(old):
            return self._added(old, *pair)
        for table, view in old.operands, old.operands[::-1]:
            if view.op is ops.RESHAPE and (term := self._sparse.term(view.operands[0])):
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
        if risky and not own:
            # Straight after the last write, settling would merge with it, and leave `x` a copy to be read.
            settled = build.reshape(patch.place.write(x, total), old.dims)
            for place in risky:
                settled = place.write(settled, _plus_zero(place.read(build.reshape(x, old.dims))))
            settled = build.reshape(settled, sparse.dims)
        return build.reshape(patch.place.write(settled, total), old.dims)

    def _plain_window(self, old: Node) -> Patch | None:
        """If the array is one window, in every bit, with +0 around it."""
        if old.op not in (ops.PAD, ops.DYNAMIC_UPDATE_SLICE) or not starts_a_term(old):
            return None
        term, around = self._sparse.term(old), old.operands[old.op is ops.PAD]
        is_plain = not self._sparse.term(old.operands[0]) and not self.negative_zeros.may_be_in(around)
        return term if is_plain and isinstance(term, Patch) else None

    def _note_unsettled(self, table: Node) -> None:
        """Follows the table back to the loop's variable that it is an update of."""
        while (n := place_in_state(table)) is None:
            if table.op is ops.ADD and (pair := self._sparse.table_and_term(table)):
                table = pair[0]
            elif place_of(table) or table.op in (ops.SELECT, ops.RESHAPE):
                table = table.operands[-1 if table.op is ops.SELECT else 0]
            else:
                return
        if self._computation in self._bodies:
            self.unsettled.add((self._computation, n))


def _has_work(node: Node) -> bool:
    if node.op is ops.SELECT:
        return node.array.size >= SMALLEST and any(map(place_of, node.operands[1:]))
    if node.op in CHOOSING:
        return scattered_into(node) is not None
    return starts_a_term(node)


def update_in_place(module: Module) -> Module:
    if not any(map(_has_work, module.nodes_of(_STARTS))):
        return module
    rewriter = _Rewriter(module)
    if wanted := rewriter.unsettled:
        # Settling helps only where no trip can bring a -0 back.
        after = NegativeZeros(module, wanted)
        lasting = {(body, n) for body, n in wanted if not after.may_be_in(build.elements(body.root)[n])}
        rewriter = _Rewriter(module, lasting) if lasting else rewriter
    if not rewriter.has_gained:
        return module
    return dce_throughout(simplify(rewriter.module))
