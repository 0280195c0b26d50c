"""Emits a fusion for a CPU. A task runs every nest on one tile, each by its schedule's strategy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.codegen.kernels import CpuKernel, Status, Task
from hlow.codegen.simd.dot_products import DotProductEmitter
from hlow.codegen.simd.loops import emit_loops
from hlow.codegen.simd.matmul import MatmulEmitter
from hlow.codegen.simd.matrix_tiles import MatrixTileEmitter
from hlow.codegen.simd.owned_scatter import emit_owned_scatter
from hlow.codegen.simd.points import Site
from hlow.codegen.simd.running_chunks import ChunkEmitter
from hlow.codegen.simd.spans import Span, Spans, spans_of, whole_span
from hlow.codegen.stopwatch import RunRecord
from hlow.hlo.shapes import ArrayShape, row_major_strides
from hlow.kernel import formats
from hlow.kernel.ir import I64, Value
from hlow.nests.ir import Array
from hlow.schedule.simd.divisions import OwnedScatter, RunningChunk
from hlow.schedule.simd.dot_products import DotProducts
from hlow.schedule.simd.fusion import TiledFusion
from hlow.schedule.simd.halos import Halo
from hlow.schedule.simd.launches import ArrayTile, ScheduledNest, TiledLaunch
from hlow.schedule.simd.register_tiles import RegisterTiles


def emit(kernel: CpuKernel, schedule: TiledFusion) -> None:
    for number, launch in enumerate(schedule.launches):
        task = Task(kernel, f"{kernel.node.name}_{number + 1}" if number else kernel.node.name)
        _LaunchEmitter(task, schedule, launch).emit()
        kernel.scratch_bytes = max(kernel.scratch_bytes, launch.scratch_bytes)


class _LaunchEmitter:
    def __init__(self, task: Task, fusion: TiledFusion, launch: TiledLaunch) -> None:
        self.b, self.nests, self.tiling = task, launch.nests, launch.tiles_that_run
        self.launch, operands = launch, fusion.nests.operands
        self.streamed_operand = operands.index(launch.streams) if launch.streams in operands else None
        workspaces = [array for each in fusion.launches for array in each.workspaces]
        self.in_buffers = fusion.nests.operands + fusion.nests.results + workspaces
        # Of the tile, along each shared axis.
        self.coordinates = self._unravel(task.number, self.tiling.order, self.tiling.tasks)
        self.chunk = self.coordinates[self.tiling.summed[0]] if self.tiling.summed else None

    def _unravel(
        self, number: Value, axes: Sequence[int], count_of: Callable[[int], int]
    ) -> dict[int, Value]:
        b, found = self.b, {}
        for axis in reversed(axes):
            count = b.size(count_of(axis))
            if isinstance(count, Value):  # Even with no tile, what is hoisted must not divide by zero.
                count = b.op("smax", count, 1)
            found[axis] = b.op("urem", number, count) if count_of(axis) != 1 else b.constant(0)
            number = b.op("udiv", number, count)
        return found

    def emit(self) -> None:
        b, tiling = self.b, self.tiling
        if self.launch.needs_threads:
            b.return_if(self._threads().eq(1))
        if self.chunk is None:
            self._tile(None)
        else:
            in_a_chunk, in_all = b.size(tiling.chunk_tiles), b.size(tiling.summed_tiles)
            first = self.chunk * in_a_chunk
            with b.loop(first, b.op("smin", first + in_a_chunk, in_all)) as number:
                self.coordinates |= self._unravel(number, tiling.summed, tiling.tiles)
                self._tile(number > first)
        live = self.launch.live
        counter = b.counter(tiling.task_count, live.threads) if live and tiling.task_count != 1 else None
        b.launch(self.launch.tiling.task_count, tiling.cycles, counter, self.streamed_operand)

    def _threads(self) -> Value:
        return RunRecord(self.b, self.b.resource(Status())).threads

    def _division(self) -> Value:
        """The number of the task's chunk or owner."""
        return self.coordinates[self.tiling.order[-1]]

    def _part(self, axis: int) -> Span:
        b, size = self.b, self.tiling.sizes[axis]
        whole = whole_span(b, self.nests[0].nest.tiled[axis])
        if size == whole.size:
            return whole
        start, most = self.coordinates[axis] * b.size(size), self.launch.tiling.sizes[axis]
        if size == most:
            return whole.part(b, start, size)
        return Span.of(whole.block(most), start, b.op("smin", start + b.size(size), whole.stop))

    def _tile(self, is_later_tile: Value | None) -> None:
        b, parts = self.b, [self._part(axis) for axis in range(len(self.tiling.extents))]
        pointers = {array: b.named(array.name) for array in self.in_buffers}
        for scheduled in self.nests:
            b.origin = scheduled.nest.origin
            tile = dict(zip(scheduled.nest.tiled, parts))
            pointers |= {each.array: self._kept(each, parts) for each in scheduled.keeps}
            own = pointers | self._shares(scheduled)
            if scheduled.halo:
                self._copy_halo(scheduled.halo, tile, own)
            spans = spans_of(b, scheduled.loops, tile)
            site = Site(b, scheduled.loops, spans, own, b.mark(), scheduled.prefetches)
            self._nest(site, scheduled, is_later_tile if scheduled.shares else None)

    def _nest(self, site: Site, scheduled: ScheduledNest, resume: Value | None) -> None:
        """`resume`, if given, is true when the totals already hold sums to add to."""
        match strategy := scheduled.strategy:
            case RegisterTiles():
                slot = strategy.right.memo_slot
                is_stale = None if slot is None else self._has_moved(scheduled.right_moves_along, slot)
                emitter = MatrixTileEmitter if strategy.matmul.unit.tile_side else MatmulEmitter
                emitter(site, strategy, is_stale).emit(resume)
            case DotProducts():
                DotProductEmitter(site, strategy).emit(resume)
            case RunningChunk():
                ChunkEmitter(site, strategy, self._division(), self._threads()).emit({})
            case OwnedScatter():
                emit_owned_scatter(site, strategy, self._division(), self._threads())
            case _:
                emit_loops(site, strategy, {}, resume)

    def _has_moved(self, axes: Sequence[int], slot: int) -> Value:
        """Whether the thread's previous tile, if it had one, lay elsewhere along these axes."""
        b, place = self.b, self.b.constant(0)
        for axis in axes:
            place = place * b.size(self.tiling.tiles(axis)) + self.coordinates[axis]
        previous = b.load(I64, b.memo, slot)
        b.store(place + 1, b.memo, slot)
        return previous.ne(place + 1)

    def _origin(self, box: Value, shape: ArrayShape, corner: Sequence[Value | int]) -> Value:
        """The pointer that an array's ordinary indices count from, if only this box of it exists."""
        for start, stride in zip(corner, row_major_strides(shape.dims)):
            box = self.b.offset(box, start * -stride, formats.storage_type(shape.dtype))
        return box

    def _kept(self, tile: ArrayTile, parts: Sequence[Span]) -> Value:
        shape = ArrayShape(tile.array.shape.dtype, tile.dims)
        if tile.offset is None:
            box = self.b.local(formats.storage_type(shape.dtype), shape.size)
        else:
            box = self.b.scratch(tile.offset)
        return self._origin(box, shape, [0 if axis is None else parts[axis].start for axis in tile.cut_by])

    def _shares(self, scheduled: ScheduledNest) -> dict[Array, Value]:
        """Where this task's chunk puts its share of each total."""
        pointers = {}
        for total, shares in scheduled.shares.items():
            assert self.chunk is not None
            start = self.chunk * shares.strides[0]
            element = formats.storage_type(shares.shape.dtype)
            pointers[total] = self.b.offset(self.b.named(shares.name), start, element)
        return pointers

    def _copy_halo(self, halo: Halo, tile: Spans, pointers: dict[Array, Value]) -> None:
        b, array = self.b, halo.load.array
        corner: list[Value | int] = []
        for index, size, extent in zip(halo.load.indices, halo.box, array.shape.dims):
            starts = [b.coerce(tile[v].start, I64) * index.terms[v] for v in tile if v in index.terms]
            # A last tile reaches back, so that its box is as large as the others.
            at = 0 if size == extent else b.op("smin", sum(starts, b.constant(index.offset)), extent - size)
            corner.append(at)
        shape = ArrayShape(array.shape.dtype, halo.box)
        pointers[array] = self._origin(b.scratch(halo.kept_at), shape, corner)
        wide = [(at, size) for at, size, extent in zip(corner, halo.box, array.shape.dims) if extent > 1]
        box = {v: Span(v, size, start=at, stop=at + size) for v, (at, size) in zip(halo.fill.variables, wide)}
        emit_loops(Site(b, halo.loops, spans_of(b, halo.loops, box), pointers, b.mark()), halo.strategy, {})
