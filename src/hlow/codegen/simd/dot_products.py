"""Emits a thin matmul as small tiles of dot products, with vectors along the depth."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hlow.codegen.indices import Environment, run_time
from hlow.codegen.simd.packing import pack
from hlow.codegen.simd.points import Place, Point, Site
from hlow.codegen.simd.spans import Span, blocks, nested_blocks
from hlow.codegen.simd.transpose import exchange
from hlow.codegen.simd.walker import Walker
from hlow.kernel import formats
from hlow.kernel.builder import get_all
from hlow.kernel.ir import BOOL, I64, Value
from hlow.kernel.matrix_instructions import multiply_add
from hlow.nests import index as ix
from hlow.nests.index import Atom, Index, Var
from hlow.nests.ir import Expr
from hlow.schedule.simd.dot_products import DotProducts
from hlow.schedule.simd.packing import BlockCopy
from hlow.schedule.simd.streams import Stream
from hlow.target.machine import LINE_BYTES


class DotProductEmitter:
    def __init__(self, site: Site, schedule: DotProducts) -> None:
        self.site, self.b, self.schedule, self.matmul = site, site.b, schedule, schedule.matmul
        self.reduction, self.width = self.matmul.reduction, schedule.tile_columns
        rows = site.along(self.matmul.rows) or [Span(Var(1), 1, start=0, stop=1)]
        *self.outer_rows, self.row = rows
        self.column = site.spans[self.matmul.column.variable]
        self.walker = Walker(self.b, schedule.walk)

    def emit(self, resume: Value | None) -> None:
        matmul, schedule = self.matmul, self.schedule
        for environment in self.walker.scalar(self.site.along(matmul.batch + matmul.outer_columns), {}):
            if copy := schedule.thin_copy:
                self._pack(copy, schedule.thin_at, self.site.along(copy.axes), environment)
            if schedule.reads_rows_whole:
                for tile in self._tiles(environment):
                    for depths, adds in self._depth_blocks(resume):
                        self._tile(*tile, depths, adds)
            else:
                for depths, adds in self._depth_blocks(resume):
                    for tile in self._tiles(environment):
                        self._tile(*tile, depths, adds)

    def _pack(self, copy: BlockCopy, offset: int, block: Sequence[Span], outer: Environment) -> None:
        pack(self.site, copy, self.b.scratch(offset), block, outer)
        self.site = replace(self.site, since=self.b.mark())

    def _depth_blocks(self, resume: Value | None) -> Iterator[tuple[list[Span], Value | None]]:
        """Each with whether it adds to the result, or None if it never does."""
        b, depths, sizes = self.b, self.matmul.depths, self.schedule.depth_blocks
        is_one_block = resume is None and all(size >= axis.size for size, axis in zip(sizes, depths))
        adds = b.variable(0 if resume is None else resume, BOOL)
        with nested_blocks(b, self.site.along(depths), sizes) as spans:
            yield spans, None if is_one_block else adds.get()
            adds.set(1)

    def _tiles(self, outer: Environment) -> Iterator[tuple[Span, Span, Environment]]:
        b, height = self.b, self.schedule.tile_rows
        for environment in self.walker.scalar(self.outer_rows, outer):
            # The streamed factor has the outer loop, so that each of its lines is fetched once.
            if self.schedule.streams_left:
                with blocks(b, self.row, height) as rows, blocks(b, self.column, self.width) as columns:
                    yield rows, columns, environment
            else:
                with blocks(b, self.column, self.width) as columns, blocks(b, self.row, height) as rows:
                    yield rows, columns, environment

    def _tile(
        self, rows: Span, columns: Span, outer: Environment, depths: list[Span], adds: Value | None
    ) -> None:
        for scale in self.schedule.scales:
            self._pack(scale.copy, scale.at, [columns, depths[0]], outer)
        down = self._places(rows, rows.size, outer)
        across = self._places(columns, self.width, outer)
        self._store(self._totals(down, across, depths), down, columns, adds)

    def _places(self, axis: Span, count: int, outer: Environment) -> list[Environment]:
        """Past the axis's end, its last point repeats."""
        b, start = self.b, self.b.coerce(axis.start, I64)
        if axis.is_even and count <= axis.size:  # Then all share one address register.
            first = run_time(start, 0, axis.variable.high - (count - 1))
            return [{**outer, axis.variable: first + n} for n in range(count)]
        last = b.coerce(axis.stop, I64) - 1
        return [{**outer, axis.variable: axis.at(b.op("smin", start + n, last))} for n in range(count)]

    def _trips(self, depths: list[Span]) -> Iterator[list[Place]]:
        """For each trip of the innermost loop, its vectors."""
        schedule, lanes = self.schedule, self.schedule.lanes
        looped, unrolled = depths[: len(schedule.looped)], depths[len(schedule.looped) :]
        lane = run_time(self.b.constant(0), 0, lanes - 1, is_ramp=True)
        choices = [
            [lane + n for n in range(0, axis.size, lanes)]
            if axis.variable is schedule.vector.variable
            else [*map(ix.constant, range(axis.size))]
            for axis in unrolled
        ]
        variables: list[Atom] = [axis.variable for axis in unrolled]
        copies = [dict(zip(variables, each)) for each in itertools.product(*choices)]
        is_vector_looped = looped and looped[-1].variable is schedule.vector.variable
        for outer in self.walker.scalar(looped[:-1] if is_vector_looped else looped, {}):
            firsts = (
                self.walker.vector(looped[-1], outer, lanes) if is_vector_looped else [Place(outer, lanes)]
            )
            for place in firsts:
                yield [place.at(copy) for copy in copies]

    def _totals(
        self, down: Sequence[Environment], across: Sequence[Environment], depths: list[Span]
    ) -> list[Value]:
        """For each row, a vector of its sums with the columns. A further row finds what a bias adds."""
        b, matmul, unit, schedule = self.b, self.matmul, self.matmul.unit, self.schedule
        type = formats.storage_type(self.reduction.arrays[0].shape.dtype).times(schedule.lanes)
        height = len(down) + unit.flips_left
        sets = [[[b.variable(0, type) for _ in across] for _ in range(height)] for _ in range(schedule.turns)]
        flipped_zero = b.constant(unit.top_bits, type)
        for places in self._trips(depths):
            for stream in schedule.streams:
                self._prefetch(stream, down if schedule.streams_left else across, places[0])
            for place, sums in zip(places, itertools.cycle(sets)):
                rights = [self._factor(matmul.right, place.at(at)) for at in across]
                for row, at in zip(sums, [*down, None]):
                    left = flipped_zero if at is None else self._factor(matmul.left, place.at(at))
                    for total, right in zip(row, rights):
                        total.set(multiply_add(b, unit, left, right, total.get()))
        rows = ([functools.reduce(operator.add, get_all(each)) for each in zip(*row)] for row in zip(*sets))
        totals = [*map(self._add_lanes, rows)]
        return [total - totals[-1] for total in totals[:-1]] if unit.flips_left else totals

    def _factor(self, factor: Expr, place: Place) -> Value:
        point = Point(self.site, place)
        if factor is self.matmul.right:
            point.known |= {scale.value: point.value(scale.staged) for scale in self.schedule.scales}
        x = point.value(factor)
        return x if place.mask is None else self.b.select(place.mask, x, 0)

    def _prefetch(self, stream: Stream, points: Sequence[Environment], place: Place) -> None:
        address, nbytes = stream.address + stream.ahead, stream.trip_bytes
        if stream.is_dense:  # The tile uses up its run this many times as fast as any one row.
            depths = {axis.variable for axis in self.matmul.depths}
            along = Index({atom: factor for atom, factor in address.terms.items() if atom in depths})
            address, nbytes, points = address + along * (len(points) - 1), nbytes * len(points), points[:1]
        for at in points:
            start = self.site.locate(stream.array, address, [], {**place.environment, **at})
            for offset in range(0, nbytes, LINE_BYTES):
                self.b.prefetch(self.b.offset(start, offset))

    def _add_lanes(self, vectors: list[Value]) -> Value:
        """Lane n of the result is the sum of vector n."""
        b, distance = self.b, 1
        while len(vectors) > 1:
            vectors = [b.op("add", *exchange(b, x, y, distance)) for x, y in zip(vectors[::2], vectors[1::2])]
            distance *= 2
        (x,) = vectors
        while (half := x.type.lanes // 2) >= distance:
            x = b.shuffle(x, x, range(half)) + b.shuffle(x, x, range(half, 2 * half))
        return x

    def _store(
        self, totals: list[Value], down: Sequence[Environment], columns: Span, adds: Value | None
    ) -> None:
        b, array, indices = self.b, self.reduction.arrays[0], self.reduction.indices
        ramp = columns.at(b.coerce(columns.start, I64), is_ramp=True)
        is_full = columns.is_even and columns.size == self.width
        mask = None if is_full else b.first_lanes(columns.count, self.width)
        points = [Point(self.site, Place({**at, columns.variable: ramp}, self.width, mask)) for at in down]
        if adds is not None:  # Every load comes first, as a row may repeat.
            before = [point.load(array, indices, is_fresh=True) for point in points]
            totals = [b.select(adds, old + total, total) for old, total in zip(before, totals)]
        for total, point in zip(totals, points):
            point.store(array, indices, total)
