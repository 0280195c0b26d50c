"""Runs nests that share rows, one tile in each block: maps, reductions, running totals and updates."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from hlow.codegen.indices import Environment
from hlow.codegen.simt.accesses import assumed_below, below, counting, digits, holds, under
from hlow.codegen.simt.kernels import ROW, NestsTask
from hlow.codegen.simt.points import Points
from hlow.codegen.simt.team import TeamExchange, Values
from hlow.kernel.builder import Variable, get_all, set_all
from hlow.kernel.ir import Value
from hlow.kernel.scalar import call_computation, multiply_add
from hlow.nests import index as ix
from hlow.nests.index import ZERO, Index, volume
from hlow.nests.ir import Reduction
from hlow.schedule.simt.threads import Chain, ThreadMapping
from hlow.schedule.simt.tiles import RowTiles, TileLaunch

Totals = list[list[list[Variable]]]  # for each parallel lane and each reduction, one for each of its values
Before = list[Values] | None  # each lane's running total up to the start of a block, if there are blocks


def emit_tiles(b: NestsTask, launch: TileLaunch) -> None:
    for phase in launch.phases:
        for array in phase.in_shared_memory:
            b.keep_in_block(array)
    if len(launch.phases) == 1:
        return _emit_tile(b, launch.phases[0], below(b.block_id, launch.blocks))
    # However many blocks of a cooperative launch are resident, they take turns at the same tiles.
    for number, phase in enumerate(launch.phases):
        if number:
            b.grid_barrier()
        count = phase.tiles * phase.chunks
        with b.loop(b.block_id, count, b.block_count) as block:
            _emit_tile(b, phase, below(block, count))
            if phase.in_shared_memory:  # The next turn writes there too.
                b.barrier()


def _emit_tile(b: NestsTask, tiles: RowTiles, block: Index) -> None:
    for number, mapping in enumerate(tiles.nests):
        if number:
            b.barrier()
        b.since = b.mark()
        _NestEmitter(b, tiles, mapping, block).emit()


class _NestEmitter:
    def __init__(self, b: NestsTask, tiles: RowTiles, mapping: ThreadMapping, block: Index) -> None:
        self.b = b
        self.tiles, self.mapping, self.nest = tiles, mapping, mapping.nest
        self.lanes, self.run, self.team = mapping.lanes, mapping.run, mapping.team
        self.first_row = block % tiles.tiles * tiles.rows_in_a_tile
        self.chunk = block // tiles.tiles
        self.count = tiles.rows_in_a_tile * volume(mapping.inner)  # of the block's parallel points
        self.length = volume(mapping.ordered)
        self.exchange = TeamExchange(b, self.team)
        self.teams = self.b.threads // self.team.size
        if mapping.is_team_adjacent:
            self.member, self.team_number = self._split_thread(self.team.size)
        else:
            self.team_number, self.member = self._split_thread(self.teams)

    def _split_thread(self, size: int) -> tuple[Index, Index]:
        """The thread's place within a run of so many, and the number of that run."""
        thread = self.b.thread
        return thread % size, thread // size if size < self.b.threads else ZERO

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
        mapping, rows, inner = self.mapping, self.tiles.rows_in_a_tile, volume(self.mapping.inner)
        safe = assumed_below(position, self.count)
        if mapping.are_rows_adjacent:
            row, within = safe % rows, safe // rows
        else:
            row, within = safe // inner, safe % inner
        point = digits(self.first_row + row, mapping.rows) | digits(within, mapping.inner)
        tests = [self.count - 1 - position, volume(mapping.rows) - 1 - (self.first_row + row)]
        return point | {ROW: row, self.tiles.chunk: self.chunk}, tests

    def _position(self, step: Index) -> Index:
        """Of the first ordered point that this thread takes in a step."""
        return ((step * self.tiles.chunks + self.chunk) * self.team.size + self.member) * self.run

    def _at(self, outer: Sequence[Environment], steps: Sequence[Index]) -> Points:
        positions = [self._position(step) + n for step in steps for n in range(self.run)]
        ordered = [digits(position, self.mapping.ordered) for position in positions]
        return Points(self.b, [{**point, **inner} for inner in ordered for point in outer])

    def _combine(self, reduction: Reduction, first: Values, second: Values) -> list[Value]:
        """Each holds the values of any number of lanes, one lane after another."""
        width = len(reduction.values)
        pairs = [[*first[n : n + width], *second[n : n + width]] for n in range(0, len(first), width)]
        return [x for pair in pairs for x in call_computation(self.b, reduction.combiner, pair)]

    def _initial(self, reduction: Reduction) -> list[Value]:
        point = Points(self.b, [{ROW: ZERO}])
        return [point.values(expr)[0] for expr in reduction.initial]

    def _start(self) -> Totals:
        initial = [self._initial(reduction) for reduction in self.nest.reductions]
        return [[[*map(self.b.variable, values)] for values in initial] for _ in range(self.lanes)]

    def _after(self, before: Before, lane: int, values: Values) -> Values:
        """A running total, from its value within a block."""
        return self._combine(self.nest.reductions[0], before[lane], values) if before else values

    def _in_blocks(
        self, first: Index, chain: Chain, totals: Totals, before: Before = None
    ) -> Iterator[tuple[Index, Chain, Totals, Before]]:
        """The same for each innermost block of a long chain. Its own totals then join those around it."""
        if not chain.block:
            yield first, chain, totals, before
            return

        def block(start: Index, steps: Chain) -> Iterator[tuple[Index, Chain, Totals, Before]]:
            subtotals, so_far = self._start(), None
            if self.nest.is_running:
                so_far = [self._after(before, lane, get_all(own[0])) for lane, own in enumerate(totals)]
            yield from self._in_blocks(start, steps, subtotals, so_far)
            for ours, theirs in zip(totals, subtotals):
                for reduction, total, subtotal in zip(self.nest.reductions, ours, theirs):
                    set_all(total, self._combine(reduction, get_all(total), get_all(subtotal)))

        size = chain.block.steps
        with counting(self.b, chain.steps // size) as number:
            yield from block(first + number * size, chain.block)
        if chain.rest:
            yield from block(first + (chain.steps - chain.rest.steps), chain.rest)

    def _evaluate(self, points: Points, totals: Totals, before: Before = None) -> None:
        for number, reduction in enumerate(self.nest.reductions):
            factors = reduction.product.args if reduction.product else reduction.values
            sums, history = [get_all(lane[number]) for lane in totals], []
            for lane, terms in zip(itertools.cycle(range(self.lanes)), zip(*map(points.values, factors))):
                if reduction.product:
                    sums[lane] = [multiply_add(self.b, terms[0], terms[1], sums[lane][0])]
                else:
                    sums[lane] = self._combine(reduction, sums[lane], terms)
                history.append(self._after(before, lane, sums[lane]))
            for variables, values in zip(totals, sums):
                set_all(variables[number], values)
            if reduction.is_running:
                _write(points, reduction, history)
        points.store_all(self.nest.stores)

    def _accumulate(self, outer: Sequence[Environment], totals: Totals) -> None:
        """Several steps at a time, so that their loads are in flight together."""
        b = self.b
        for first, chain, own, before in self._in_blocks(ZERO, self.mapping.steps, totals):
            if chain.steps:
                with counting(b, chain.steps // chain.unrolled) as trip:
                    steps = [first + trip * chain.unrolled + n for n in range(chain.unrolled)]
                    self._evaluate(self._at(outer, steps), own, before)
        if self.mapping.has_partial_step:
            last = ix.constant(self.mapping.steps.steps)
            with under(b, holds(b, [self.length - 1 - self._position(last)])):
                self._evaluate(self._at(outer, [last]), totals)

    def _reduce(self, outer: Sequence[Environment], tests: list[Index]) -> None:
        """A map is the case of no ordered points but one, and no totals."""
        b, totals = self.b, self._start()
        with under(b, holds(b, tests)):
            self._accumulate(outer, totals)
        for number, reduction in enumerate([] if self.nest.is_running else self.nest.reductions):
            own = [x for lane in totals for x in get_all(lane[number])]
            values = self.exchange.total(own, functools.partial(self._combine, reduction))
            width = len(reduction.values)
            with under(b, holds(b, [*tests, 0 - self.member])):
                lanes = [values[n : n + width] for n in range(0, len(values), width)]
                _write(Points(self.b, outer), reduction, lanes)

    def _scan(self, outer: Environment, tests: list[Index]) -> None:
        """Each step scans a run in each thread, then the runs' totals across the team."""
        b, length, (reduction,) = self.b, self.length, self.nest.reductions
        combine, neutral = functools.partial(self._combine, reduction), self._initial(reduction)

        def take(step: Index, carry: Sequence[Variable], before: Before) -> None:
            exists = holds(b, [*tests, length - 1 - self._position(step)])
            terms = [[*map(b.variable, neutral)] for _ in range(self.run)]
            with under(b, exists):
                points = self._at([outer], [step])
                for variables, values in zip(terms, zip(*map(points.values, reduction.values))):
                    set_all(variables, values)
            running = list(itertools.accumulate(map(get_all, terms), combine))
            total, earlier_members = self.exchange.scan(running[-1], combine, neutral)
            offset = self._after(before, 0, combine(get_all(carry), earlier_members))
            set_all(carry, combine(get_all(carry), total))
            with under(b, exists):
                _write(self._at([outer], [step]), reduction, [combine(offset, values) for values in running])

        for first, chain, totals, before in self._in_blocks(ZERO, self.mapping.steps, self._start()):
            with counting(b, chain.steps) as step:
                take(first + step, totals[0][0], before)


def _write(points: Points, reduction: Reduction, totals: Sequence[Values]) -> None:
    for array, values in zip(reduction.arrays, zip(*totals)):
        points.store(array, reduction.indices, values)
