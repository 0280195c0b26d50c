"""`x @ w.T` where one factor is thin: vectors run along the depth, and the other factor streams past once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.codegen.simd.axes import Axis, blocks, volume
from hlow.codegen.simd.factors import main_load
from hlow.codegen.simd.points import Environment, Known, Place, Point, Site
from hlow.codegen.simd.product import Product
from hlow.codegen.simd.transpose import exchange
from hlow.codegen.simd.walker import Walker
from hlow.kernel import formats
from hlow.kernel.ir import BOOL, I64, Value
from hlow.kernel.matrix_instructions import bias, multiply_add
from hlow.nests import index as ix
from hlow.nests.ir import Expr, Nest
from hlow.target.matrix_units import has_few_columns, has_few_rows

_BLOCK_BYTES = 2048, 4096  # of each row: the least that memory delivers quickly, and the most worth having
_HEIGHT, _WIDTH = 4, 4


def _even_part(size: int, most: int, multiple: int = 1) -> int:
    return math.ceil(size / math.ceil(size / most) / multiple) * multiple


class DotProductEmitter(Product):
    def __init__(self, site: Site, nest: Nest) -> None:
        super().__init__(site, nest)
        machine = self.b.machine
        self.lanes = self.unit.lanes(machine)
        self.width = _WIDTH if machine.vector_registers >= 32 else _WIDTH // 2
        self.is_biased = self.unit.flips_left
        self.all_columns = math.prod(axis.variable.extent for axis in (*self.outer_columns, self.column))
        self.streams_left = self.all_columns < self.all_rows

    @property
    def pays(self) -> bool:
        if not self.has_minor_column or not self.rows or self.lanes < self.width:
            return False
        depth = volume(self.depths)
        is_thin = has_few_rows(self.all_rows, depth) or has_few_columns(self.all_columns, depth, self.lanes)
        is_deep = self.depths[-1].size >= 2 * self.lanes
        return is_thin and is_deep and all(map(self._runs_along_depth, (self.left, self.right)))

    @property
    def order(self) -> tuple[int, ...]:
        """All that decides the bits of a result."""
        return tuple(axis.size for axis in self.depths)

    def _runs_along_depth(self, factor: Expr) -> bool:
        address = self._address(main_load(factor))
        return address is not None and address.stride(self.depths[-1].variable) == 1

    def _depth_block_sizes(self) -> list[int]:
        share = self.b.machine.l1_bytes // 2 // min(self.all_rows, self.all_columns)
        nbytes = min(max(share, _BLOCK_BYTES[0]), _BLOCK_BYTES[1])
        room, sizes = nbytes // self.element.nbytes, []
        for axis in reversed(self.depths):
            sizes.append(_even_part(axis.size, room, self.lanes if axis is self.depths[-1] else 1))
            room = max(room // axis.size, 1)
        return sizes[::-1]

    def emit(self, resume: Value | None) -> None:
        """`resume`, if given, is true when the result already holds sums to add to."""
        b, sizes = self.b, self._depth_block_sizes()
        is_one_block = resume is None and all(size >= axis.size for size, axis in zip(sizes, self.depths))

        def one_product(environment: Environment) -> None:
            adds = b.variable(0 if resume is None else resume, BOOL)
            with self._depth_blocks(sizes) as depths:
                self._multiply_block(depths, environment, None if is_one_block else adds.get())
                adds.set(1)

        Walker(b).scalar(self.batch + self.outer_columns, {}, one_product)

    def _multiply_block(self, depths: list[Axis], environment: Environment, adds: Value | None) -> None:
        b, axes = (
            self.b,
            [(self.rows[-1], _even_part(self.rows[-1].size, _HEIGHT)), (self.column, self.width)],
        )
        order = 1 if self.streams_left else -1

        def one_run(environment: Environment) -> None:
            with blocks(b, *axes[::order][0]) as outer, blocks(b, *axes[::order][1]) as inner:
                rows, columns = (outer, inner)[::order]
                down = self._places(rows, rows.size, environment)
                totals = self._totals(down, self._places(columns, self.width, environment), depths)
                self._store(totals, down, columns, adds)

        Walker(b).scalar(self.rows[:-1], environment, one_run)

    def _places(self, axis: Axis, count: int, outer: Environment) -> list[Environment]:
        """Past the axis's end, its last point repeats."""
        values = [self.b.coerce(axis.start, I64) + n for n in range(count)]
        if not axis.is_even or count > axis.size:
            values = [self.b.op("smin", value, self.b.coerce(axis.stop, I64) - 1) for value in values]
        return [{**outer, axis.variable: ix.of(Known(value, 0, axis.variable.high))} for value in values]

    def _totals(
        self, down: Sequence[Environment], across: Sequence[Environment], depths: list[Axis]
    ) -> list[Value]:
        """For each row, a vector of its sums with the columns. A further row finds what a bias adds."""
        b, type = self.b, self.total.times(self.lanes)
        sums = [[b.variable(0, type) for _ in across] for _ in range(len(down) + self.is_biased)]

        def step(place: Place) -> None:
            def value(factor: Expr, at: Environment) -> Value:
                x = Point(self.site, place._replace(environment={**place.environment, **at})).value(factor)
                return x if place.mask is None else b.select(place.mask, x, 0)

            if self.streams_left:
                self._prefetch(self.left, self.rows[-1], down, place)
            else:
                self._prefetch(self.right, self.column, across, place)
            rights = [value(self.right, at) for at in across]
            for row, at in zip(sums, [*down, None]):
                left = b.constant(0, type) if at is None else value(self.left, at)
                left = left ^ bias(b, type) if self.is_biased else left
                for total, right in zip(row, rights):
                    total.set(multiply_add(b, self.unit, left, right, total.get()))

        Walker(b).scalar(depths[:-1], {}, lambda at: Walker(b).vector(depths[-1], at, self.lanes, 1, step))
        totals = [self._add_lanes([total.get() for total in row]) for row in sums]
        return [total - totals[-1] for total in totals[:-1]] if self.is_biased else totals

    def _prefetch(self, factor: Expr, axis: Axis, points: Sequence[Environment], place: Place) -> None:
        """The same places in the next tile, whose runs are too short for the hardware to find in time."""
        address = self._address(load := main_load(factor))
        if load and address and load.array.shape.nbytes > self.b.machine.l2_bytes:
            ahead = address + len(points) * address.terms.get(axis.variable, 0)
            start, element = self.site.pointers[load.array], formats.storage_type(load.dtype)
            for at in points:
                point = Point(self.site, Place({**place.environment, **at}))
                self.b.prefetch(point.locate(start, ahead, element)[0])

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
        self, totals: list[Value], down: Sequence[Environment], columns: Axis, adds: Value | None
    ) -> None:
        b, array, indices = self.b, self.reduction.arrays[0], self.reduction.indices
        ramp = ix.of(Known(b.coerce(columns.start, I64), 0, columns.variable.high, is_ramp=True))
        is_full = columns.is_even and columns.size == self.width
        mask = None if is_full else b.first_lanes(columns.count, self.width)
        points = [Point(self.site, Place({**at, columns.variable: ramp}, self.width, mask)) for at in down]
        if adds is not None:  # Every load comes first, as a row may repeat.
            before = [point.load(array, indices, is_fresh=True) for point in points]
            totals = [b.select(adds, old + total, total) for old, total in zip(before, totals)]
        for total, point in zip(totals, points):
            point.store(array, indices, total)
