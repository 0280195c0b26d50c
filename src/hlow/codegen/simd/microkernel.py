"""The register tile of a matrix multiplication. Sizes and steps are arguments, so that kernels share it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from hlow.hlo import dtypes
from hlow.kernel import conversions, float_mode, formats
from hlow.kernel.builder import Builder, Variable, get_all, set_all
from hlow.kernel.ir import BOOL, I64, POINTER, Function, Operand, Type, Unit, Value
from hlow.kernel.matrix_instructions import in_rows, multiply_rows
from hlow.schedule.simd.register_tiles import Reading, RegisterTile, RegisterTiles
from hlow.target.machine import LINE_BYTES, Machine
from hlow.target.matrix_units import MatrixUnit

PACE_UNIT = 1 << 16
# Steps along the depth between fetches. On Zen 5, BERT ran 8 % faster with 16 than with one burst to a tile.
_STEPS_BETWEEN_FETCHES = 16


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
    columns: Operand  # A variant that `masks` heeds this.
    fetches_rows: Operand  # of the left factor, for the next tile. A variant that `fetches` heeds this.


class PanelFetch(NamedTuple):
    """Runs of memory to fetch meanwhile, at an even pace. A burst would hold up the tile's own loads."""

    start: Operand
    step_bytes: Operand
    run_bytes: Operand
    pace: Operand  # lines for each step along the depth, times `PACE_UNIT`
    skipped_bytes: Operand = 0  # of the first run


class PanelFetcher:
    def __init__(self, b: Builder, upcoming: PanelFetch) -> None:
        self.b, self.upcoming = b, upcoming
        self.run, self.fetched = b.variable(upcoming.start), b.variable(upcoming.skipped_bytes)
        self.due = b.variable(PACE_UNIT - 1)  # the part of a line that is still to fetch

    def advance(self, steps: Value) -> None:
        b, due = self.b, self.due.get() + steps * self.upcoming.pace
        self.due.set(b.op("urem", due, PACE_UNIT))
        with b.loop(0, b.op("udiv", due, PACE_UNIT)):
            run, fetched = self.run.get(), self.fetched.get()
            b.prefetch(b.offset(run, fetched), cache_level=2)
            goes_on = fetched + LINE_BYTES < self.upcoming.run_bytes
            self.run.set(b.select(goes_on, run, b.offset(run, b.coerce(self.upcoming.step_bytes, I64))))
            self.fetched.set(b.select(goes_on, fetched + LINE_BYTES, 0))


class Unpacked(NamedTuple):
    """Unless `start` is null, the first tile reads the panel from here, and fills b as it goes."""

    start: Operand
    step: Operand


class Variant(NamedTuple):
    """All that one microkernel's code depends on. Each takes LLVM some 10 ms, so they should be few."""

    unit: MatrixUnit
    lanes: int
    rows: int
    columns: int
    masks: bool  # Its last vector may end anywhere.
    packs: bool  # It heeds `Unpacked`.
    fetches: bool  # It heeds `PanelFetch`.
    flushes_subnormals: bool
    widens_from: dtypes.DType | None  # the type of b, if that is not the unit's

    @staticmethod
    def of(schedule: RegisterTiles, tile: RegisterTile, machine: Machine) -> Variant:
        packs = schedule.right.reading is Reading.PACKED_BY_FIRST_TILE
        fetches = schedule.right.prefetch is not None or schedule.left.prefetches
        flushes = schedule.order.flushes_subnormals
        narrow = dtypes.BY_NAME[schedule.right.widened_from] if schedule.right.widened_from else None
        lanes = schedule.lanes
        rounded = [(each.rows, each.columns + -each.columns % lanes) for each in (tile, *schedule.tiles)]
        # Where a mask costs nothing, a full tile may as well use its ragged twin's code.
        twins = [each for each, shape in zip(schedule.tiles, rounded[1:]) if shape == rounded[0]]
        served = twins if machine.has_free_masked_loads else [tile]
        masks = machine.has_cheap_masks and any(each.columns % lanes for each in served)
        shape = rounded[0] if masks else tile
        return Variant(schedule.matmul.unit, lanes, *shape, masks, packs, fetches, flushes, narrow)


FETCH_PARAMETERS = [POINTER] + [I64] * 4
_PARAMETERS = {
    Arguments: [POINTER] * 6 + [I64] * 5 + [BOOL, I64, BOOL],
    PanelFetch: FETCH_PARAMETERS,
    Unpacked: [POINTER, I64],
}


class _Microkernel:
    def __init__(self, unit: Unit, tile: Variant) -> None:
        self.tile, self.unit, lanes = tile, tile.unit, tile.lanes
        total = dtypes.BY_NAME[tile.unit.total]
        self.type = formats.storage_type(total).times(lanes)
        word_bits = dtypes.BY_NAME[tile.unit.left].bits * tile.unit.parts
        self.words = Type("int", word_bits, lanes) if tile.unit.parts > 1 else self.type
        self.stored = formats.storage_type(tile.widens_from).times(lanes) if tile.widens_from else self.words
        self.b = b = Builder(
            unit, f"matmul{tile.rows}x{tile.columns}{self.type}", sum(_PARAMETERS.values(), [])
        )
        parameters = iter(b.parameters)
        records: list[Any] = [kind(*(next(parameters) for _ in types)) for kind, types in _PARAMETERS.items()]
        self.given, upcoming, self.unpacked = records
        self.fetcher = PanelFetcher(b, upcoming)
        self.vectors = [
            (n, b.first_lanes(tile.columns - n, lanes) if n + lanes > tile.columns else None)
            for n in range(0, tile.columns, lanes)
        ]
        if tile.masks:
            last = tile.columns - lanes
            self.vectors[-1] = last, b.first_lanes(self.given.columns - last, lanes)
        self.initial = self._initial_sums()
        with (
            float_mode.flushing(b) if tile.flushes_subnormals else nullcontext(),
            b.loop(0, self.given.row_count, tile.rows) as first,
        ):
            self._one_tile(first)

    def _initial_sums(self) -> list[list[Value]]:
        """For the rows of one instruction: zero, less what flipping the left factor will add."""
        b, given = self.b, self.given
        zeros = [[b.constant(0, self.type)] * len(self.vectors)] * self.unit.rows
        if not self.unit.flips_left:
            return zeros
        sums = [[*map(b.variable, row)] for row in zeros]
        flipped_zeros = [b.constant(self.unit.top_bits, self.words.scalar)] * self.unit.rows
        with b.loop(0, given.group_count * given.depth) as k:
            columns = [b.load(self.words, given.b, k * given.b_step + n, mask) for n, mask in self.vectors]
            self._multiply_add(flipped_zeros, columns, sums)
        return [[-total.get() for total in row] for row in sums]

    def _multiply_add(self, factors: list[Value], columns: list[Value], sums: list[list[Variable]]) -> None:
        """For the rows of one instruction."""
        for column, *totals in zip(columns, *sums):
            set_all(totals, multiply_rows(self.b, self.unit, factors, column, get_all(totals)))

    def _put_in_rows(self, sums: list[list[Variable]]) -> None:
        for first in range(0, len(sums), self.unit.rows):
            for totals in zip(*sums[first : first + self.unit.rows]):
                set_all(totals, in_rows(self.b, get_all(totals)))

    def _rows(self, base: Value, table: Value, first: Value, type: Type) -> list[Value]:
        return [self.b.offset(base, self.b.load(I64, table, first + r), type) for r in range(self.tile.rows)]

    @contextmanager
    def _stretches(self, first: Value) -> Iterator[tuple[Variable, Value]]:
        """Emits a loop over the groups, in stretches if it fetches ahead before each.

        Yields the left factor's offset and the number of steps. It is one loop and not two, because LLVM's
        time goes into the sums that each loop carries.
        """
        b, given = self.b, self.given
        group, left = b.variable(0), b.variable(given.depth)
        along = b.variable(b.load(I64, given.groups))
        with b.forever():
            steps = b.op("smin", left.get(), _STEPS_BETWEEN_FETCHES) if self.tile.fetches else given.depth
            if self.tile.fetches:
                left.set(left.get() - steps)
                self.fetcher.advance(steps)
                with b.if_(given.fetches_rows):
                    self._fetch_rows(first, along.get())
            yield along, steps
            with b.if_(left.get().eq(0)) if self.tile.fetches else nullcontext():
                group.set(group.get() + 1)
                b.leave_if(group.get().eq(given.group_count))
                along.set(b.load(I64, given.groups, group.get()))
                left.set(given.depth)

    def _fetch_rows(self, first: Value, k: Value) -> None:
        b, given, following = self.b, self.given, first + self.tile.rows
        tile = b.select(following < given.row_count, following, first)
        for row in self._rows(b.offset(given.a, k, self.words), given.a_rows, tile, self.words):
            b.prefetch(row)

    def _one_tile(self, first: Value) -> None:
        b, given, type = self.b, self.given, self.type
        for target in self._rows(given.c, given.c_rows, first, type):
            for position in range(self.tile.columns * type.scalar.nbytes - 1, -1, -LINE_BYTES):
                b.prefetch(b.offset(target, position))
        sums = [[*map(b.variable, self.initial[r % self.unit.rows])] for r in range(self.tile.rows)]
        self._accumulate(first, sums)
        if self.unit.rows > 1:
            self._put_in_rows(sums)
        cells = [
            (total, b.offset(target, n, type), mask)
            for target, row in zip(self._rows(given.c, given.c_rows, first, type), sums)
            for total, (n, mask) in zip(row, self.vectors)
        ]
        with b.if_(given.adds):
            for total, address, mask in cells:
                total.set(total.get() + b.load(type, address, 0, mask))
        for total, address, mask in cells:
            b.store(total.get(), address, 0, mask)

    def _columns(self, row: Value, first: int, mask: Value | None) -> Value:
        b, narrow = self.b, self.tile.widens_from
        stored = b.load(self.stored, row, first, mask)
        if narrow is None:
            return stored
        return conversions.convert(
            b, formats.decode(b, stored, narrow), narrow, dtypes.BY_NAME[self.unit.right]
        )

    def _accumulate(self, first: Value, sums: list[list[Variable]]) -> None:
        b, given, unpacked = self.b, self.given, self.unpacked
        sources = self._rows(given.a, given.a_rows, first, self.words)
        panel = b.variable(given.b)
        packs, source = first.eq(0) & unpacked.start.ne(0), b.variable(unpacked.start)
        with self._stretches(first) as (along, steps):
            if self.tile.packs:
                with b.if_(packs):
                    self._steps(sums, sources, along, steps, source, unpacked.step, copy=panel)
            with b.else_() if self.tile.packs else nullcontext():
                self._steps(sums, sources, along, steps, panel, given.b_step)

    def _steps(
        self,
        sums: list[list[Variable]],
        sources: list[Value],
        along: Variable,
        count: Value,
        cursor: Variable,
        step: Value,
        copy: Variable | None = None,
    ) -> None:
        """The innermost loop. `cursor` moves down the right factor by `step`."""
        b, given, type = self.b, self.given, self.words
        remaining = b.variable(count)
        with b.forever():
            here, k = cursor.get(), along.get()
            columns = [self._columns(here, n, mask) for n, mask in self.vectors]
            if copy:
                for column, (n, _) in zip(columns, self.vectors):
                    b.store(column, copy.get(), n)
                copy.set(b.offset(copy.get(), given.b_step, type))
            for top in range(0, len(sums), self.unit.rows):
                rows = slice(top, top + self.unit.rows)
                self._multiply_add([b.load(type.scalar, x, k) for x in sources[rows]], columns, sums[rows])
            cursor.set(b.offset(here, step, self.stored))
            along.set(k + given.a_step)
            remaining.set(remaining.get() - 1)
            b.leave_if(remaining.get().eq(0))


def microkernel(unit: Unit, tile: Variant) -> Function:
    """It takes the fields of `Arguments`, `PanelFetch` and `Unpacked`, in that order."""
    return _Microkernel(unit, tile).b.function
