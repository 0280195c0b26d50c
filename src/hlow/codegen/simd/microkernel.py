"""The register tile of a matrix multiplication. Sizes and steps are arguments, so that kernels share it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple

from hlow.kernel import float_mode
from hlow.kernel.builder import Builder, Variable
from hlow.kernel.ir import BOOL, I64, POINTER, Operand, Type, Unit, Value
from hlow.kernel.matrix_instructions import bias, multiply_add
from hlow.target.matrix_units import MatrixUnit

LINE_BYTES = 64


class Arguments(NamedTuple):
    """For each row r and column n of one panel, with g below `group_count` and k below `depth`:

        c[c_rows[r] + n] (+)= sum of a[a_rows[r] + groups[g] + k * a_step] * b[(g * depth + k) * b_step + n]

    Both row tables repeat their last entry up to a whole number of tiles.
    """

    a: Operand
    b: Operand
    c: Operand
    a_rows: Operand
    c_rows: Operand
    groups: Operand
    row_count: Operand
    group_count: Operand
    depth: Operand
    a_step: Operand
    b_step: Operand
    adds: Operand


class Prefetch(NamedTuple):
    """Runs of memory to fetch meanwhile. Each tile asks for a few lines, since a burst would stall it."""

    start: Operand
    step_bytes: Operand
    run_bytes: Operand
    lines_for_each_tile: Operand
    skipped_bytes: Operand = 0  # of the first run


class Unpacked(NamedTuple):
    """Unless `start` is null, the first tile reads the panel from here, and fills b as it goes."""

    start: Operand
    step: Operand


class Tile(NamedTuple):
    vector: Type
    rows: int
    columns: int
    unit: MatrixUnit
    packs: bool = False  # it heeds `Unpacked`
    flushes: bool = False  # subnormals


class _Microkernel:
    def __init__(self, unit: Unit, tile: Tile) -> None:
        types = [POINTER] * 6 + [I64] * 5 + [BOOL], [POINTER] + [I64] * 4, [POINTER, I64]
        self.b = b = Builder(unit, f"matmul{tile.rows}x{tile.columns}{tile.vector}", sum(types, []))
        self.tile, self.type, lanes = tile, tile.vector, tile.vector.lanes
        given: Any = Arguments(*b.parameters[:12])
        self.given = given
        self.upcoming: Any = Prefetch(*b.parameters[12:17])
        self.unpacked: Any = Unpacked(*b.parameters[17:])
        self.run, self.fetched = b.variable(self.upcoming.start), b.variable(self.upcoming.skipped_bytes)
        self.vectors = [
            (n, b.first_lanes(tile.columns - n, lanes) if n + lanes > tile.columns else None)
            for n in range(0, tile.columns, lanes)
        ]
        is_biased = tile.unit.flips_left
        self.word = self.type.as_int if tile.unit.parts > 1 else self.type
        self.initial = self._undoing_bias() if is_biased else [b.constant(0, self.type)] * len(self.vectors)
        with (
            float_mode.flushing(b) if tile.flushes else nullcontext(),
            b.loop(0, given.row_count, tile.rows) as first,
        ):
            self._one_tile(first)

    def _undoing_bias(self) -> list[Value]:
        """Minus what the bias adds to every row's sums."""
        b, given = self.b, self.given
        sums = [b.variable(0, self.type) for _ in self.vectors]
        with b.loop(0, given.group_count * given.depth) as k:
            for total, (n, mask) in zip(sums, self.vectors):
                column = b.load(self.type, given.b, k * given.b_step + n, mask)
                total.set(multiply_add(b, self.tile.unit, bias(b, self.type), column, total.get()))
        return [-total.get() for total in sums]

    def _rows(self, base: Value, table: Value, first: Value) -> list[Value]:
        return [
            self.b.offset(base, self.b.load(I64, table, first + r), self.type) for r in range(self.tile.rows)
        ]

    def _fetch_ahead(self) -> None:
        b = self.b
        with b.loop(0, self.upcoming.lines_for_each_tile):
            run, fetched = self.run.get(), self.fetched.get()
            b.prefetch(b.offset(run, fetched), cache_level=2)
            goes_on = fetched + LINE_BYTES < self.upcoming.run_bytes
            self.run.set(b.select(goes_on, run, b.offset(run, self.upcoming.step_bytes)))
            self.fetched.set(b.select(goes_on, fetched + LINE_BYTES, 0))

    def _one_tile(self, first: Value) -> None:
        b, given, type = self.b, self.given, self.type
        self._fetch_ahead()
        for target in self._rows(given.c, given.c_rows, first):
            for position in range(self.tile.columns * type.scalar.nbytes - 1, -1, -LINE_BYTES):
                b.prefetch(b.offset(target, position))
        sums = [[b.variable(start) for start in self.initial] for _ in range(self.tile.rows)]
        sources = self._rows(given.a, given.a_rows, first)
        if self.tile.packs:
            with b.if_(first.eq(0) & self.unpacked.start.ne(0)):
                self._accumulate(sources, sums, self.unpacked.start, self.unpacked.step, b.variable(given.b))
        with b.else_() if self.tile.packs else nullcontext():
            self._accumulate(sources, sums, given.b, given.b_step)
        cells = [
            (total, b.offset(target, n, type), mask)
            for target, row in zip(self._rows(given.c, given.c_rows, first), sums)
            for total, (n, mask) in zip(row, self.vectors)
        ]
        with b.if_(given.adds):
            for total, address, mask in cells:
                total.set(total.get() + b.load(type, address, 0, mask))
        for total, address, mask in cells:
            b.store(total.get(), address, 0, mask)

    def _accumulate(
        self,
        sources: list[Value],
        sums: list[list[Variable]],
        panel: Value,
        step: Value,
        copy: Variable | None = None,
    ) -> None:
        b, given, type = self.b, self.given, self.word
        cursor, group = b.variable(panel), b.variable(0)
        with b.forever():
            along, remaining = b.variable(b.load(I64, given.groups, group.get())), b.variable(given.depth)
            with b.forever():
                here, k = cursor.get(), along.get()
                columns = [b.load(type, here, n, mask) for n, mask in self.vectors]
                if copy:
                    for column, (n, _) in zip(columns, self.vectors):
                        b.store(column, copy.get(), n)
                    copy.set(b.offset(copy.get(), given.b_step, type))
                for source, row in zip(sources, sums):
                    factor = b.splat(b.load(type.scalar, source, k), type.lanes)
                    for column, total in zip(columns, row):
                        total.set(multiply_add(b, self.tile.unit, factor, column, total.get()))
                cursor.set(b.offset(here, step, type))
                along.set(k + given.a_step)
                remaining.set(remaining.get() - 1)
                b.leave_if(remaining.get().eq(0))
            group.set(group.get() + 1)
            b.leave_if(group.get().eq(given.group_count))


def multiply(b: Builder, tile: Tile, arguments: Arguments, prefetch: Prefetch, unpacked: Unpacked) -> None:
    b.call(
        b.unit.shared(tile, lambda: _Microkernel(b.unit, tile).b.function), *arguments, *prefetch, *unpacked
    )
