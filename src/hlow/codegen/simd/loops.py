"""Schedules a nest as vector loops: maps, reductions along any axes, running totals and updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from hlow.codegen.simd.axes import Axis, blocks, volume
from hlow.codegen.simd.element_scatter import emit_element_scatter
from hlow.codegen.simd.lookahead import picked_rows
from hlow.codegen.simd.points import Environment, Known, Place, Point, Site
from hlow.codegen.simd.transpose import emit_transpose, exchange
from hlow.codegen.simd.vectors import body_work, choose_vectors, components
from hlow.codegen.simd.walker import Walker
from hlow.kernel.builder import Variable
from hlow.kernel.ir import I8, Value
from hlow.kernel.matrix_instructions import multiply_add
from hlow.kernel.scalar import call_computation
from hlow.nests import index as ix
from hlow.nests.ir import Nest, Reduction
from hlow.schedule.chains import LONGEST_CHAIN, block_steps, needs_blocks

_SHORT_ROW = 16  # vectors; adding up the lanes of each such row by itself would take a large part of the time
_MANY_ROWS = 64

Totals = list[list[Variable]]  # for each reduction, one for each of its values
Before = Sequence[Value] | None  # a running total up to the start of a block, unless there are no blocks


class _Arrangement(NamedTuple):
    outer: list[Axis]
    rows: Axis | None  # short ones, whose lanes are added up together
    inner: list[Axis]  # what the totals run along
    parts: Axis | None  # components that are stored together
    trips: int  # of the vector loops, at one point of the outer ones and the rows


class NestEmitter:
    """`resume`, if given, is true when the reductions' arrays already hold totals to add to."""

    def __init__(self, site: Site, nest: Nest, axes: Sequence[Axis], resume: Value | None = None) -> None:
        self.site, self.b, self.nest, self.axes, self.resume = site, site.b, nest, list(axes), resume
        self.expressions = expressions = nest.expressions()
        self.vector, self.lanes, self.registers = choose_vectors(
            nest, expressions, site.loops, axes, self.b.machine
        )
        self.walker = Walker(self.b, body_work(nest, expressions))
        tests = [site.loops.test(test) for expr in expressions for test in expr.tests]
        self.walker.cut(self.axes, tests, self.vector, self.lanes)

    def _arrange(self) -> _Arrangement:
        vector = self.vector
        inner = [a for a in self.axes if a.role == "reduced" or self.nest.is_running and a.role == "serial"]
        outer = [axis for axis in self.axes if axis not in inner and axis is not vector]
        parts = vector and components(self.nest, self.site.loops, self.axes, vector)
        outer = outer[:-1] if parts else outer
        inner.sort(key=lambda axis: axis is vector)
        trips = math.ceil(volume(self.axes) / volume(outer) / self.lanes)
        has_short_rows = vector and vector.role == "reduced" and trips <= _SHORT_ROW
        is_many = math.prod(axis.variable.extent for axis in outer) >= _MANY_ROWS
        rows = outer.pop() if has_short_rows and is_many and outer[-1].size >= self.lanes else None
        return _Arrangement(outer, rows, inner, parts, trips)

    @property
    def order(self) -> Hashable:
        """All that decides the bits of its totals."""
        if not any(value.dtype.is_float for each in self.nest.reductions for value in each.initial):
            return None
        _, rows, inner, _, _ = self._arrange()
        sharing = (self.lanes, self.registers, bool(rows)) if self.vector in inner else None
        loops = tuple((axis.size, *self.walker.cuts.get(axis.variable, ())) for axis in inner)
        return loops, sharing, self._most_turns()

    def emit(self, environment: Environment) -> None:
        if emit_transpose(self.site, self.nest, self.axes, environment):
            return
        vector, walker, is_running = self.vector, self.walker, self.nest.is_running
        if vector is None and emit_element_scatter(self.site, self.nest, self.axes, walker, environment):
            return
        outer, rows, inner, parts, trips = self._arrange()
        self.picked = (
            picked_rows(self.site, self.expressions, [*outer, *filter(None, [rows])], vector)
            if vector
            else []
        )

        def one_row(environment: Environment) -> None:
            if not rows:
                self._look_ahead(environment)
            if vector is None:
                self._along(inner, Place(environment))
            elif parts:
                walker.vector(
                    vector, environment, self.lanes, self.registers, lambda at: self._interleave(parts, at)
                )
            elif vector.role == "parallel":
                walker.vector(
                    vector, environment, self.lanes, self.registers, lambda at: self._along(inner, at)
                )
            elif is_running:
                self._running_across(vector, environment)
            elif rows:
                self._across_rows(rows, inner, environment)
            else:
                for reduction, values in zip(self.nest.reductions, self._across(inner, environment, 1)):
                    self._write(Point(self.site, Place(environment)), reduction, values)

        walker.scalar(outer, environment, one_row, trips * (rows.size if rows else 1))

    def _look_ahead(self, environment: Environment) -> None:
        for rows in self.picked:
            rows.fetch(self.site, environment)

    def _interleave(self, parts: Axis, place: Place) -> None:
        """Computes every component, and stores them together."""
        places = ({**place.environment, parts.variable: ix.constant(n)} for n in range(parts.size))
        points = [Point(self.site, place._replace(environment=each)) for each in places]
        values = [[point.value(store.value) for point in points] for store in self.nest.stores]
        for store, own in zip(self.nest.stores, values):
            points[0].store_interleaved(store.array, store.indices, own)

    def _start(self, place: Place) -> Totals:
        b, point = self.b, Point(self.site, place)
        return [
            [b.variable(b.splat(point.value(e), place.lanes)) for e in r.initial]
            for r in self.nest.reductions
        ]

    def _combine(self, reduction: Reduction, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        return call_computation(self.b, reduction.combiner, [*first, *second])

    def _after(self, before: Before, values: Sequence[Value]) -> Sequence[Value]:
        """A running total, from its value within a block."""
        return self._combine(self.nest.reductions[0], before, values) if before else values

    def _absorb(self, totals: Totals, others: Totals) -> None:
        for reduction, ours, theirs in zip(self.nest.reductions, totals, others):
            for total, value in zip(ours, self._combine(reduction, _read(ours), _read(theirs))):
                total.set(value)

    def _step(self, place: Place, totals: Totals, mask: Value | None = None, before: Before = None) -> None:
        """One evaluation of the body. All loads come before all stores, as results may overwrite operands."""
        b, point = self.b, Point(self.site, place)
        point.prefetch()
        values = [point.value(store.value) for store in self.nest.stores]
        for reduction, variables in zip(self.nest.reductions, totals):
            if term := reduction.product:
                (x, y), old = [*map(point.value, term.args)], _read(variables)
                new = [multiply_add(b, term.unit, x, y, old[0])]
            else:
                terms, old = [*map(point.value, reduction.values)], _read(variables)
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
        for array, value in zip(reduction.arrays, values):
            point.store(array, reduction.indices, value)

    def _first_blocked(self, axes: Sequence[Axis], lanes: int) -> tuple[int, int] | None:
        """If the sums are long: the position of the axis to cut into blocks, and their size."""
        # An axis may be a block of the vector's.
        is_vector = [self.vector is not None and axis.variable is self.vector.variable for axis in axes]
        steps = [lanes if each else 1 for each in is_vector]
        trips = [math.ceil(axis.size / step) for axis, step in zip(axes, steps)]
        longest = LONGEST_CHAIN * (1 if any(is_vector) else self._turns(axes))
        if math.prod(trips) <= longest or not needs_blocks(self.nest):
            return None
        chain, block_chain = 1, block_steps(math.prod(trips))
        for position in reversed(range(len(axes))):
            if chain * trips[position] > max(LONGEST_CHAIN, block_chain):
                return position, max(block_chain // chain, 1) * steps[position]
            chain *= trips[position]
        return None

    def _accumulate(
        self, axes: list[Axis], start: Place, run: Callable[[list[Axis], Environment, Totals, Before], None]
    ) -> list[list[Value]]:
        """The totals after `run` has covered the axes."""

        def cover(axes: list[Axis], outside: Environment, before: Before) -> Totals:
            totals, blocked = self._start(start), self._first_blocked(axes, start.lanes)

            def in_blocks(environment: Environment) -> None:
                with blocks(self.b, axes[position], size) as block:
                    so_far = self._after(before, _read(totals[0])) if self.nest.is_running else None
                    self._absorb(totals, cover([block, *axes[position + 1 :]], environment, so_far))

            if blocked:
                position, size = blocked
                self.walker.scalar(axes[:position], outside, in_blocks, LONGEST_CHAIN)
            else:
                run(axes, outside, totals, before)
            return totals

        return [*map(_read, cover(axes, {}, None))]

    def _most_turns(self) -> int:
        """A narrow, light body would wait on its totals, so several sets of them take turns."""
        reductions = self.nest.reductions
        is_light = self.walker.work <= 8 and self.registers < 4
        if not is_light or self.nest.is_running or not all(each.can_reorder for each in reductions):
            return 1
        return max(8 // (self.registers * len(reductions)), 1)

    def _turns(self, axes: Sequence[Axis]) -> int:
        is_long = axes and axes[-1].size >= 16 and isinstance(axes[-1].count, int)
        return self._most_turns() if is_long else 1

    def _along(self, inner: list[Axis], place: Place) -> None:
        """Each lane has a total of its own."""

        def run(axes: list[Axis], outside: Environment, totals: Totals, before: Before) -> None:
            def step(inside: Environment, turn: int = 0) -> None:
                at = place._replace(environment={**place.environment, **inside})
                self._step(at, sets[turn], before=before)

            sets = [totals, *(self._start(place) for _ in range(self._turns(axes) - 1))]
            if len(sets) == 1:
                return self.walker.scalar(axes, outside, step, self.registers)
            self.walker.scalar(
                axes[:-1],
                outside,
                lambda at: self.walker.in_turns(axes[-1], at, len(sets), step),
                LONGEST_CHAIN,
            )
            for turn in range(len(sets) - 1, 0, -1):
                self._absorb(sets[(turn - 1) // 2], sets[turn])

        for reduction, values in zip(self.nest.reductions, self._accumulate(inner, place, run)):
            if not reduction.is_running:
                self._write(Point(self.site, place), reduction, values)

    def _across(self, inner: list[Axis], environment: Environment, lanes_left: int) -> list[list[Value]]:
        """The lanes share a total. They are combined until `lanes_left` remain."""
        b, lanes, registers = self.b, self.lanes, self.registers

        def run(axes: list[Axis], outside: Environment, totals: Totals, before: Before) -> None:
            def step(place: Place) -> None:
                self._step(place, totals, place.mask)

            def row(inside: Environment) -> None:
                self.walker.vector(axes[-1], inside, lanes * registers, 1, step)

            self.walker.scalar(axes[:-1], {**environment, **outside}, row, math.ceil(axes[-1].size / lanes))

        def narrowed(reduction: Reduction, values: list[Value]) -> list[Value]:
            while (half := values[0].type.lanes // 2) >= lanes_left:
                low, high = ([b.shuffle(x, x, range(n, n + half)) for x in values] for n in (0, half))
                values = [b.splat(x, half) for x in self._combine(reduction, low, high)]
            return values

        totals = self._accumulate(inner, Place(environment, lanes * registers), run)
        return [*map(narrowed, self.nest.reductions, totals)]

    def _across_rows(self, rows: Axis, inner: list[Axis], environment: Environment) -> None:
        """As many rows as there are lanes at a time, so that each shuffle serves several of their totals."""
        b, lanes, high = self.b, self.lanes, rows.variable.high
        pitch = max(b.machine.vector_bytes, b.machine.integer_vector_bytes)
        is_even = rows.size % lanes == 0 == rows.variable.extent % lanes
        with b.loop(rows.start, rows.stop, lanes) as first:
            count = lanes if is_even else b.op("smin", rows.stop - first, lanes)
            with b.loop(0, count) as n:
                place = {**environment, rows.variable: ix.of(Known(first + n, 0, high))}
                self._look_ahead(place)
                totals = self._across(inner, place, lanes)
                slots = [[b.local(I8, pitch * lanes) for _ in values] for values in totals]
                for value, slot in zip(sum(totals, []), sum(slots, [])):
                    b.store(value, b.offset(slot, n * pitch))
            ramp = {**environment, rows.variable: ix.of(Known(first, 0, high, is_ramp=True))}
            point = Point(self.site, Place(ramp, lanes, None if is_even else b.first_lanes(count, lanes)))
            for reduction, values, own in zip(self.nest.reductions, totals, slots):
                level = [
                    [b.load(x.type, b.offset(s, n * pitch)) for x, s in zip(values, own)]
                    for n in range(lanes)
                ]
                while len(level) > 1:
                    distance, pairs = lanes // len(level), zip(level[::2], level[1::2])
                    halves = [zip(*(exchange(b, x, y, distance) for x, y in zip(*pair))) for pair in pairs]
                    level = [self._combine(reduction, *each) for each in halves]
                self._write(point, reduction, level[0])

    def _running_across(self, axis: Axis, environment: Environment) -> None:
        """A prefix within each vector in log(lanes) steps, then the carry from the vectors before it."""
        b, lanes, (reduction,) = self.b, self.lanes, self.nest.reductions
        start = Place(environment, lanes)
        neutral = [*map(b.opaque, _read(self._start(start)[0]))]

        def step(place: Place, carry: Sequence[Variable], before: Before) -> None:
            point = Point(self.site, place)
            values = [b.splat(point.value(expr), lanes) for expr in reduction.values]
            for distance in (1 << n for n in range(lanes.bit_length() - 1)):
                window = range(lanes - distance, 2 * lanes - distance)
                values = self._combine(
                    reduction, [b.shuffle(*pair, window) for pair in zip(neutral, values)], values
                )
            carried = _read(carry)
            self._write(point, reduction, self._after(before, self._combine(reduction, carried, values)))
            last = [b.shuffle(x, x, [lanes - 1] * lanes) for x in values]
            for variable, value in zip(carry, self._combine(reduction, carried, last)):
                variable.set(value)

        def run(axes: list[Axis], _: Environment, totals: Totals, before: Before) -> None:
            self.walker.vector(axes[0], environment, lanes, 1, lambda place: step(place, totals[0], before))

        self._accumulate([axis], start, run)


def _read(variables: Sequence[Variable]) -> list[Value]:
    return [variable.get() for variable in variables]
