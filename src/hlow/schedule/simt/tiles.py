"""Nests that share rows: a block runs them all on a few rows, and passes values in shared memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hlow.hlo.shapes import ArrayShape, row_major_strides
from hlow.nests import index as ix
from hlow.nests.build import adding_shares
from hlow.nests.index import Var, volume
from hlow.nests.ir import Array, Indices, Nest
from hlow.schedule.simt.launch import THREADS, NestsLaunch, block_threads, power_above, power_below
from hlow.schedule.simt.threads import LEAST_STEPS, ThreadMapping, map_threads
from hlow.schedule.simt.traits import EXCHANGE_SHARE, NestTraits
from hlow.target.gpu import ALIGNMENT, BLOCK_ELEMENTS, NARROWEST_TILE, Gpu

_TILE_ELEMENTS = 4096  # enough to cover the cost of starting a block and of adding up its threads' totals
_BLOCKS_FOR_EACH_MULTIPROCESSOR = 4
_WIDE_TILE = 32


class SharedArray(NamedTuple):
    """A block's rows of an array, in shared memory."""

    name: str
    nbytes: int
    strides: tuple[int, ...]  # for the row within the block, and then for the array's indices

    def __str__(self) -> str:
        return f"{self.name} ({self.nbytes} bytes)"


@dataclass(frozen=True, kw_only=True)
class RowTiles:
    """A row is a point of the shared axes, or any parallel point of a lone nest."""

    tiles: int
    rows_in_a_tile: int
    chunks: int = 1  # blocks that share the ordered points of one tile
    in_shared_memory: tuple[SharedArray, ...]
    nests: tuple[ThreadMapping, ...]
    chunk: Var = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class TileLaunch(NestsLaunch):
    """With several phases it is cooperative: the whole grid waits at a barrier between them."""

    phases: tuple[RowTiles, ...]

    @property
    def kept_on_chip(self) -> Collection[str]:
        return [array.name for phase in self.phases for array in phase.in_shared_memory]


def in_chunks(nest: Nest, chunk: Var) -> tuple[Nest, Nest]:
    """A nest that leaves each chunk's share of the totals in new arrays, and one that adds those up."""
    suffix = f"_in_{chunk.extent}_chunks"  # The sum of many shares may be split again, into fewer.
    shares = {
        x: Array(x.name + suffix, ArrayShape(x.shape.dtype, (chunk.extent, *x.shape.dims)))
        for each in nest.reductions
        for x in each.arrays
    }
    partial = [
        replace(each, arrays=[shares[x] for x in each.arrays], indices=(ix.of(chunk), *each.indices))
        for each in nest.reductions
    ]
    return replace(nest, reductions=partial), adding_shares(nest, shares, nest.tiled)


class _Passed:
    """An array that passes between the nests of a block."""

    def __init__(self, array: Array, indices: Indices, rows: Sequence[Var]) -> None:
        self.array = array
        self.is_cut = [bool(index.variables & set(rows)) for index in indices]
        self.dims = tuple(1 if cut else size for cut, size in zip(self.is_cut, array.shape.dims))
        self.row_bytes = math.prod(self.dims) * array.shape.dtype.itemsize

    def strides(self, rows: int) -> tuple[int, ...]:
        inner = [0 if cut else stride for cut, stride in zip(self.is_cut, row_major_strides(self.dims))]
        wide = [cut for cut, size in zip(self.is_cut, self.array.shape.dims) if size > 1]
        if wide and wide[-1]:  # Rows are neighbours in memory, so they stay neighbours here.
            return (1, *(stride * rows for stride in inner))
        return (math.prod(self.dims), *inner)


class _RowTiler:
    """Chooses the `size` of a tile in rows, and the `threads` of its block."""

    def __init__(self, nests: Sequence[Nest], results: Collection[Array], gpu: Gpu) -> None:
        self.nests, self.gpu = nests, gpu
        self.is_lone = len(nests) == 1
        self.traits = [NestTraits(nest, gpu) for nest in nests]
        self.rows = [each.parallel if self.is_lone else each.nest.tiled for each in self.traits]
        self.row_count = volume(self.rows[0])
        self.passed = [
            _Passed(array, indices, nest.tiled)
            for nest in nests
            for array, indices in nest.writes()
            if not self.is_lone and array not in results
        ]
        self.room = gpu.shared_bytes - gpu.shared_bytes // EXCHANGE_SHARE
        main = max(range(len(nests)), key=lambda n: nests[n].size)
        self.row_elements = nests[main].size // self.row_count
        self.size = self._rows_in_a_tile(self.traits[main], self.rows[main])
        self.tiles = math.ceil(self.row_count / self.size)
        self.tile_elements = self.size * self.row_elements
        self.threads = self._threads()

    def _breadth(self, traits: NestTraits) -> int:
        """How many threads one row of the nest can keep busy."""
        members = traits.length // LEAST_STEPS if traits.has_team else 1
        return volume(traits.parallel) // self.row_count * members

    def _rows_in_a_tile(self, main: NestTraits, rows: Sequence[Var]) -> int:
        threads = block_threads(self.gpu)
        # If neighbours in memory are in different rows, a narrow tile would waste most of each fetch.
        is_strip = not main.is_team_adjacent and set(main.parallel[-1:]) & set(rows)
        if is_strip:
            most = threads * main.lanes
            narrowest = _WIDE_TILE if self.is_lone else NARROWEST_TILE
        else:
            most = power_below(_TILE_ELEMENTS / self.row_elements)
            narrowest = 1
        least = max(power_below(threads / self._breadth(main)), narrowest)
        enough_tiles = _BLOCKS_FOR_EACH_MULTIPROCESSOR * self.gpu.multiprocessors
        size = max(most, least)
        while size > least and self.row_count < enough_tiles * size:
            size //= 2
        # Leaving half of the room lets more blocks be resident.
        row_bytes = max(sum(each.row_bytes for each in self.passed), 1)
        fitting = max(power_below(self.room / 2 / row_bytes), narrowest)
        return min(size, fitting, power_above(self.row_count))

    def _threads(self) -> int:
        # A few long tiles cannot be split among blocks, so each multiprocessor needs more warps from one.
        is_long = self.tile_elements > BLOCK_ELEMENTS and not self.is_lone
        are_few = self.tiles < 2 * self.gpu.multiprocessors
        most = 2 * THREADS if is_long and are_few else THREADS
        useful = power_above(self.size * max(map(self._breadth, self.traits)))
        return block_threads(self.gpu, min(max(useful, self.gpu.warp), most))

    @property
    def is_short(self) -> bool:
        """Whether a block finishes a tile in about the time that one more launch would take."""
        return self.tile_elements <= 2 * BLOCK_ELEMENTS

    def chunks(self) -> int:
        """Among how many blocks to split each reduction, where the rows alone would leave the device idle."""
        can_split = self.is_lone and self.traits[0].has_team and not self.nests[0].is_running
        if self.is_short or not can_split:
            return 1
        wanted = _BLOCKS_FOR_EACH_MULTIPROCESSOR * self.gpu.multiprocessors / self.tiles
        return power_below(min(wanted, self.tile_elements / _TILE_ELEMENTS))

    def _shared_arrays(self) -> Iterator[SharedArray]:
        """The smallest first. What does not fit goes through a workspace."""
        used = 0
        for each in sorted(self.passed, key=lambda each: each.row_bytes):
            nbytes = each.row_bytes * self.size
            if used + nbytes + ALIGNMENT <= self.room:
                yield SharedArray(each.array.name, nbytes, each.strides(self.size))
                used += math.ceil(nbytes / ALIGNMENT) * ALIGNMENT

    def phase(self, threads: int, chunk: Var) -> RowTiles:
        return RowTiles(
            tiles=self.tiles,
            rows_in_a_tile=self.size,
            chunks=chunk.extent,
            in_shared_memory=tuple(self._shared_arrays()),
            nests=tuple(
                map_threads(traits, rows, self.size, chunk.extent, threads, self.gpu)
                for traits, rows in zip(self.traits, self.rows)
            ),
            chunk=chunk,
        )


def schedule_tiles(
    nests: Sequence[Nest], results: Collection[Array], gpu: Gpu
) -> tuple[list[TileLaunch], Sequence[Nest]]:
    """Takes the first nest, with the others if they can share its rows, and gives those that are left."""
    tiler, later = _first_tiler(nests, results, gpu)
    chunk = Var(tiler.chunks(), "chunk")
    if chunk.extent == 1:
        return [_launch(tiler.threads, (tiler, chunk))], later
    partial, final = in_chunks(nests[0], chunk)
    finishing, later = _first_tiler([final, *later], results, gpu)
    phases = [(_RowTiler([partial], results, gpu), chunk), (finishing, Var(1, "chunk"))]
    if gpu.has_cooperative_launch:
        return [_launch(tiler.threads, *phases)], later
    return [_launch(each.threads, (each, chunk)) for each, chunk in phases], later


def _first_tiler(
    nests: Sequence[Nest], results: Collection[Array], gpu: Gpu
) -> tuple[_RowTiler, Sequence[Nest]]:
    together = _RowTiler(nests, results, gpu)
    fills_device = 2 * together.tiles >= gpu.multiprocessors
    if together.is_lone or together.is_short or fills_device:
        return together, []
    return _RowTiler(nests[:1], results, gpu), nests[1:]


def _launch(threads: int, *parts: tuple[_RowTiler, Var]) -> TileLaunch:
    phases = tuple(tiler.phase(threads, chunk) for tiler, chunk in parts)
    nests = tuple(nest for tiler, _ in parts for nest in tiler.nests)
    blocks = max(phase.tiles * phase.chunks for phase in phases)
    return TileLaunch(blocks=blocks, threads=threads, nests=nests, phases=phases)
