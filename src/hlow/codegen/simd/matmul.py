"""Emits the loops around the microkernel: over the batch, blocks of the depth, and panels of columns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from hlow.codegen.indices import Environment
from hlow.codegen.simd.microkernel import Arguments, PanelFetch, Unpacked, Variant, microkernel
from hlow.codegen.simd.offset_tables import fill_table, terms_along
from hlow.codegen.simd.packing import pack
from hlow.codegen.simd.panel_prefetch import next_panel
from hlow.codegen.simd.points import Site
from hlow.codegen.simd.spans import Span, blocks, nested_blocks
from hlow.codegen.simd.walker import Walker
from hlow.kernel.ir import BOOL, I64, POINTER, Value
from hlow.nests.ir import Load
from hlow.schedule.simd.register_tiles import Reading, RegisterTiles


class MatmulEmitter:
    def __init__(self, site: Site, schedule: RegisterTiles, is_stale: Value | None) -> None:
        """If panels are kept from tile to tile, `is_stale` is true when they are not this tile's."""
        self.site, self.b, self.schedule, self.is_stale = site, site.b, schedule, is_stale
        self.matmul = matmul = schedule.matmul
        self.rows = site.along(matmul.rows)
        self.result = matmul.reduction.arrays[0]
        self.result_address = site.loops.address(self.result, matmul.reduction.indices)
        self.left_rows, self.result_rows, self.groups = map(self.b.scratch, schedule.tables_at)
        if schedule.right.packed_at is not None:
            self.panel = self.b.variable(self.b.scratch(schedule.right.packed_at))

    def emit(self, resume: Value | None) -> None:
        b, site, schedule = self.b, self.site, self.schedule
        self.row_count = self._list_rows()
        for environment in Walker(b).scalar(site.along(self.matmul.batch), {}):
            adds = b.variable(0 if resume is None else resume, BOOL)
            with nested_blocks(b, site.along(self.matmul.depths), schedule.depth_blocks) as depths:
                self._multiply_block(depths, environment, adds.get())
                adds.set(1)

    def _list_rows(self) -> Value:
        """Gives their number."""
        fill_table(self.site, self.left_rows, self.rows, self.schedule.left.address)
        return fill_table(self.site, self.result_rows, self.rows, self.result_address)

    def _multiply_block(self, depths: list[Span], environment: Environment, adds: Value) -> None:
        b, site, schedule = self.b, self.site, self.schedule
        left, right = schedule.left, schedule.right
        *groups, run = depths
        if left.copy and left.packed_at is not None:
            pack(site, left.copy, b.scratch(left.packed_at), self.rows + depths, environment)
        untabled = left.address - terms_along(left.address, self.rows + groups)
        left_start = site.locate(left.array, untabled, depths, environment)
        group_count = fill_table(site, self.groups, groups, left.address)
        in_place_step = right.depth_step if right.reading is Reading.IN_PLACE else None

        def one_panel(panel: Span, environment: Environment) -> None:
            right_start, unpacked = self._right_panel([*depths, panel], environment)
            across = self.result_address - terms_along(self.result_address, self.rows)
            arguments = Arguments(
                a=left_start,
                b=right_start,
                c=site.locate(self.result, across, [panel], environment),
                a_rows=self.left_rows,
                c_rows=self.result_rows,
                groups=self.groups,
                row_count=self.row_count,
                group_count=group_count,
                depth=run.count,
                a_step=left.address.terms.get(run.variable, 0),
                b_step=schedule.width if in_place_step is None else in_place_step,
                adds=adds,
                columns=self._width(panel),
                fetches_rows=int(left.prefetches),
            )
            prefetch = next_panel(
                site, schedule, [*depths, panel], environment, self.is_stale, self.row_count
            )
            self._multiply_panel(panel, arguments, prefetch, unpacked)

        for outer in Walker(b).scalar(site.along(self.matmul.outer_columns), environment):
            with blocks(b, site.spans[self.matmul.column.variable], schedule.width) as panel:
                one_panel(panel, outer)

    def _multiply_panel(self, panel: Span, given: Arguments, fetch: PanelFetch, unpacked: Unpacked) -> None:
        b, tiles = self.b, self.schedule.tiles
        variants = [Variant.of(self.schedule, tile, b.machine) for tile in tiles]
        if len(set(variants)) == 1:
            b.call(b.shared_function(microkernel, variants[0]), *given, *fetch, *unpacked)
            return
        for tile, variant in zip(tiles, variants):
            with b.if_(b.coerce(given.columns, I64).eq(tile.columns)):
                b.call(b.shared_function(microkernel, variant), *given, *fetch, *unpacked)

    def _width(self, panel: Span) -> Value:
        """That of the narrowest register tile which covers the panel."""
        b, count = self.b, self.b.coerce(panel.count, I64)
        if not panel.variable.is_limited:
            return count
        width = b.constant(self.schedule.tiles[0].columns)
        for tile in self.schedule.tiles[1:]:
            width = b.select(count <= tile.columns, tile.columns, width)
        return width

    def _right_panel(self, block: Sequence[Span], environment: Environment) -> tuple[Value, Unpacked]:
        b, site, right, factor = self.b, self.site, self.schedule.right, self.matmul.right
        null = b.constant(0, POINTER)
        if not right.copy:
            factor = factor.args[0] if right.widened_from else factor
            assert isinstance(factor, Load) and right.depth_step is not None
            source = site.start_of(factor, block, environment)
            if right.reading is Reading.IN_PLACE:
                return source, Unpacked(null, 0)
            if self.is_stale is not None:
                source = b.select(self.is_stale, source, null)
            return self._next_panel(), Unpacked(source, right.depth_step)
        panel = self._next_panel()
        with nullcontext() if self.is_stale is None else b.if_(self.is_stale):
            pack(site, right.copy, panel, block, environment)
        return panel, Unpacked(null, 0)

    def _next_panel(self) -> Value:
        """Kept panels lie one after another. Otherwise each takes the place of the last."""
        panel = self.panel.get()
        if self.is_stale is not None:
            self.panel.set(self.b.offset(panel, self.schedule.right.panel_bytes))
        return panel
