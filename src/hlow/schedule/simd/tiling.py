"""Chooses a fusion's tile sizes, from its shapes, the machine's caches and a number of cores."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from hlow.hlo.shapes import ceil_div
from hlow.nests.forms import index_forms, quotients, split_factors
from hlow.nests.index import Index, Quotient, Var, volume
from hlow.nests.ir import Array, Nest, work
from hlow.nests.products import product_of
from hlow.schedule.simd.halos import halo_bytes
from hlow.schedule.simd.matmul_cost import MatmulCost
from hlow.schedule.simd.register_tiles import BLOCK_DEPTH, STREAMED_ROWS
from hlow.target.machine import LINE_BYTES, PARALLEL_CYCLES, Machine

TASK_CYCLES = 4_000  # less work than this is not worth claiming
_TASKS_FOR_EACH_CORE = 16
_CHUNKS_FOR_EACH_CORE = 8
_UNEVEN_TILES_FOR_EACH_CORE = 8
_SHARE_CYCLES_FOR_A_BYTE = 3  # of work for each byte of partial results, so that those stay a small part
_READ_FOR_A_SHARED_BYTE = 16
_SUMMED_ROWS = 8
_LONG_ROW = 256  # elements; each such row is a stream of its own, and a prefetcher follows only a few
_SHORTEST_RUN = 128
WIDEST_VECTOR = 16  # elements
USUAL_TILE_ROWS = 6  # of a register tile
_TILE_CYCLES = 400  # to claim a tile and set up its tables
_CROWDING_COST = 0.05  # of the time, whenever a tile's data double beyond their room in the cache
_TUNED_FACTORS = (2, 0.5, 4, 0.25)

_Axes = tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    """Along each of the fusion's shared axes."""

    extents: tuple[int, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]  # outermost first
    cycles: float  # a rough estimate, for all tiles together
    # Cut axes that some stages reduce. Their tiles are dealt into chunks, each with its own partial results.
    summed: tuple[int, ...] = ()
    most_chunks: int = 1

    @property
    def summed_tiles(self) -> int:
        return math.prod(map(self.tiles, self.summed))

    @property
    def chunk_tiles(self) -> int:
        return ceil_div(self.summed_tiles, self.most_chunks)

    @property
    def chunks(self) -> int:
        return ceil_div(self.summed_tiles, self.chunk_tiles)

    def tiles(self, axis: int) -> int:
        return ceil_div(self.extents[axis], self.sizes[axis])

    def tasks(self, axis: int) -> int:
        """The first summed axis counts the chunks, for all of them."""
        if axis not in self.summed:
            return self.tiles(axis)
        return self.chunks if axis == self.summed[0] else 1

    @property
    def count(self) -> int:
        return math.prod(map(self.tiles, self.order))

    @property
    def task_count(self) -> int:
        return math.prod(map(self.tasks, self.order))

    def resized(self, axis: int, size: int) -> Tiling:
        return self.with_sizes((*self.sizes[:axis], size, *self.sizes[axis + 1 :]))

    def with_sizes(self, sizes: tuple[int, ...]) -> Tiling:
        """The search calls it often, and `replace` is slow."""
        return Tiling(self.extents, sizes, self.order, self.cycles, self.summed, self.most_chunks)

    def with_axis(self, extent: int, size: int) -> Tiling:
        """With one more, innermost."""
        order = (*self.order, len(self.extents))
        return replace(self, extents=(*self.extents, extent), sizes=(*self.sizes, size), order=order)


class _Trial(NamedTuple):
    time: float
    sizes: tuple[int, ...]
    cuts: list[int]  # for each role of a matmul's axes


def nest_cycles(nest: Nest, machine: Machine) -> float:
    itemsize = max(array.shape.dtype.itemsize for array, _ in nest.writes())
    vectors = nest.size / machine.lanes(max(itemsize, 4))
    if nest.is_matmul:  # With its packing, a matmul reaches about half of its unit's peak.
        return 2 * vectors / product_of(nest).unit.per_cycle
    return vectors * (work(nest.expressions) + 3)


def mean_step(address: Index, variable: Var) -> float:
    """It is below one along codes that share a byte, and zero if data decide it."""
    if variable in address.terms:
        return abs(address.terms[variable])
    quotients = [(atom, factor) for atom, factor in address.terms.items() if isinstance(atom, Quotient)]
    return abs(sum(factor * mean_step(atom.dividend, variable) / atom.divisor for atom, factor in quotients))


def _is_gemv(nest: Nest) -> bool:
    return not nest.is_matmul and any(each.product for each in nest.reductions)


def _cut_rows_of_gemv(nest: Nest) -> Var | None:
    """The variable along the rows of a GEMV's matrix, if tiles take whole ones."""
    has_whole_rows = nest.tiled and nest.reduced.isdisjoint(nest.tiled)
    return nest.kept[-1] if _is_gemv(nest) and has_whole_rows and nest.kept[-1] in nest.tiled else None


def _footprints(nbytes: Iterable[tuple[_Axes, int]], tiling: Tiling) -> list[float]:
    """What is one tile's own, of arrays that these axes cut."""
    parts = [*map(operator.truediv, tiling.sizes, tiling.extents)]
    return [whole * math.prod(map(parts.__getitem__, along)) for along, whole in nbytes]


class Tiler:
    """It surveys the nests once, and can then choose for any number of cores."""

    def __init__(
        self, nests: Sequence[Nest], inner: Collection[Array], machine: Machine, cycles: float | None = None
    ) -> None:
        """The `inner` arrays exist one tile at a time. `cycles` stands in for the usual estimate."""
        self.nests, self.inner, self.machine = nests, inner, machine
        extents = tuple(variable.extent for variable in nests[0].tiled)
        self.axes = tuple(range(len(extents)))
        self.reduced = [axis for axis in self.axes if any(nest.tiled[axis] in nest.reduced for nest in nests)]
        cycles = cycles or sum(nest_cycles(nest, machine) for nest in nests)
        self.whole = Tiling(extents, extents, self.axes, cycles)
        # For each axis: what a tile's size must be a multiple of, and the least that it may be.
        self.multiple, self.least = [1] * len(extents), [1] * len(extents)
        # For each axis: the elements of the largest array that it cuts, and its step in that.
        self.largest, self.steps = [0] * len(extents), [0.0] * len(extents)
        # For each array: the axes that cut it, and the bytes of it that the fusion touches.
        self.touched: dict[Array, tuple[_Axes, int]] = {}
        self.long_runs: set[int] = set()  # axes that vectors will run along
        self.whole_lines: set[int] = set()  # axes along which threads must not share a cache line
        self.matmuls: list[MatmulCost] = []
        if extents and self.whole.cycles >= PARALLEL_CYCLES:
            most_points = max(nest.size for nest in nests)
            for nest in nests:
                self._survey(nest, most_points)
            self.matmuls = [MatmulCost(nest, inner, machine) for nest in nests if nest.is_matmul]
        self._surveyed_multiple = self.multiple

    def choose(self, cores: int, like: Tiling | None = None) -> Tiling:
        """With `like`, sums are cut up as they are there."""
        if not self.touched:
            return self.whole
        self.cores, self.like, extents = cores, like, self.whole.extents
        # Rows stay whole if other axes give enough tasks.
        runs = self.long_runs | {x for x in self.whole_lines if math.prod(extents) >= cores * extents[x]}
        self.least = [_SHORTEST_RUN if axis in runs else 1 for axis in self.axes]
        self.multiple = list(self._surveyed_multiple)
        tiling = self._for_matmuls() if self.matmuls else self._for_loops()
        cut = tuple(axis for axis in tiling.summed if tiling.tiles(axis) > 1)
        return replace(tiling, summed=cut, most_chunks=tiling.most_chunks if cut else 1)

    def neighbours(self, tiling: Tiling) -> list[tuple[int, ...]]:
        """Sizes that differ from these along one axis, which no nest sums."""
        self.choose(self.machine.cores)  # A matmul's limits on sizes are found on the way.
        found = [
            self._shrunk(tiling.resized(axis, extent), [axis], extent / (tiling.sizes[axis] * factor)).sizes
            for factor in _TUNED_FACTORS
            for axis, extent in enumerate(tiling.extents)
            if axis not in self.reduced
        ]
        return [sizes for sizes in dict.fromkeys(found) if sizes != tiling.sizes]

    def _align(self, axis: int, *multiples: int) -> None:
        self.multiple[axis] = math.lcm(self.multiple[axis], *multiples)

    def _survey(self, nest: Nest, most_points: int) -> None:
        forms = [form for form in index_forms(nest) if quotients([form])]
        for axis, variable in enumerate(nest.tiled):
            self._align(axis, *split_factors(forms, variable))
        rows = _cut_rows_of_gemv(nest)
        if rows and rows.extent >= _SHORTEST_RUN:  # Their sums are stored a vector at a time.
            self._align(nest.tiled.index(rows), WIDEST_VECTOR)
        for array, indices in nest.writes() + nest.reads():
            address, itemsize = array.address(indices), array.shape.dtype.itemsize
            size = min(volume(address.variables), array.shape.size)
            along = tuple(axis for axis, variable in enumerate(nest.tiled) if variable in address.variables)
            is_read_once = rows in address.variables and size > volume(nest.kept)
            self.touched[array] = along, 0 if is_read_once else size * itemsize
            is_dominant = 4 * size >= most_points
            is_far = not nest.is_matmul and size * itemsize > self.machine.l2_bytes
            for axis in along:
                step = mean_step(address, nest.tiled[axis]) or array.shape.size
                if size > self.largest[axis]:
                    self.largest[axis], self.steps[axis] = size, step
                if step <= 1 and is_dominant:
                    self._align(axis, WIDEST_VECTOR)
                    self.long_runs.add(axis)
                elif step <= 1 and (array.is_updated or is_far):
                    self._align(axis, LINE_BYTES // itemsize)
                    self.whole_lines.add(axis)

    @cached_property
    def _cut_bytes(self) -> Collection[tuple[_Axes, int]]:
        """Of all the arrays that each set of axes cuts."""
        totals: dict[_Axes, int] = {}
        for along, nbytes in self.touched.values():
            if along:
                totals[along] = totals.get(along, 0) + nbytes
        return totals.items()

    @cached_property
    def _handed_bytes(self) -> list[tuple[_Axes, int]]:
        return [each for each in map(self.touched.__getitem__, self.inner) if each[0]]

    def _shrunk(self, tiling: Tiling, axes: Sequence[int], factor: float) -> Tiling:
        """With a tile about `factor` times smaller. An axis is cut only if those before can go no lower."""
        for axis in axes:
            if factor <= 1.01:
                break
            extent, old, multiple = tiling.extents[axis], tiling.sizes[axis], self.multiple[axis]
            wanted = max(old / factor, self.least[axis])
            even = extent / math.ceil(extent / wanted)
            new = min(math.ceil(even / multiple) * multiple, old)
            factor = factor * new / old if wanted == self.least[axis] else 1
            tiling = tiling.resized(axis, new)
        return tiling

    def _start(self, order: Sequence[int]) -> Tiling:
        """One whole tile. It says which summed axes may be cut (split-K): some that the same nests sum."""
        tiling, like = replace(self.whole, order=tuple(order)), self.like
        if like:
            for axis in like.summed:
                tiling = tiling.resized(axis, like.sizes[axis])
            return replace(tiling, summed=like.summed, most_chunks=like.most_chunks)
        reduced = [axis for axis in order if axis in self.reduced]
        if not reduced:
            return tiling
        longest = max(reduced, key=tiling.extents.__getitem__)
        sums = self._sums(next((x for x in reduced if tiling.extents[x] >= _CHUNKS_FOR_EACH_CORE), longest))
        summed = tuple(axis for axis in reduced if self._sums(axis) == sums)
        if (chunks := self._affordable_chunks(sums, _CHUNKS_FOR_EACH_CORE * self.cores)) == 1:
            return tiling
        # Each tile loads and stores its share, so it must sum several rows in between.
        rows_in_a_step = min(volume(nest.reduced) for nest in sums)
        for axis in summed:
            rows_in_a_step //= tiling.extents[axis]
            least = _SUMMED_ROWS // rows_in_a_step
            if self.matmuls:  # Beside those, even a share for each tile may be a small part of the work.
                least = min(least, ceil_div(tiling.extents[axis], self._affordable_chunks(sums, math.inf)))
            self.least[axis] = max(self.least[axis], least)
        return replace(tiling, summed=summed, most_chunks=chunks)

    def _affordable_chunks(self, sums: Sequence[Nest], most: float) -> int:
        """A power of two."""
        share_bytes = sum(x.shape.nbytes for nest in sums for each in nest.reductions for x in each.arrays)
        affordable = self.whole.cycles / (_SHARE_CYCLES_FOR_A_BYTE * share_bytes)
        if any(map(_is_gemv, sums)):
            # Narrow weights take far more work for a byte, and memory sets the pace.
            read_bytes = sum(nbytes for _, nbytes in self.touched.values())
            affordable_in_memory = max(read_bytes / (_READ_FOR_A_SHARED_BYTE * share_bytes), self.cores)
            affordable = min(affordable, affordable_in_memory)
        return 1 << max(int(min(affordable, most)), 1).bit_length() - 1

    def _cuttable(self, tiling: Tiling) -> list[int]:
        summed = () if self.like else tiling.summed
        return [axis for axis in tiling.order if axis not in self.reduced or axis in summed]

    def _sums(self, axis: int) -> tuple[Nest, ...]:
        return tuple(nest for nest in self.nests if nest.tiled[axis] in nest.reduced)

    def _for_loops(self) -> Tiling:
        """Enough tiles for the cores, and small enough for the first cache if their data are used again."""
        tiling = self._start(sorted(self.axes, key=lambda axis: -self.steps[axis]))
        cuttable = self._cuttable(tiling)
        is_revisited = len(self.nests) > 1 or bool(tiling.summed)
        room = self.machine.l1_bytes * (1 if is_revisited else 4)
        tasks = min(_TASKS_FOR_EACH_CORE * self.cores, tiling.cycles / TASK_CYCLES)
        tiling = self._shrunk(tiling, cuttable, max(tasks, sum(_footprints(self._cut_bytes, tiling)) / room))
        for axis in () if self.like else tiling.summed:
            if self.steps[axis] >= _LONG_ROW:
                tiling = self._shrunk(tiling, [axis], tiling.sizes[axis] / self.least[axis])
        return tiling

    @cached_property
    def _other_cycles(self) -> float:
        return sum(nest_cycles(nest, self.machine) for nest in self.nests if not nest.is_matmul) / 2

    def _matmul_time(self, tiling: Tiling) -> float:
        """In cycles. The constants were fitted to times on two cores."""
        l2_bytes, other_cycles = self.machine.l2_bytes, self._other_cycles
        cycles = other_cycles + sum(each.cycles(tiling.sizes, self.cores) for each in self.matmuls)
        if len(self.nests) > 1:  # The other nests slow down as their tiles outgrow the second cache.
            cycles += other_cycles * min(sum(_footprints(self._cut_bytes, tiling)) / l2_bytes / 4, 0.5)
        time = cycles * self._slowest_share(tiling) + _TILE_CYCLES * tiling.count / self.cores
        # What one nest hands the next should leave half of that cache to the factors.
        handed_on = sum(sorted(_footprints(self._handed_bytes, tiling))[-2:])
        padding = (each.nest for each in self.matmuls if each.nest.halo)
        halo = max((halo_bytes(nest, dict(zip(nest.tiled, tiling.sizes))) for nest in padding), default=0)
        crowding = max((handed_on + halo) / (l2_bytes / 2), 1)
        return time * (1 + _CROWDING_COST * math.log2(crowding))

    def _slowest_share(self, tiling: Tiling) -> float:
        """The part of all the work that the last core to finish will have done."""
        tasks, cores = tiling.task_count, self.cores
        one_task = min(tiling.chunk_tiles * math.prod(tiling.sizes) / math.prod(tiling.extents), 1)
        if_dealt_out = math.ceil(tasks / cores) * one_task
        if_stolen = 1 / cores + one_task / 2 if tasks > cores else 1
        straggling = one_task / 2.5  # No core is as quick as another for long.
        return min(if_dealt_out, if_stolen) + straggling

    def _for_matmuls(self) -> Tiling:
        main = max(self.matmuls, key=lambda each: each.nest.size)
        batch, rows, columns, depth = main.roles
        tiled = main.nest.tiled
        roles = [[tiled.index(v) for v in role if v in tiled] for role in (batch, columns, rows)]
        roles[0] += [axis for axis in self.axes if tiled[axis] in depth]
        for each in self.matmuls:  # Panels and blocks of the depth must not straddle tiles.
            for axis, variable in enumerate(each.nest.tiled):
                if variable in each.nest.reduced and variable.extent > BLOCK_DEPTH:
                    self._align(axis, BLOCK_DEPTH)
                elif variable is each.minor:
                    self._align(axis, each.width)
                    self.least[axis] = each.width
        if rows and rows[-1] in tiled:
            axis = tiled.index(rows[-1])
            self.least[axis] = max(self.least[axis], 2 * USUAL_TILE_ROWS)
            if self.multiple[axis] <= WIDEST_VECTOR:  # Or a tile would have to be three panels high.
                # Where register tiles of 4 rows are as quick as those of 6, nearly any even number suits one.
                height = 2 if self.machine.has_wide_second_cache else USUAL_TILE_ROWS
                self._align(axis, 2 * main.unit.tile_side or height)
        # A few rows stream the right factor in shallow blocks, whose cost each tile of them bears.
        is_streamed = main.is_right_far and main.all_rows <= STREAMED_ROWS
        if self.like and is_streamed and main.all_columns >= self.cores * main.width and roles[1]:
            for axis in roles[2]:
                self.least[axis] = self.whole.extents[axis]
        whole = self._start([axis for role in roles for axis in role])
        # However few the rows turn out to be, each core then has columns of its own.
        return self._search(whole, roles, [1, self.cores if any(v.is_limited for v in rows) else 1, 1])

    def _search(self, whole: Tiling, roles: Sequence[Sequence[int]], first_cuts: list[int]) -> Tiling:
        """Halves the tile along whichever role gains most, and keeps the best size on the way down."""
        cuttable = self._cuttable(whole)

        @cache
        def cut(role: int, count: int) -> tuple[int, ...]:
            return self._shrunk(whole, [axis for axis in roles[role] if axis in cuttable], count).sizes

        def sizes_of(cuts: list[int]) -> tuple[int, ...]:
            return tuple(map(min, *map(cut, range(3), cuts)))  # Each axis has one role.

        def trial(sizes: tuple[int, ...], cuts: list[int]) -> _Trial:
            return _Trial(self._matmul_time(whole.with_sizes(sizes)), sizes, cuts)

        best = current = trial(sizes_of(first_cuts), first_cuts)
        # A few tiles divide unevenly among the cores, so a rise there says nothing about finer ones.
        few = _UNEVEN_TILES_FOR_EACH_CORE * self.cores
        while current.time < 1.02 * best.time or math.prod(current.cuts) < few:
            halvings = [[n * 2 if r == role else n for r, n in enumerate(current.cuts)] for role in range(3)]
            finer = [trial(sizes, cuts) for cuts in halvings if (sizes := sizes_of(cuts)) != current.sizes]
            if not finer:
                break
            current = min(finer)
            best = min(best, current)
        return whole.with_sizes(best.sizes)
