"""Shares out one block's part of a nest among its threads: maps, reductions, running totals and updates."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlow.codegen.simt.accesses import assumed_below, counting, holds, under
from hlow.codegen.simt.layout import SCRATCH_SHARE, Layout, digits, power_above, power_below, volume
from hlow.codegen.simt.points import Environment, Points
from hlow.codegen.simt.site import ROW, Site
from hlow.codegen.simt.team import Team, Values
from hlow.kernel.builder import Variable
from hlow.kernel.ir import Value
from hlow.kernel.scalar import call_computation, multiply_add
from hlow.nests import index as ix
from hlow.nests.index import Index, Var
from hlow.nests.ir import Reduction
from hlow.schedule.chains import LONGEST_CHAIN, block_steps, needs_blocks

LEAST_STEPS = 4  # for each member of a team
_LINE_BYTES = 128  # neighbouring threads should read this much together
_UNROLLED_POINTS = 16
_UNROLLED_WORK = 256

Totals = list[list[list[Variable]]]  # for each parallel lane and each reduction, one for each of its values
Before = list[Values] | None  # each lane's running total up to the start of a block, if there are blocks


class Part(NamedTuple):
    """The block takes `size` rows from `first` on. A row is one point of `variables`, counted row-major.

    If several blocks share the ordered points of the same rows, this one is number `chunk` of `chunks`.
    """

    variables: Sequence[Var]
    first: Index
    size: int
    chunks: Var = Var(1)
    chunk: Index = ix.constant(0)


class NestEmitter:
    """A team takes `lanes` parallel points, and each member `run` of their ordered points in a step."""

    def __init__(self, site: Site, layout: Layout, part: Part) -> None:
        self.site, self.b, self.layout, self.nest, self.part = site, site.b, layout, layout.nest, part
        self.inner = [variable for variable in layout.parallel if variable not in part.variables]
        self.count = part.size * volume(self.inner)
        self.are_rows_adjacent = not self.inner or layout.parallel[-1] in part.variables
        self.lanes, self.run, team = self._arrangement()
        self.teams = self.b.threads // team
        self.team = Team(site, team, 1 if layout.is_team_adjacent else self.teams)
        fast, slow = (team, self.teams) if layout.is_team_adjacent else (self.teams, team)
        places = site.thread % fast, site.thread // fast if slow > 1 else ix.constant(0)
        self.member, self.team_number = places if layout.is_team_adjacent else places[::-1]

    def _arrangement(self) -> tuple[int, int, int]:
        """`lanes`, `run` and the size of a team."""
        layout, part, threads = self.layout, self.part, self.b.threads
        if layout.is_team_adjacent:
            run = math.gcd(layout.lanes, layout.length)
            wanted = max(threads // power_above(self.count), _LINE_BYTES // (run * layout.itemsize))
            return 1, run, min(wanted, power_above(layout.length / run), threads)
        even = math.gcd(part.size, volume(part.variables)) if self.are_rows_adjacent else volume(self.inner)
        most = power_below(layout.length / LEAST_STEPS) if layout.has_team else 1
        lanes = min(layout.lanes, power_below(self.count / max(threads / most, 8)))
        if most > 1:
            room = self.b.gpu.shared_bytes // SCRATCH_SHARE
            lanes = min(lanes, power_below(room / (threads * layout.exchanged_bytes)))
        lanes = math.gcd(lanes, even)
        return lanes, 1, min(most, max(threads // power_above(self.count / lanes), 1))

    def emit(self) -> None:
        with counting(self.b, math.ceil(self.count / (self.teams * self.lanes))) as turn:
            first = (turn * self.teams + self.team_number) * self.lanes
            places = [self._parallel_point(first + lane) for lane in range(self.lanes)]
            points, tests = [point for point, _ in places], places[0][1]  # All lanes are in range, or none.
            if self.nest.is_running and self.team.size > 1:
                self._scan(points[0], tests)
            else:
                self._reduce(points, tests)

    def _parallel_point(self, position: Index) -> tuple[Environment, list[Index]]:
        """The point, and the tests for whether it exists."""
        part, inner, safe = self.part, volume(self.inner), assumed_below(position, self.count)
        if self.are_rows_adjacent:
            row, within = safe % part.size, safe // part.size
        else:
            row, within = safe // inner, safe % inner
        point = digits(part.first + row, part.variables) | digits(within, self.inner)
        tests = [self.count - 1 - position, volume(part.variables) - 1 - (part.first + row)]
        return point | {ROW: row, part.chunks: part.chunk}, tests

    def _position(self, step: Index) -> Index:
        """Of the first ordered point that this thread takes in a step."""
        part = self.part
        return ((step * part.chunks.extent + part.chunk) * self.team.size + self.member) * self.run

    def _at(self, outer: Sequence[Environment], steps: Sequence[Index]) -> Points:
        positions = [self._position(step) + n for step in steps for n in range(self.run)]
        ordered = [digits(position, self.layout.ordered) for position in positions]
        return Points(self.site, [{**point, **inner} for inner in ordered for point in outer])

    def _combine(self, reduction: Reduction, first: Values, second: Values) -> list[Value]:
        """Each holds the values of any number of lanes, one lane after another."""
        width = len(reduction.values)
        pairs = [[*first[n : n + width], *second[n : n + width]] for n in range(0, len(first), width)]
        return [x for pair in pairs for x in call_computation(self.b, reduction.combiner, pair)]

    def _initial(self, reduction: Reduction) -> list[Value]:
        point = Points(self.site, [{ROW: ix.constant(0)}])
        return [point.values(expr)[0] for expr in reduction.initial]

    def _start(self) -> Totals:
        initial = [self._initial(reduction) for reduction in self.nest.reductions]
        return [[[*map(self.b.variable, values)] for values in initial] for _ in range(self.lanes)]

    def _after(self, before: Before, lane: int, values: Values) -> Values:
        """A running total, from its value within a block."""
        return self._combine(self.nest.reductions[0], before[lane], values) if before else values

    def _in_blocks(
        self,
        first: Index,
        count: int,
        totals: Totals,
        run: Callable[[Index, int, Totals, Before], None],
        before: Before = None,
    ) -> None:
        """Has `run` take these steps, with totals of their own for each block of a long chain."""
        size = max(block_steps(count * self.run or 1) // self.run, 1)
        if count * self.run <= LONGEST_CHAIN or count <= size or not needs_blocks(self.nest):
            return run(first, count, totals, before)

        def block(start: Index, steps: int) -> None:
            subtotals, so_far = self._start(), None
            if self.nest.is_running:
                so_far = [self._after(before, lane, _read(own[0])) for lane, own in enumerate(totals)]
            self._in_blocks(start, steps, subtotals, run, so_far)
            for ours, theirs in zip(totals, subtotals):
                for reduction, total, subtotal in zip(self.nest.reductions, ours, theirs):
                    _set(total, self._combine(reduction, _read(total), _read(subtotal)))

        with counting(self.b, count // size) as number:
            block(first + number * size, size)
        if count % size:
            block(first + count // size * size, count % size)

    def _evaluate(self, points: Points, totals: Totals, before: Before = None) -> None:
        for number, reduction in enumerate(self.nest.reductions):
            factors = reduction.product.args if reduction.product else reduction.values
            sums, history = [_read(lane[number]) for lane in totals], []
            for lane, terms in zip(itertools.cycle(range(self.lanes)), zip(*map(points.values, factors))):
                if reduction.product:
                    sums[lane] = [multiply_add(self.b, terms[0], terms[1], sums[lane][0])]
                else:
                    sums[lane] = self._combine(reduction, sums[lane], terms)
                history.append(self._after(before, lane, sums[lane]))
            for variables, values in zip(totals, sums):
                _set(variables[number], values)
            if reduction.is_running:
                _write(points, reduction, history)
        points.store_all(self.nest.stores)

    def _steps(
        self, outer: Sequence[Environment], first: Index, count: int, totals: Totals, before: Before
    ) -> None:
        """Several steps at a time, so that their loads are in flight together."""
        most = min(_UNROLLED_POINTS, _UNROLLED_WORK // self.layout.work) // (self.lanes * self.run)
        if any(store.array.is_updated for store in self.nest.stores):
            most = 1
        if count:
            together = max(n for n in range(1, max(most, 1) + 1) if count % n == 0)
            with counting(self.b, count // together) as trip:
                self._evaluate(
                    self._at(outer, [first + trip * together + n for n in range(together)]), totals, before
                )

    def _accumulate(self, outer: Sequence[Environment], totals: Totals) -> None:
        b, length = self.b, self.layout.length
        whole, rest = divmod(length // self.run, self.team.size * self.part.chunks.extent)
        self._in_blocks(ix.constant(0), whole, totals, functools.partial(self._steps, outer))
        if rest:
            with under(b, holds(b, [length - 1 - self._position(ix.constant(whole))])):
                self._evaluate(self._at(outer, [ix.constant(whole)]), totals)

    def _reduce(self, outer: Sequence[Environment], tests: list[Index]) -> None:
        """A map is the case of no ordered points but one, and no totals."""
        b, totals = self.b, self._start()
        with under(b, holds(b, tests)):
            self._accumulate(outer, totals)
        for number, reduction in enumerate([] if self.nest.is_running else self.nest.reductions):
            own = [x for lane in totals for x in _read(lane[number])]
            values = self.team.total(own, functools.partial(self._combine, reduction))
            width = len(reduction.values)
            with under(b, holds(b, [*tests, 0 - self.member])):
                lanes = [values[n : n + width] for n in range(0, len(values), width)]
                _write(Points(self.site, outer), reduction, lanes)

    def _scan(self, outer: Environment, tests: list[Index]) -> None:
        """Each step scans a run in each thread, then the runs' totals across the team."""
        b, length, (reduction,) = self.b, self.layout.length, self.nest.reductions
        combine, neutral = functools.partial(self._combine, reduction), self._initial(reduction)

        def take(step: Index, carry: Sequence[Variable], before: Before) -> None:
            exists = holds(b, [*tests, length - 1 - self._position(step)])
            terms = [[*map(b.variable, neutral)] for _ in range(self.run)]
            with under(b, exists):
                points = self._at([outer], [step])
                for variables, values in zip(terms, zip(*map(points.values, reduction.values))):
                    _set(variables, values)
            running = list(itertools.accumulate(map(_read, terms), combine))
            total, earlier_members = self.team.scan(running[-1], combine, neutral)
            offset = self._after(before, 0, combine(_read(carry), earlier_members))
            _set(carry, combine(_read(carry), total))
            with under(b, exists):
                _write(self._at([outer], [step]), reduction, [combine(offset, values) for values in running])

        def run(first: Index, count: int, totals: Totals, before: Before) -> None:
            with counting(b, count) as step:
                take(first + step, totals[0][0], before)

        self._in_blocks(ix.constant(0), math.ceil(length / (self.team.size * self.run)), self._start(), run)


def _read(variables: Sequence[Variable]) -> list[Value]:
    return [variable.get() for variable in variables]


def _set(variables: Sequence[Variable], values: Values) -> None:
    for variable, value in zip(variables, values):
        variable.set(value)


def _write(points: Points, reduction: Reduction, totals: Sequence[Values]) -> None:
    for array, values in zip(reduction.arrays, zip(*totals)):
        points.store(array, reduction.indices, values)
