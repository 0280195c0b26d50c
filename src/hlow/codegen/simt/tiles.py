"""Launches nests that share rows: a block runs them all on a few rows, and passes values in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hlow.codegen.simt.accesses import below
from hlow.codegen.simt.layout import (
    SCRATCH_SHARE,
    THREADS,
    Layout,
    block_threads,
    power_above,
    power_below,
    volume,
)
from hlow.codegen.simt.loops import LEAST_STEPS, NestEmitter, Part
from hlow.codegen.simt.site import Fusion, Site
from hlow.hlo.shapes import ArrayShape, row_major_strides
from hlow.nests import index as ix
from hlow.nests.index import Index, Var
from hlow.nests.ir import Array, Indices, Load, Nest
from hlow.target.gpu import ALIGNMENT, BLOCK_ELEMENTS, NARROWEST_TILE

_TILE_ELEMENTS = 4096  # enough to cover the cost of starting a block and of adding up its threads' totals
_BLOCKS_FOR_EACH_MULTIPROCESSOR = 4
_WIDE_TILE = 32


def in_chunks(nest: Nest, chunks: Var) -> tuple[Nest, Nest]:
    """A nest that leaves each chunk's share of the totals in new arrays, and one that adds those up."""
    kept = [variable for variable in nest.variables if variable not in nest.reduced]
    partial = replace(nest, reductions=[])
    final = Nest([chunks, *kept], frozenset({chunks}), tiled=nest.tiled)
    for reduction in nest.reductions:
        shares = [
            Array(f"{x}_shares", ArrayShape(x.shape.dtype, (chunks.extent, *x.shape.dims)))
            for x in reduction.arrays
        ]
        indices = (ix.of(chunks), *reduction.indices)
        partial.reductions.append(replace(reduction, arrays=shares, indices=indices))
        final.reductions.append(replace(reduction, values=[Load(x, indices) for x in shares]))
    return partial, final


class _Kept:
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


class Tiling:
    """`size` rows to a block. A row is a point of the shared axes, or any parallel point of a lone nest."""

    def __init__(self, fusion: Fusion, nests: Sequence[Nest]) -> None:
        self.gpu = gpu = fusion.gpu
        self.nests = nests
        self.layouts = [Layout(nest, gpu) for nest in nests]
        self.rows = [layout.nest.tiled if len(nests) > 1 else layout.parallel for layout in self.layouts]
        self.count = volume(self.rows[0])
        self.kept = [
            _Kept(array, indices, nest.tiled)
            for nest in nests
            for array, indices in nest.writes()
            if len(nests) > 1 and array not in fusion.places
        ]
        self.room = gpu.shared_bytes - gpu.shared_bytes // SCRATCH_SHARE
        main = max(range(len(nests)), key=lambda n: volume(nests[n].variables))
        self.row_elements = volume(nests[main].variables) // self.count
        self.size = self._rows_in_a_block(self.layouts[main], self.rows[main])
        is_long = self.row_elements * self.size > BLOCK_ELEMENTS and len(nests) > 1
        is_wide = is_long and self.blocks < 2 * gpu.multiprocessors
        useful = power_above(self.size * max(map(self._breadth, self.layouts)))
        self.threads = block_threads(gpu, min(max(useful, gpu.warp), THREADS * (2 if is_wide else 1)))

    @property
    def blocks(self) -> int:
        return math.ceil(self.count / self.size)

    @property
    def fills_device(self) -> bool:
        is_short = self.size * self.row_elements <= 2 * BLOCK_ELEMENTS
        return len(self.nests) == 1 or is_short or 2 * self.blocks >= self.gpu.multiprocessors

    def _breadth(self, layout: Layout) -> int:
        """How many threads one row of the nest can keep busy."""
        return (
            volume(layout.parallel) // self.count * (layout.length // LEAST_STEPS if layout.has_team else 1)
        )

    def _rows_in_a_block(self, main: Layout, rows: Sequence[Var]) -> int:
        threads = block_threads(self.gpu)
        if not main.is_team_adjacent and set(main.parallel[-1:]) & set(rows):
            most, narrowest = threads * main.lanes, NARROWEST_TILE if len(self.layouts) > 1 else _WIDE_TILE
        else:
            most, narrowest = power_below(_TILE_ELEMENTS / self.row_elements), 1
        least = max(power_below(threads / self._breadth(main)), narrowest)
        size, enough = max(most, least), _BLOCKS_FOR_EACH_MULTIPROCESSOR * self.gpu.multiprocessors
        while size > least and self.count < enough * size:
            size //= 2
        # Leaving half of the room lets more blocks be resident.
        row_bytes = max(sum(kept.row_bytes for kept in self.kept), 1)
        fitting = max(power_below(self.room / 2 / row_bytes), narrowest)
        return min(size, fitting, power_above(self.count))

    def chunks(self) -> int:
        """Among how many blocks to split each reduction, where the rows alone would leave the device idle."""
        layout, gpu, elements = self.layouts[0], self.gpu, self.size * self.row_elements
        if (
            len(self.layouts) > 1
            or not layout.has_team
            or layout.nest.is_running
            or elements <= 2 * BLOCK_ELEMENTS
        ):
            return 1
        wanted = _BLOCKS_FOR_EACH_MULTIPROCESSOR * gpu.multiprocessors / self.blocks
        return power_below(min(wanted, elements / _TILE_ELEMENTS))

    def allocate(self, site: Site) -> None:
        """What does not fit in shared memory goes through a workspace."""
        for kept in sorted(self.kept, key=lambda kept: kept.row_bytes):
            if site.b.shared_bytes + kept.row_bytes * self.size + ALIGNMENT <= self.room:
                site.keep_in_block(kept.array, kept.row_bytes * self.size, kept.strides(self.size))

    def emit(self, site: Site, block: Index, chunks: Var) -> None:
        tile, chunk = block % self.blocks, block // self.blocks
        for number, (layout, rows) in enumerate(zip(self.layouts, self.rows)):
            if number:
                site.b.barrier()
            site.since = site.b.mark()
            NestEmitter(site, layout, Part(rows, tile * self.size, self.size, chunks, chunk)).emit()


def launch_tiles(fusion: Fusion, nests: Sequence[Nest]) -> Sequence[Nest]:
    """Launches the first nest, with the others if they can share its rows, and gives those that are left."""
    tiling, later = _first_tiling(fusion, nests)
    chunks = Var(tiling.chunks())
    if chunks.extent == 1:
        _launch(fusion, tiling, chunks)
        return later
    partial, final = in_chunks(nests[0], chunks)
    finishing, later = _first_tiling(fusion, [final, *later])
    phases = [(Tiling(fusion, [partial]), chunks), (finishing, Var(1))]
    if fusion.gpu.has_cooperative_launch:
        site = Site(fusion, [partial, *finishing.nests], tiling.threads)
        finishing.allocate(site)
        _launch_together(site, phases)
    else:
        for phase in phases:
            _launch(fusion, *phase)
    return later


def _first_tiling(fusion: Fusion, nests: Sequence[Nest]) -> tuple[Tiling, Sequence[Nest]]:
    together = Tiling(fusion, nests)
    return (together, []) if together.fills_device else (Tiling(fusion, nests[:1]), nests[1:])


def _launch(fusion: Fusion, tiling: Tiling, chunks: Var) -> None:
    site = Site(fusion, tiling.nests, tiling.threads)
    blocks = tiling.blocks * chunks.extent
    tiling.allocate(site)
    tiling.emit(site, below(site.b.block_id, blocks), chunks)
    site.b.launch(blocks)


def _launch_together(site: Site, phases: Sequence[tuple[Tiling, Var]]) -> None:
    """One cooperative kernel. However many blocks are resident, they take turns at the same parts."""
    b, counts = site.b, [tiling.blocks * chunks.extent for tiling, chunks in phases]
    for number, ((tiling, chunks), count) in enumerate(zip(phases, counts)):
        if number:
            b.grid_barrier()
        with b.loop(b.block_id, count, b.block_count) as block:
            tiling.emit(site, below(block, count), chunks)
            if tiling.kept:  # The next turn writes to the same shared memory.
                b.barrier()
    b.launch(max(counts))
