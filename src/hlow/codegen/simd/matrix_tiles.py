"""Emits a matmul for AMX. The loops are those of register tiles, with a table of strips for that of rows."""

from __future__ import annotations

import math

from hlow.codegen.indices import Environment
from hlow.codegen.simd.matmul import MatmulEmitter
from hlow.codegen.simd.microkernel import Arguments, PanelFetch, Unpacked
from hlow.codegen.simd.offset_tables import offset_at
from hlow.codegen.simd.spans import Span
from hlow.codegen.simd.tile_microkernel import Strip, TileArguments, TileVariant, tile_microkernel
from hlow.codegen.simd.walker import Walker
from hlow.kernel import amx
from hlow.kernel.ir import I64, Value
from hlow.schedule.simd.matrix_tiles import STRIP_BYTES, MatrixTiles

assert Strip.SIZE == STRIP_BYTES


class MatrixTileEmitter(MatmulEmitter):
    schedule: MatrixTiles

    def emit(self, resume: Value | None) -> None:
        """Other code on this thread may use the tiles between nests, so each shapes and releases them."""
        b = self.b
        self.shapes, self.strips = b.local(I64), b.scratch(self.schedule.strips.table_at)
        b.store(b.constant(0), self.shapes)
        super().emit(resume)
        amx.release(b)

    def _list_rows(self) -> Value:
        """The whole strips of all runs come before the short ones, so that the tiles seldom change shape."""
        b, strips = self.b, self.schedule.strips
        first_of_run = len(self.rows) - strips.axes
        others, run = self.rows[:first_of_run], self.rows[first_of_run:]
        length = self._count(run)
        odd = b.op("urem", length, strips.height)
        count = b.variable(0)

        def add(start: Value | int, stop: Value, rows: Value | int) -> None:
            for outer in Walker(b).scalar(others, {}):
                corner: Environment = {**outer, **{span.variable: span.first for span in run}}
                left = offset_at(self.site, self.schedule.left.address, self.rows, corner)
                result = offset_at(self.site, self.result_address, self.rows, corner)
                with b.loop(start, stop, strips.height) as row:
                    for twin in range(2):
                        strip = Strip(b, self.strips, count.get() + twin)
                        strip.a, strip.c = left + row * strips.left_step, result + row * strips.result_step
                        strip.rows = b.coerce(rows, I64)
                    count.set(count.get() + 1)

        add(0, length - odd, strips.height)
        add(length - odd, length, odd)
        self.strip_count = count.get()
        return self._count(self.rows)

    def _count(self, spans: list[Span]) -> Value:
        b = self.b
        return math.prod((b.op("smax", b.coerce(span.count, I64), 0) for span in spans), start=b.constant(1))

    def _multiply_panel(self, panel: Span, given: Arguments, fetch: PanelFetch, unpacked: Unpacked) -> None:
        b, schedule = self.b, self.schedule
        variant = TileVariant(
            unit=schedule.matmul.unit,
            words=schedule.words,
            streams_left=schedule.streams_left,
            fetches=schedule.right.prefetch is not None,
            fetches_result=schedule.prefetches_result,
        )
        arguments = TileArguments(
            a=given.a,
            b=given.b,
            c=given.c,
            strips=self.strips,
            groups=given.groups,
            shapes=self.shapes,
            strip_count=self.strip_count,
            group_count=given.group_count,
            depth=given.depth,
            columns=panel.count,
            a_step=schedule.strips.left_step,
            b_step=given.b_step,
            c_step=schedule.strips.result_step,
            adds=given.adds,
        )
        b.call(b.shared_function(tile_microkernel, variant), *arguments, *fetch)
