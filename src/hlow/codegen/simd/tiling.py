"""Chooses a fusion's tile sizes, from its shapes, the machine's caches and a number of cores."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hlow.codegen.simd.halo import halo_bytes
from hlow.codegen.simd.matmul import BLOCK_DEPTH
from hlow.codegen.simd.matmul_cost import MatmulCost
from hlow.nests.forms import index_forms, split_factors
from hlow.nests.ir import Array, Nest, work
from hlow.target.machine import PARALLEL_CYCLES, Machine

# What tuning tries: tiles as if for this many times the cores, and this many times the cache.
VARIANTS = [(1, 1), (1, 4), (1, 0.25), (4, 1), (4, 4), (16, 0.5)]

_TASK_CYCLES = 4_000  # less work than this is not worth claiming
_TASKS_FOR_EACH_CORE = 16
_CHUNKS_FOR_EACH_CORE = 8
_UNEVEN_TILES_FOR_EACH_CORE = 8
_SHARE_CYCLES_FOR_A_BYTE = 3  # of work for each byte of partial results, so that those stay a small part
_SUMMED_ROWS = 8
_LONG_ROW = 256  # elements; each such row is a stream of its own, and a prefetcher follows only a few
_SHORTEST_RUN = 128
_TILE_CYCLES = 400


@dataclass
class Tiling:
    extents: list[int]
    sizes: list[int]
    order: list[int]  # outermost first
    cycles: float
    # A cut axis that some stages reduce. Its tiles are dealt into chunks, each with its own partial results.
    summed: int | None = None
    most_chunks: int = 1

    @property
    def chunk_tiles(self) -> int:
        return 1 if self.summed is None else math.ceil(self.tiles(self.summed) / self.most_chunks)

    def tiles(self, axis: int) -> int:
        return math.ceil(self.extents[axis] / self.sizes[axis])

    def tasks(self, axis: int) -> int:
        return math.ceil(self.tiles(axis) / (self.chunk_tiles if axis == self.summed else 1))

    @property
    def count(self) -> int:
        return math.prod(map(self.tiles, self.order))


class _Trial(NamedTuple):
    time: float
    sizes: list[int]
    cuts: list[int]  # for each role of a matmul's axes


def _volume(nest: Nest) -> int:
    return math.prod(variable.extent for variable in nest.variables)


def nest_cycles(nest: Nest, machine: Machine) -> float:
    itemsize = max(array.shape.dtype.itemsize for array, _ in nest.writes())
    vectors = _volume(nest) / machine.lanes(max(itemsize, 4))
    return vectors if nest.is_matmul else vectors * (work(nest.expressions()) + 3)


class _Tiler:
    def __init__(
        self, nests: Sequence[Nest], scratch: Collection[Array], machine: Machine, like: Tiling | None
    ) -> None:
        self.nests, self.scratch, self.machine = nests, scratch, machine
        self.like = like
        extents = [variable.extent for variable in nests[0].tiled]
        self.axes = range(len(extents))
        self.tiling = Tiling(
            extents, list(extents), list(self.axes), sum(nest_cycles(nest, machine) for nest in nests)
        )
        self.multiple, self.least = [1] * len(extents), [1] * len(extents)
        self.weight = [(0, 0)] * len(extents)
        # For each array: the bytes that the fusion touches, and the axes that cut them.
        self.touched: dict[Array, tuple[int, list[int]]] = {}
        if extents and self.tiling.cycles >= PARALLEL_CYCLES:
            for nest in nests:
                self._survey(nest)

    def _survey(self, nest: Nest) -> None:
        forms = index_forms(nest)
        for axis, variable in enumerate(nest.tiled):
            self.multiple[axis] = math.lcm(self.multiple[axis], *split_factors(forms, variable))
        for array, indices in nest.writes() + nest.reads():
            address = array.address(indices)
            size = min(math.prod(variable.extent for variable in address.variables), array.shape.size)
            along = [axis for axis, variable in enumerate(nest.tiled) if variable in address.variables]
            self.touched[array] = size * array.shape.dtype.itemsize, along
            is_far = not nest.is_matmul and self.touched[array][0] > self.machine.l2_bytes
            for axis in along:
                step = abs(address.terms.get(nest.tiled[axis], array.shape.size))
                self.weight[axis] = max(self.weight[axis], (size, step), key=lambda pair: pair[0])
                if step == 1 and 4 * size >= max(map(_volume, self.nests)):
                    self.least[axis], self.multiple[axis] = _SHORTEST_RUN, math.lcm(self.multiple[axis], 16)
                elif step == 1 and (array.is_updated or is_far):
                    # Threads must not share a cache line. Rows stay whole if other axes give enough tasks.
                    self.multiple[axis] = math.lcm(self.multiple[axis], 64 // array.shape.dtype.itemsize)
                    if math.prod(self.tiling.extents) >= self.machine.cores * self.tiling.extents[axis]:
                        self.least[axis] = _SHORTEST_RUN

    def footprint(self, arrays: Collection[Array]) -> float:
        tiling = self.tiling
        parts = [size / extent for size, extent in zip(tiling.sizes, tiling.extents)]
        shares = [self.touched[array] for array in arrays]
        return sum(nbytes * math.prod([parts[axis] for axis in along]) for nbytes, along in shares if along)

    def volume(self, axes: Sequence[int]) -> int:
        return math.prod(self.tiling.sizes[axis] for axis in axes)

    def shrink(self, axes: Sequence[int], factor: float) -> None:
        """Makes the tile about `factor` times smaller, cutting the outermost of these axes first."""
        sizes, extents = self.tiling.sizes, self.tiling.extents
        for axis in axes:
            if factor <= 1.01:
                return
            wanted = max(sizes[axis] / factor, self.least[axis])
            even = extents[axis] / math.ceil(extents[axis] / wanted)
            size = min(math.ceil(even / self.multiple[axis]) * self.multiple[axis], sizes[axis])
            factor = factor * size / sizes[axis] if wanted == self.least[axis] else 1
            sizes[axis] = size

    def cuttable(self, order: Sequence[int]) -> list[int]:
        """The axes, less all but one of those that some stage reduces."""
        tiling, cores = self.tiling, self.machine.cores
        reduced = [a for a in order if any(nest.tiled[a] in nest.reduced for nest in self.nests)]
        if like := self.like:
            if like.summed is not None:
                tiling.summed, tiling.most_chunks = like.summed, like.most_chunks
                tiling.sizes[like.summed] = like.sizes[like.summed]
            return [axis for axis in order if axis not in reduced]
        if reduced:
            axis = next(
                (a for a in reduced if tiling.extents[a] >= 8), max(reduced, key=tiling.extents.__getitem__)
            )
            sums = [nest for nest in self.nests if nest.tiled[axis] in nest.reduced]
            totals = sum(
                array.shape.nbytes for nest in sums for each in nest.reductions for array in each.arrays
            )
            chunks = int(
                min(tiling.cycles / (_SHARE_CYCLES_FOR_A_BYTE * totals), _CHUNKS_FOR_EACH_CORE * cores)
            )
            if chunks > 1:
                inside = (
                    min(math.prod(v.extent for v in nest.reduced) for nest in sums) // tiling.extents[axis]
                )
                self.least[axis] = max(self.least[axis], _SUMMED_ROWS // inside)
                tiling.summed, tiling.most_chunks = axis, 1 << chunks.bit_length() - 1
        return [axis for axis in order if axis not in reduced or axis == tiling.summed]

    def for_loops(self) -> None:
        tiling = self.tiling
        tiling.order.sort(key=lambda axis: -self.weight[axis][1])
        axes = self.cuttable(tiling.order)
        is_revisited = len(self.nests) > 1 or tiling.summed is not None
        room = self.machine.l1_bytes * (1 if is_revisited else 4)
        tasks = min(_TASKS_FOR_EACH_CORE * self.machine.cores, tiling.cycles / _TASK_CYCLES)
        self.shrink(axes, max(tasks, self.footprint(self.touched) / room))
        if (axis := tiling.summed) is not None and not self.like and self.weight[axis][1] >= _LONG_ROW:
            self.shrink([axis], tiling.sizes[axis] / self.least[axis])

    def _matmul_time(self, matmuls: Sequence[MatmulCost], other_cycles: float) -> float:
        tiling, machine = self.tiling, self.machine
        sized = [(each, dict(zip(each.nest.tiled, tiling.sizes))) for each in matmuls]
        cycles = other_cycles + sum(each.cycles(sizes) for each, sizes in sized)
        live = sorted(self.footprint([array]) for array in self.scratch)[-2:]
        halo = max(halo_bytes(each.nest, sizes) for each, sizes in sized)
        crowding = max((sum(live) + halo) / (machine.l2_bytes / 2), 1)
        if len(self.nests) > 1:
            cycles += other_cycles * min(self.footprint(self.touched) / machine.l2_bytes / 4, 0.5)
        count, cores = math.prod(map(tiling.tasks, self.axes)), machine.cores
        largest = min(tiling.chunk_tiles * self.volume(self.axes) / math.prod(tiling.extents), 1)
        # The last task leaves the other cores idle, and no core is as quick as another for long.
        share = (
            min(math.ceil(count / cores) * largest, 1 / cores + largest / 2 if count > cores else 1)
            + largest / 2.5
        )
        return (cycles * share + _TILE_CYCLES * tiling.count / cores) * (1 + 0.05 * math.log2(crowding))

    def for_matmuls(self, matmuls: Sequence[MatmulCost]) -> None:
        """Halves the tile along whichever role gains most, and keeps the best size on the way down."""
        tiling, main = self.tiling, max(matmuls, key=lambda each: _volume(each.nest))
        tiled = main.nest.tiled
        roles = [
            [tiled.index(v) for v in role if v in tiled] for role in (main.batch, main.columns, main.rows)
        ]
        roles[0] += [axis for axis in self.axes if tiled[axis] in main.nest.reduced]
        tiling.order = [axis for role in roles for axis in role]
        allowed = self.cuttable(tiling.order)
        for axis in [tiled.index(v) for v in main.rows[-1:] if v in tiled]:
            self.multiple[axis], self.least[axis] = math.lcm(self.multiple[axis], 6), 12
        for each in matmuls:  # Panels and blocks of the depth must not straddle tiles.
            for axis, variable in enumerate(each.nest.tiled):
                if variable in each.nest.reduced and variable.extent > BLOCK_DEPTH:
                    self.multiple[axis] = math.lcm(self.multiple[axis], BLOCK_DEPTH)
            if each.minor in each.nest.tiled:
                axis = each.nest.tiled.index(each.minor)
                self.multiple[axis], self.least[axis] = math.lcm(self.multiple[axis], each.width), each.width
        other_cycles = sum(nest_cycles(nest, self.machine) for nest in self.nests if not nest.is_matmul) / 2
        whole = list(tiling.sizes)

        def trial(cuts: list[int]) -> _Trial:
            tiling.sizes = list(whole)
            for role, count in zip(roles, cuts):
                self.shrink([axis for axis in role if axis in allowed], count)
            return _Trial(self._matmul_time(matmuls, other_cycles), tiling.sizes, cuts)

        best = current = trial([1, 1, 1])
        # A few tiles divide unevenly among the cores, so a rise there says nothing about finer ones.
        few = _UNEVEN_TILES_FOR_EACH_CORE * self.machine.cores
        while current.time < 1.02 * best.time or math.prod(current.cuts) < few:
            finer = [
                trial([n * 2 if r == role else n for r, n in enumerate(current.cuts)]) for role in range(3)
            ]
            if not (finer := [option for option in finer if option.sizes != current.sizes]):
                break
            current = min(finer)
            best = min(best, current)
        tiling.sizes = best.sizes


def choose_tiling(
    nests: Sequence[Nest],
    scratch: Collection[Array],
    machine: Machine,
    variant: int,
    cores: int,
    like: Tiling | None,
) -> Tiling:
    """With `like`, the sums are cut up just as they are there."""
    more_cores, cache = VARIANTS[variant]
    machine = replace(
        machine,
        cores=cores * more_cores,
        l1_bytes=int(machine.l1_bytes * cache),
        l2_bytes=int(machine.l2_bytes * cache),
    )
    tiler = _Tiler(nests, scratch, machine, like)
    tiling = tiler.tiling
    if matmuls := [MatmulCost(nest, scratch, machine) for nest in nests if nest.is_matmul and tiler.touched]:
        tiler.for_matmuls(matmuls)
    elif tiler.touched:
        tiler.for_loops()
    if tiling.summed is not None and tiling.tiles(tiling.summed) == 1:
        tiling.summed = None
    return tiling
