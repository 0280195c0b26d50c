"""Emits a nest as vector loops: maps, reductions along any axes, running totals and updates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from hlow.codegen.indices import Environment
from hlow.codegen.simd.element_scatter import emit_element_scatter
from hlow.codegen.simd.points import Place, Point, Site
from hlow.codegen.simd.row_totals import RowTotals
from hlow.codegen.simd.spans import Span, blocks
from hlow.codegen.simd.transpose import emit_transpose
from hlow.codegen.simd.walker import Walker, every_point
from hlow.hlo import ops
from hlow.hlo.combiners import plain_ops
from hlow.kernel.builder import Variable, get_all, set_all
from hlow.kernel.ir import Value
from hlow.kernel.matrix_instructions import multiply_add
from hlow.kernel.scalar import call_computation
from hlow.nests import index as ix
from hlow.nests.ir import Reduction
from hlow.schedule.chains import LONGEST_CHAIN
from hlow.schedule.simd.axes import Axis
from hlow.schedule.simd.indexed import ElementScatter
from hlow.schedule.simd.loops import LoopStrategy, VectorLoops
from hlow.schedule.simd.transposes import BlockTranspose
from hlow.target.machine import LINE_BYTES

Totals = list[list[Variable]]  # for each jammed point and reduction, one for each of its values
Before = Sequence[Value] | None  # a running total up to the start of a block, unless there are no blocks

_EXTREMES = ops.MAXIMUM, ops.MINIMUM


def emit_loops(site: Site, schedule: LoopStrategy, outer: Environment, resume: Value | None = None) -> None:
    """`resume`, if given, is true when the reductions' arrays already hold totals to add to."""
    match schedule:
        case VectorLoops():
            LoopEmitter(site, schedule, resume).emit(outer)
        case BlockTranspose():
            emit_transpose(site, schedule, outer)
        case ElementScatter():
            emit_element_scatter(site, schedule, outer)


def _with_one_nan(x: Value) -> Value:
    """An extreme mixes other numbers' bits into a NaN, so which NaN it is would depend on a scan's chunks."""
    return x.builder.select(x.ne(x), math.nan, x) if x.type.is_float else x


class LoopEmitter:
    def __init__(self, site: Site, schedule: VectorLoops, resume: Value | None) -> None:
        self.site, self.b, self.schedule, self.resume = site, site.b, schedule, resume
        self.nest, self.lanes, self.registers = schedule.nest, schedule.lanes, schedule.registers
        self.inner = site.along(schedule.inner)
        self.walker = Walker(self.b, schedule.walk)
        self.jammed = every_point(schedule.jammed)
        self.reductions = [*self.nest.reductions] * len(self.jammed)

    def emit(self, outer: Environment) -> None:
        rows = self.schedule.rows
        trips = self.schedule.trips * (rows.size if rows else 1)
        for environment in self.walker.scalar(self.site.along(self.schedule.outer), outer, trips):
            if rows:
                self._across_rows(self.site.spans[rows.variable], environment)
            else:
                self._one_row(environment)

    def _one_row(self, environment: Environment) -> None:
        schedule = self.schedule
        self._prefetch_picked_rows(environment)
        if schedule.vector is None:
            self._along(Place(environment))
        elif schedule.vector.role == "serial":
            self._running_across(environment)
        elif schedule.vector.role == "reduced":
            for reduction, values in zip(self.nest.reductions, self._across(environment, 1)):
                self._write(Point(self.site, Place(environment)), reduction, values)
        else:
            span = self.site.spans[schedule.vector.variable]
            for place in self.walker.vector(span, environment, self.lanes, self.registers):
                if schedule.components:
                    self._interleave(schedule.components, place)
                else:
                    self._along(place)

    def _prefetch_picked_rows(self, environment: Environment) -> None:
        b, site = self.b, self.site
        for rows in self.schedule.prefetches:
            picks, along = site.along([rows.picks, rows.along])
            now = Point(site, Place(environment)).integer(environment[picks.variable])
            # The indices may exist only for this tile.
            later = b.op("smin", now + rows.ahead, picks.stop - 1)
            row = site.start_of(rows.load, [along], {**environment, picks.variable: picks.at(later)})
            for offset in range(0, rows.nbytes, LINE_BYTES):
                b.prefetch(b.offset(row, offset))

    def _interleave(self, parts: Axis, place: Place) -> None:
        """Computes every component, and stores them together."""
        points = [Point(self.site, place.at({parts.variable: ix.constant(n)})) for n in range(parts.size)]
        values = [[point.value(store.value) for point in points] for store in self.nest.stores]
        for store, own in zip(self.nest.stores, values):
            points[0].store_interleaved(store.array, store.indices, own)

    def _start(self, place: Place) -> Totals:
        b, point = self.b, Point(self.site, place)
        return [
            [b.variable(b.splat(point.value(e), place.lanes)) for e in r.initial] for r in self.reductions
        ]

    def _combine(self, reduction: Reduction, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        return call_computation(self.b, reduction.combiner, [*first, *second])

    def _after(self, before: Before, values: Sequence[Value]) -> Sequence[Value]:
        """A running total, from its value within a block."""
        return self._combine(self.nest.reductions[0], before, values) if before else values

    def _absorb(self, totals: Totals, others: Totals) -> None:
        for reduction, ours, theirs in zip(self.reductions, totals, others):
            set_all(ours, self._combine(reduction, get_all(ours), get_all(theirs)))

    def _step(
        self,
        place: Place,
        totals: Totals,
        mask: Value | None = None,
        before: Before = None,
        prefetches: bool = True,
    ) -> None:
        """One evaluation of the body. All loads come before all stores, as results may overwrite operands."""
        b, point = self.b, Point(self.site, place)
        if prefetches:
            point.prefetch()
        values = [point.value(store.value) for store in self.nest.stores]
        for reduction, variables in zip(self.nest.reductions, totals):
            if term := reduction.product:
                (x, y), old = [*map(point.value, term.args)], get_all(variables)
                new = [multiply_add(b, term.unit, x, y, old[0])]
            else:
                terms, old = [*map(point.value, reduction.values)], get_all(variables)
                new = self._combine(reduction, old, terms)
            for variable, kept, changed in zip(variables, old, new):
                variable.set(changed if mask is None else b.select(mask, changed, kept))
            if reduction.is_running:
                self._write(point, reduction, self._after(before, new))
        for store, value in zip(self.nest.stores, values):
            point.store(store.array, store.indices, value, store.tests)

    def _write(self, point: Point, reduction: Reduction, values: Sequence[Value]) -> None:
        if self.resume is not None:
            before = [point.load(array, reduction.indices, is_fresh=True) for array in reduction.arrays]
            resumed = self._combine(reduction, before, values)
            values = [self.b.select(self.resume, *pair) for pair in zip(resumed, values)]
        if reduction.is_running and (found := plain_ops(reduction.combiner)):
            values = [_with_one_nan(x) if op in _EXTREMES else x for op, x in zip(found, values)]
        for array, value in zip(reduction.arrays, values):
            point.store(array, reduction.indices, value)

    def _in_blocks(
        self, place: Place, totals: Totals, axes: list[Span], level: int = 0, before: Before = None
    ) -> Iterator[tuple[Place, Totals, list[Span], Before]]:
        """The same for each innermost block of the axes. Its own totals then join those around it."""
        if level == len(self.schedule.blocks):
            yield place, totals, axes, before
            return
        part = self.schedule.blocks[level]
        cut = [axis.variable for axis in axes].index(part.variable)
        for outer in self.walker.scalar(axes[:cut], {}, LONGEST_CHAIN):
            with blocks(self.b, axes[cut], part.size) as block:
                so_far = self._after(before, get_all(totals[0])) if self.nest.is_running else None
                own = self._start(place)
                yield from self._in_blocks(place.at(outer), own, [block, *axes[cut + 1 :]], level + 1, so_far)
                self._absorb(totals, own)

    def _along(self, start: Place) -> None:
        """Each lane has a total of its own."""
        totals, count = self._start(start), len(self.nest.reductions)
        for place, own, axes, before in self._in_blocks(start, totals, self.inner):
            if self.schedule.turns > 1:
                self._in_turns(place, own, axes)
            else:
                for inner in self.walker.scalar(axes, {}, self.registers):
                    for number, jam in enumerate(self.jammed):
                        self._step(place.at(inner).at(jam), own[number * count :], None, before, not number)
        ends = itertools.product(self.jammed, self.nest.reductions)
        for (jam, reduction), values in zip(ends, [*map(get_all, totals)]):
            if not reduction.is_running:
                self._write(Point(self.site, start.at(jam)), reduction, values)

    def _in_turns(self, place: Place, totals: Totals, axes: list[Span]) -> None:
        sets = [totals, *(self._start(place) for _ in range(self.schedule.turns - 1))]
        for outer in self.walker.scalar(axes[:-1], {}, LONGEST_CHAIN):
            for turn, inner in self.walker.in_turns(axes[-1], outer, len(sets)):
                self._step(place.at(inner), sets[turn])
        for turn in range(len(sets) - 1, 0, -1):
            self._absorb(sets[(turn - 1) // 2], sets[turn])

    def _across(self, environment: Environment, lanes_left: int) -> list[list[Value]]:
        """The lanes share a total. They are combined until `lanes_left` remain."""
        b, start = self.b, Place(environment, self.lanes * self.registers)
        totals = self._start(start)
        for block, own, (*axes, last), _ in self._in_blocks(start, totals, self.inner):
            for row in self.walker.scalar(axes, block.environment, math.ceil(last.size / self.lanes)):
                for place in self.walker.vector(last, row, start.lanes):
                    self._step(place, own, place.mask)

        def narrowed(reduction: Reduction, values: list[Value]) -> list[Value]:
            while (half := values[0].type.lanes // 2) >= lanes_left:
                low, high = ([b.shuffle(x, x, range(n, n + half)) for x in values] for n in (0, half))
                values = [b.splat(x, half) for x in self._combine(reduction, low, high)]
            return values

        return [*map(narrowed, self.nest.reductions, [*map(get_all, totals)])]

    def _across_rows(self, rows: Span, environment: Environment) -> None:
        """As many rows as there are lanes at a time, so that each shuffle serves several of their totals."""
        b, lanes = self.b, self.lanes
        is_even = not rows.is_ragged and rows.size % lanes == 0 == rows.variable.extent % lanes
        with b.loop(rows.start, rows.stop, lanes) as first:
            count = lanes if is_even else b.op("smin", rows.stop - first, lanes)
            with b.loop(0, count) as n:
                place = {**environment, rows.variable: rows.at(first + n)}
                self._prefetch_picked_rows(place)
                kept = []
                for reduction, values in zip(self.nest.reductions, self._across(place, lanes)):
                    kept.append(RowTotals(b, reduction.combiner, [x.type for x in values]))
                    kept[-1].put(n, values)
            ramp = {**environment, rows.variable: rows.at(first, is_ramp=True)}
            point = Point(self.site, Place(ramp, lanes, None if is_even else b.first_lanes(count, lanes)))
            for reduction, totals in zip(self.nest.reductions, kept):
                self._write(point, reduction, totals.combined())

    def _running_across(self, environment: Environment) -> None:
        """A prefix within each vector in log(lanes) steps, then the carry from the vectors before it."""
        b, lanes, (reduction,) = self.b, self.lanes, self.nest.reductions
        start = Place(environment, lanes)
        neutral = [*map(b.opaque, get_all(self._start(start)[0]))]
        for _, (carry,), (axis,), before in self._in_blocks(start, self._start(start), self.inner):
            for place in self.walker.vector(axis, environment, lanes):
                point = Point(self.site, place)
                values = [b.splat(point.value(expr), lanes) for expr in reduction.values]
                for distance in (1 << n for n in range(lanes.bit_length() - 1)):
                    window = range(lanes - distance, 2 * lanes - distance)
                    earlier = [b.shuffle(*pair, window) for pair in zip(neutral, values)]
                    values = self._combine(reduction, earlier, values)
                carried = get_all(carry)
                self._write(point, reduction, self._after(before, self._combine(reduction, carried, values)))
                last = [b.shuffle(x, x, [lanes - 1] * lanes) for x in values]
                set_all(carry, self._combine(reduction, carried, last))
