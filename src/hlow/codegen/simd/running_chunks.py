"""Emits one chunk of a running total, with the loops that the whole would run for its outermost block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from hlow.codegen.simd.loops import Before, LoopEmitter, Totals
from hlow.codegen.simd.points import Place, Point, Site
from hlow.codegen.simd.spans import Span
from hlow.kernel import formats
from hlow.kernel.builder import get_all, set_all
from hlow.kernel.ir import Value
from hlow.nests.ir import Reduction
from hlow.schedule.simd.divisions import RunningChunk


class ChunkEmitter(LoopEmitter):
    def __init__(self, site: Site, chunk: RunningChunk, number: Value, threads: Value) -> None:
        super().__init__(site, chunk.loops, None)
        self.chunk, self.number, self.threads = chunk, number, threads

    def _carry(self, number: Value, place: Place) -> Point:
        """Where a chunk's totals are. Lanes along the running axis all hold the same."""
        pointers = dict(self.site.pointers)
        for total, carries in self.chunk.carries.items():
            element = formats.storage_type(total.shape.dtype)
            pointers[total] = self.b.offset(pointers[carries], number * carries.strides[0], element)
        is_shared = self.schedule.vector in self.schedule.inner
        return Point(replace(self.site, pointers=pointers), Place(place.environment) if is_shared else place)

    def _in_blocks(
        self, place: Place, totals: Totals, axes: list[Span], level: int = 0, before: Before = None
    ) -> Iterator[tuple[Place, Totals, list[Span], Before]]:
        b, chunk = self.b, self.chunk
        if not level and chunk.carries_in:
            (so_far,) = self._start(place)
            with b.loop(0, self.number) as earlier:
                point = self._carry(earlier, place)
                own = [b.splat(point.load(total, chunk.indices), place.lanes) for total in chunk.carries]
                set_all(so_far, self._combine(self.reductions[0], get_all(so_far), own))
            before = get_all(so_far)
        yield from super()._in_blocks(place, totals, axes, level, before)
        if level:
            return
        with b.if_(self.threads.eq(1)) if chunk.carries_in else nullcontext():
            point = self._carry(self.number, place)
            for total, value in zip(chunk.carries, get_all(totals[0])):
                point.store(total, chunk.indices, value if point.lanes > 1 else b.extract(value, 0))

    def _write(self, point: Point, reduction: Reduction, values: Sequence[Value]) -> None:
        if self.chunk.carries_in:
            super()._write(point, reduction, values)
