"""The microkernel for AMX: two strips of rows times a panel, in 2 x 2 tiles of sums.

Rows, columns and depth all end where the tiles' shapes say. So nothing is padded, and nothing is read or
written beyond a factor's or the result's own elements. The shapes are loaded only when they change.
"""

from __future__ import annotations

from typing import NamedTuple

from hlow.codegen.simd.microkernel import FETCH_PARAMETERS, PanelFetch, PanelFetcher
from hlow.kernel import amx
from hlow.kernel.builder import Builder
from hlow.kernel.ir import BOOL, I32, I64, POINTER, Function, Operand, Unit, Value
from hlow.kernel.structs import Field, Struct
from hlow.target.matrix_units import MatrixUnit

# The eight registers.
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)


class Strip(Struct):
    """Rows that one tile holds."""

    a = Field(I64)
    c = Field(I64)
    rows = Field(I64)


class TileArguments(NamedTuple):
    """For row r of each strip s, with n below `columns`, g below `group_count` and k below `depth`:

        c[s.c + r * c_step + n] (+)= sum of
            a[s.a + r * a_step + groups[g] + k] * b[(g * depth + k) * b_step + n]

    All is in words. The table of strips repeats its last entry.
    """

    a: Operand
    b: Operand
    c: Operand
    strips: Operand
    groups: Operand
    shapes: Operand  # an i64 that stands for the tiles' present shapes, and is zero if they have none
    strip_count: Operand
    group_count: Operand
    depth: Operand
    columns: Operand
    a_step: Operand
    b_step: Operand
    c_step: Operand
    adds: Operand


_PARAMETERS = [POINTER] * 6 + [I64] * 7 + [BOOL]


class TileVariant(NamedTuple):
    """All that one microkernel's code depends on."""

    unit: MatrixUnit
    words: int  # of the depth, for one instruction
    streams_left: bool
    fetches: bool  # It heeds `PanelFetch`.
    fetches_result: bool


class _Pass(NamedTuple):
    """A stretch of each group's depth, which goes in equal steps."""

    start: Value
    stop: Value
    words: Value
    adds: Value


class _TileMicrokernel:
    def __init__(self, unit: Unit, variant: TileVariant) -> None:
        self.variant = variant
        self.b = b = Builder(unit, f"matmul_{variant.unit.instruction}", _PARAMETERS + FETCH_PARAMETERS)
        self.given = given = TileArguments(*b.parameters[: len(_PARAMETERS)])
        self.fetcher = PanelFetcher(b, PanelFetch(*b.parameters[len(_PARAMETERS) :]))
        depth, columns = b.coerce(given.depth, I64), b.coerce(given.columns, I64)
        # A narrow panel's second half is its first again, as an odd strip's partner is itself. Sums are all
        # loaded before any is stored, so such twins only store the same values twice.
        side = variant.unit.tile_side
        self.halves = b.constant(0), b.select(columns > side, b.constant(side), 0)
        self.widths = b.op("smin", columns, side), columns - self.halves[1]
        # New shapes clear the sums, so odd words at the end of the depth take a second pass.
        start = b.variable(0)
        with b.forever():
            first = start.get()
            b.leave_if(first >= depth)
            odd = b.op("urem", depth - first, variant.words)
            stop = b.select(depth - first < variant.words, depth, depth - odd)
            stretch = _Pass(first, stop, b.op("smin", depth - first, variant.words), first.ne(0) | given.adds)
            with b.loop(0, b.coerce(given.strip_count, I64), 2) as number:
                self._two_strips(number, stretch)
            start.set(stop)

    def _words_on(self, start: Operand, count: Value) -> Value:
        return self.b.offset(self.b.coerce(start, POINTER), count, I32)

    def _shape_tiles(self, heights: list[Value], words: Value) -> None:
        b, present = self.b, self.b.coerce(self.given.shapes, POINTER)
        wanted = heights[0] | heights[1] << 8 | words << 16 | b.coerce(self.given.columns, I64) << 24
        with b.if_(b.load(I64, present).ne(wanted), unlikely=True):
            b.store(wanted, present)
            sums = [(height, width) for height in heights for width in self.widths]
            left, right = [(height, words) for height in heights], [(words, width) for width in self.widths]
            amx.configure(b, sums + left + right)

    def _two_strips(self, number: Value, stretch: _Pass) -> None:
        b, given = self.b, self.given
        strips = [Strip(b, b.coerce(given.strips, POINTER), number + n) for n in range(2)]
        self._shape_tiles([strip.rows for strip in strips], stretch.words)
        results, c_step = [self._words_on(given.c, strip.c) for strip in strips], b.coerce(given.c_step, I64)
        sums = [
            (tile, self._words_on(result, half))
            for tiles, result in zip(_SUMS, results)
            for tile, half in zip(tiles, self.halves)
        ]
        with b.if_(stretch.adds):
            for tile, place in sums:
                amx.load(b, tile, place, c_step, streams=True)
        with b.else_():
            for tile, _ in sums:
                amx.zero(b, tile)
        self._accumulate([self._words_on(given.a, strip.a) for strip in strips], results, stretch)
        for tile, place in sums:
            amx.store(b, tile, place, c_step)

    def _accumulate(self, lefts: list[Value], results: list[Value], stretch: _Pass) -> None:
        b, given, variant = self.b, self.given, self.variant
        fetched = b.variable(0)
        with b.loop(0, b.coerce(given.group_count, I64)) as group:
            along = b.load(I64, b.coerce(given.groups, POINTER), group)
            starts = [self._words_on(left, along) for left in lefts]
            row = b.variable(self._words_on(given.b, (group * given.depth + stretch.start) * given.b_step))
            with b.loop(stretch.start, stretch.stop, stretch.words) as k:
                here = row.get()
                self._step(
                    [self._words_on(x, k) for x in starts], [self._words_on(here, x) for x in self.halves]
                )
                row.set(self._words_on(here, stretch.words * given.b_step))
                if variant.fetches:
                    self.fetcher.advance(stretch.words)
                if variant.fetches_result:  # A row of each strip, so that storing them waits for no memory.
                    offset = fetched.get()
                    for result in results:
                        for half in (0, variant.unit.tile_side):
                            b.prefetch(b.offset(self._words_on(result, offset), half, I32), cache_level=2)
                    fetched.set(offset + given.c_step)

    def _step(self, lefts: list[Value], rights: list[Value]) -> None:
        """Tiles are not renamed, so a load waits for the last product that read its register.

        Each load comes just before its first use. The left factor, which comes from further away, then has
        the time of two products to arrive.
        """
        b, given = self.b, self.given
        for i, left in enumerate(lefts):
            amx.load(b, _LEFT[i], left, b.coerce(given.a_step, I64), self.variant.streams_left)
            for j, right in enumerate(rights):
                if i == 0:
                    amx.load(b, _RIGHT[j], right, b.coerce(given.b_step, I64))
                amx.multiply_add(b, self.variant.unit, _SUMS[i][j], _LEFT[i], _RIGHT[j])


def tile_microkernel(unit: Unit, variant: TileVariant) -> Function:
    """It takes the fields of `TileArguments`, then those of `PanelFetch`."""
    return _TileMicrokernel(unit, variant).b.function
