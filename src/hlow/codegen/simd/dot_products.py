"""Emits a thin matmul as small tiles of dot products, with vectors along the depth."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.codegen.indices import Environment
from hlow.codegen.simd.points import Place, Point, Site
from hlow.codegen.simd.spans import Span, blocks, nested_blocks
from hlow.codegen.simd.transpose import exchange
from hlow.codegen.simd.walker import Walker
from hlow.kernel import formats
from hlow.kernel.builder import get_all
from hlow.kernel.ir import BOOL, I64, Value
from hlow.kernel.matrix_instructions import multiply_add
from hlow.nests.ir import Expr
from hlow.schedule.simd.dot_products import DotProducts
from hlow.schedule.simd.products import main_load


class DotProductEmitter:
    def __init__(self, site: Site, schedule: DotProducts) -> None:
        self.site, self.b, self.schedule, self.matmul = site, site.b, schedule, schedule.matmul
        self.reduction, self.width = self.matmul.reduction, schedule.tile_columns
        *self.outer_rows, self.row, self.column = site.along([*self.matmul.rows, self.matmul.column])
        self.walker = Walker(self.b, schedule.walk)

    def emit(self, resume: Value | None) -> None:
        b, matmul, sizes = self.b, self.matmul, self.schedule.depth_blocks
        is_one_block = resume is None and all(size >= axis.size for size, axis in zip(sizes, matmul.depths))
        for environment in self.walker.scalar(self.site.along(matmul.batch + matmul.outer_columns), {}):
            adds = b.variable(0 if resume is None else resume, BOOL)
            with nested_blocks(b, self.site.along(matmul.depths), sizes) as depths:
                self._multiply_block(depths, environment, None if is_one_block else adds.get())
                adds.set(1)

    def _multiply_block(self, depths: list[Span], outer: Environment, adds: Value | None) -> None:
        b, height = self.b, self.schedule.tile_rows
        for environment in self.walker.scalar(self.outer_rows, outer):
            # The streamed factor has the outer loop, so that each of its lines is fetched once.
            if self.schedule.streams_left:
                with blocks(b, self.row, height) as rows, blocks(b, self.column, self.width) as columns:
                    self._tile(rows, columns, depths, environment, adds)
            else:
                with blocks(b, self.column, self.width) as columns, blocks(b, self.row, height) as rows:
                    self._tile(rows, columns, depths, environment, adds)

    def _tile(
        self, rows: Span, columns: Span, depths: list[Span], outer: Environment, adds: Value | None
    ) -> None:
        down = self._places(rows, rows.size, outer)
        across = self._places(columns, self.width, outer)
        self._store(self._totals(down, across, depths), down, columns, adds)

    def _places(self, axis: Span, count: int, outer: Environment) -> list[Environment]:
        """Past the axis's end, its last point repeats."""
        values = [self.b.coerce(axis.start, I64) + n for n in range(count)]
        if not axis.is_even or count > axis.size:
            values = [self.b.op("smin", value, self.b.coerce(axis.stop, I64) - 1) for value in values]
        return [{**outer, axis.variable: axis.at(value)} for value in values]

    def _totals(
        self, down: Sequence[Environment], across: Sequence[Environment], depths: list[Span]
    ) -> list[Value]:
        """For each row, a vector of its sums with the columns. A further row finds what a bias adds."""
        b, matmul, unit, lanes = self.b, self.matmul, self.matmul.unit, self.schedule.lanes
        type = formats.storage_type(self.reduction.arrays[0].shape.dtype).times(lanes)
        sums = [[b.variable(0, type) for _ in across] for _ in range(len(down) + unit.flips_left)]
        flipped_zero = b.constant(unit.top_bits, type)
        for outer in self.walker.scalar(depths[:-1], {}):
            for place in self.walker.vector(depths[-1], outer, lanes):
                if self.schedule.prefetches and self.schedule.streams_left:
                    self._prefetch(matmul.left, self.row, down, place)
                elif self.schedule.prefetches:
                    self._prefetch(matmul.right, self.column, across, place)
                rights = [self._factor(matmul.right, place.at(at)) for at in across]
                for row, at in zip(sums, [*down, None]):
                    left = flipped_zero if at is None else self._factor(matmul.left, place.at(at))
                    for total, right in zip(row, rights):
                        total.set(multiply_add(b, unit, left, right, total.get()))
        totals = [self._add_lanes(get_all(row)) for row in sums]
        return [total - totals[-1] for total in totals[:-1]] if unit.flips_left else totals

    def _factor(self, factor: Expr, place: Place) -> Value:
        x = Point(self.site, place).value(factor)
        return x if place.mask is None else self.b.select(place.mask, x, 0)

    def _prefetch(self, factor: Expr, axis: Span, points: Sequence[Environment], place: Place) -> None:
        """The same places in the next tile."""
        load = main_load(factor)
        assert load
        address = self.site.loops.address_of(load)
        ahead = address + len(points) * address.terms.get(axis.variable, 0)
        for at in points:
            self.b.prefetch(self.site.locate(load.array, ahead, [], {**place.environment, **at}))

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
