"""Schedules a sum of products as register tiles, the GEMM of BLIS: any dot or convolution.

For each block of the depth, one panel of the right factor stays in the first cache while the rows of the left
factor come from the second. Each factor is packed if that pays, and otherwise read where it lies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.shapes import ArrayShape, row_major_strides
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.nests.ir import Apply, Array, Load, Nest
from hlow.schedule.simd.axes import Axis, Loops, full_volume, volume
from hlow.schedule.simd.packing import BlockCopy, schedule_packing
from hlow.schedule.simd.products import TileProduct, far_load, main_load
from hlow.schedule.simd.scratch import Scratch
from hlow.schedule.simd.transposes import SHORTEST_SIDE
from hlow.target.machine import LINE_BYTES, Machine
from hlow.target.matrix_units import MAX_ROWS, MOST_KEPT_WHOLE_BYTES, most_kept_bytes

BLOCK_DEPTH = 256
_BLOCK_SLACK = 1.34  # A block may be this much deeper, if that saves a shallow last one.
# With this few rows, memory sets the pace, and it is quickest over a few long rows of the right factor.
STREAMED_ROWS = 56
_LEAST_STREAMED_DEPTH, _MOST_STREAMED_DEPTH = 12, 48
_STREAMED_PANELS = 8  # across; fewer make rows too short to stream
_MOST_TAPS = 49
_PACKED_PANELS = 3  # with fewer, packing the left factor costs more than it saves
_NEAR_BYTES = 256  # a longer step along the depth defeats the caches
_LONG_CALL = 2048  # rows times depth; a shorter call does not repay changing the floating-point mode


class RegisterTile(NamedTuple):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


@dataclass(frozen=True)
class SumOrder:
    """All that decides the bits of a result."""

    depths: tuple[int, ...]  # the sizes of the depth's axes, as the left factor has them and as the right
    block: int  # about how much of the depth is summed before it is added to the result
    streams: bool = False
    flushes_subnormals: bool = False


class Reading(Enum):
    IN_PLACE = auto()  # as with weights that were packed beforehand
    PACKED_BY_FIRST_TILE = auto()  # The microkernel copies each panel as it first multiplies by it.
    PACKED_BY_COPY = auto()


class Upcoming(Enum):
    """The part of the right factor that is prefetched while a panel is multiplied."""

    ROWS_OF_NEXT_BLOCK = auto()
    NEXT_OUTER_COLUMN = auto()
    NEXT_PANEL_THEN_NEXT_BLOCK = auto()
    NEXT_PANEL = auto()
    CODES_OF_NEXT_PANEL = auto()  # which share bytes, so that the depth has no even step


@dataclass(frozen=True)
class LeftFactor:
    array: Array = field(compare=False)
    address: Index = field(compare=False)
    reading: Reading
    packed_at: int | None = None  # in scratch
    copy: BlockCopy | None = None
    prefetches: bool = False  # the rows of the next register tile


@dataclass(frozen=True)
class RightFactor:
    reading: Reading
    column_step: int | None  # in memory, if it is even
    depth_step: int | None
    prefetch: Upcoming | None
    packed_at: int | None = None  # in scratch
    panel_bytes: int = 0
    copy: BlockCopy | None = None
    # If the thread's next tile may find all panels ready: the slot of the memo that says whose they are.
    memo_slot: int | None = None
    widened_from: str | None = None  # a type, which the microkernel widens as it loads each vector


@dataclass(frozen=True)
class RegisterTiles:
    matmul: TileProduct
    order: SumOrder
    lanes: int
    width: int  # of a panel
    tiles: tuple[RegisterTile, ...]  # one for each width that a panel may have, widest first
    depth_blocks: tuple[int, ...]
    left: LeftFactor
    right: RightFactor
    tables_at: tuple[int, ...]  # in scratch: offsets of the left's rows, the result's, and runs of depth


def room_to_keep(nest: Nest, machine: Machine) -> int:
    """For the packed right factor. Tiles that cannot cut its columns are allowed more."""
    minor = nest.kept[-1]
    return most_kept_bytes(machine) if minor in nest.tiled else MOST_KEPT_WHOLE_BYTES


def as_register_tiles(
    matmul: TileProduct, loops: Loops, scratch: Scratch, machine: Machine, room: int, like: SumOrder | None
) -> RegisterTiles | None:
    """`room` is for keeping the right factor, and is 0 if the next tile has another.

    With `like`, it sums as another tiling of the nest does, whatever would suit this one best.
    """
    if matmul.unit.lanes(machine, matmul.column.size) == 1:
        return None
    return TileChooser(matmul, loops, scratch, machine, room).choose(like)


def _by_falling_step(axes: Sequence[Axis], address: Index) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: -abs(address.terms.get(axis.variable, 0))))


class TileChooser:
    def __init__(
        self, matmul: TileProduct, loops: Loops, scratch: Scratch, machine: Machine, room: int
    ) -> None:
        if (left := loops.plain_address(matmul.left)) is not None:  # The microkernel's own loop is the last.
            matmul = replace(matmul, depths=_by_falling_step(matmul.depths, left))
        self.matmul, self.loops, self.scratch, self.machine, self.room = matmul, loops, scratch, machine, room
        self.all_rows = full_volume(matmul.rows)
        self.word_bytes = matmul.left.dtype.itemsize
        self.width = matmul.unit.panel_width(machine, self.all_rows, matmul.column.variable.extent)
        self.source = main_load(matmul.right)
        address = loops.plain_address(self.source)
        self.column_step = address.stride(matmul.column.variable) if address else None
        any_address = self.source and loops.address_of(self.source)
        self.column_pitch = any_address.stride(matmul.column.variable) if any_address else None
        self.stored_depths = self._in_stored_order(address) if address else matmul.depths
        self.depth_step = self._even_depth_step(address) if address else None
        step_bytes = abs(self.depth_step or 0) * (self.source or matmul.right).dtype.itemsize
        self.right_span = volume(matmul.depths) * step_bytes
        all_panels = volume([*matmul.batch, *matmul.outer_columns, *matmul.depths, matmul.column])
        self.can_keep_right = all_panels * self.word_bytes <= room
        self.is_gemv_of_panels = self.all_rows == 1 and (self.column_step, self.depth_step) == (1, self.width)
        self.narrow_right = self._narrow_right()
        self.right_reading = self._right_reading()

    def choose(self, like: SumOrder | None) -> RegisterTiles:
        matmul = self.matmul
        depths = tuple(axis.size for axis in (*matmul.depths, *self.stored_depths))
        order = replace(like, depths=depths) if like else self._sum_order(depths)
        sizes = self._depth_blocks(order.block)
        blocks = [axis.block(size) for axis, size in zip(matmul.depths, sizes)]
        right = self._right_factor(sizes, blocks, order)
        left = self._left_factor(sizes, blocks, order)
        entries = volume(matmul.rows), volume(matmul.rows), math.prod(sizes[:-1])
        tables = tuple(self.scratch.brief(8 * (count + MAX_ROWS)) for count in entries)
        lanes = matmul.unit.lanes(self.machine, matmul.column.size)
        is_depth_cut = math.prod(sizes) < volume(matmul.depths)
        if self.is_gemv_of_panels and right.reading is Reading.IN_PLACE and is_depth_cut:
            # One row reuses nothing. As a batch, each panel is read to its end, in the order of memory.
            matmul = replace(matmul, batch=matmul.batch + matmul.outer_columns, outer_columns=())
        return RegisterTiles(matmul, order, lanes, self.width, self._tiles(lanes), sizes, left, right, tables)

    # The depth

    def _in_stored_order(self, right: Index) -> tuple[Axis, ...]:
        """A filter may have its few taps innermost, and then each block takes them all."""
        depths = self.matmul.depths
        order = _by_falling_step(depths, right)
        has_taps_innermost = order[0] is depths[-1] and volume(order[1:]) <= _MOST_TAPS
        is_fixed = not any(axis.variable.is_limited for axis in depths)
        return order if has_taps_innermost and is_fixed and self.column_step != 1 else depths

    def _even_depth_step(self, right: Index) -> int | None:
        """The right factor's step along the depth, if its axes make one even run."""
        steps = [right.stride(axis.variable) for axis in self.stored_depths]
        runs = row_major_strides(tuple(axis.size for axis in self.stored_depths))
        is_even = steps[-1] is not None and steps == [steps[-1] * run for run in runs]
        return steps[-1] if is_even else None

    def _sum_order(self, depths: tuple[int, ...]) -> SumOrder:
        matmul, machine = self.matmul, self.machine
        is_long = volume(matmul.rows) * volume(matmul.depths) >= _LONG_CALL
        # Widening a small float may pass through a subnormal.
        flushes = matmul.unit.is_float and is_long and machine.has_slow_subnormals and not self.narrow_right
        has_long_rows = self.column_step == 1 and matmul.column.size >= _STREAMED_PANELS * self.width
        if has_long_rows and self.right_span > machine.l2_bytes and self.all_rows <= STREAMED_ROWS:
            # More rows leave more time to fetch the next block, so it can be deeper.
            block = min(max(self.all_rows * 3 // 2, _LEAST_STREAMED_DEPTH), _MOST_STREAMED_DEPTH)
            return SumOrder(depths, block, streams=True, flushes_subnormals=flushes)
        # Blocks are shallow so that what was just packed is still in the first cache. With nothing to pack,
        # deeper ones save passes over the result.
        packs_once = self.can_keep_right and self._left_in_place(BLOCK_DEPTH) is not None
        is_transposed = (self.column_pitch or 0) > self.width  # It is then read best in long runs.
        is_deep = packs_once or is_transposed or self.right_reading is Reading.IN_PLACE
        return SumOrder(depths, 2 * BLOCK_DEPTH if is_deep else BLOCK_DEPTH, flushes_subnormals=flushes)

    def _depth_blocks(self, room: int) -> tuple[int, ...]:
        """The size of a block along each axis of the depth. Together they come to about `room`."""
        *taps, channels = depths = self.matmul.depths
        if self.stored_depths != depths:  # All taps of some channels are adjacent, so they can be transposed.
            most = max(int(_BLOCK_SLACK * room) // volume(taps), 2 * SHORTEST_SIDE)
            if fitting := [size for size in range(SHORTEST_SIDE, most + 1) if channels.size % size == 0]:
                return (*(axis.size for axis in taps), fitting[-1])
        sizes = []
        for axis in reversed(depths):
            count = math.ceil(axis.size / int(_BLOCK_SLACK * room))
            size = math.ceil(axis.size / count)
            if size >= 64:  # Whole vectors, for the copies that pack it.
                size = min(-(-size // 16) * 16, axis.size)
            if not axis.is_whole:  # Blocks must not straddle tiles.
                size = next(n for n in range(size, 0, -1) if axis.size % n == 0)
            sizes.append(size)
            # One, after an axis that is cut or may stop early: a panel has no gaps.
            room = 1 if axis.variable.is_limited else max(room // axis.size, 1)
        return tuple(reversed(sizes))

    # The left factor

    def _left_in_place(self, block_depth: int) -> Index | None:
        """Its address, if that is a sum of one offset for the batch, the row and the depth, and pays."""
        matmul = self.matmul
        address = self.loops.plain_address(matmul.left)
        step = address.stride(matmul.depths[-1].variable) if address else None
        if address is None or step is None:
            return None
        step_bytes = abs(step) * self.word_bytes
        is_far = step_bytes > _NEAR_BYTES and step_bytes * block_depth > self.machine.l1_bytes
        is_reread = volume([*matmul.outer_columns, matmul.column]) >= _PACKED_PANELS * self.width
        roles = [{axis.variable for axis in axes} for axes in (matmul.batch, matmul.rows, matmul.depths)]
        is_separable = all(any(atom.variables <= role for role in roles) for atom in address.terms)
        return address if is_separable and not (is_far and is_reread) else None

    def _left_factor(self, sizes: tuple[int, ...], blocks: list[Axis], order: SumOrder) -> LeftFactor:
        left, rows, depth = self.matmul.left, self.matmul.rows, math.prod(sizes)
        # Beside a stream, only a compact copy of several tiles' rows stays in the first cache.
        needs_copy = order.streams and self.all_rows > MAX_ROWS
        if isinstance(left, Load) and not needs_copy and (address := self._left_in_place(depth)):
            # Each register tile starts on new rows, which are too short for the hardware to run ahead on.
            is_far = left.array.shape.nbytes > self.machine.l2_bytes and self.all_rows > STREAMED_ROWS
            has_plain_rows = address.stride(self.matmul.depths[-1].variable) == 1
            return LeftFactor(left.array, address, Reading.IN_PLACE, prefetches=is_far and has_plain_rows)
        line = LINE_BYTES // self.word_bytes
        # Rows must not compete for a few cache sets.
        pitch = depth + line if depth % (4 * line) == 0 else depth
        row_sizes = tuple(axis.size for axis in rows)
        strides = (*(pitch * n for n in row_major_strides(row_sizes)), *row_major_strides(sizes))
        array = Array("left", ArrayShape(left.dtype, (*row_sizes, *sizes)), strides=strides)
        address = array.address(tuple(ix.of(axis.variable) for axis in (*rows, *blocks)))
        offset = self.scratch.brief(volume(rows) * pitch * self.word_bytes)
        copy = schedule_packing(left, array, [*rows, *blocks], self.loops, self.scratch, self.machine)
        return LeftFactor(array, address, Reading.PACKED_BY_COPY, offset, copy)

    # The right factor

    def _narrow_right(self) -> str | None:
        """The type of panels that one row uses once, so that a wide copy would halve the speed of a GEMV."""
        right = self.matmul.right
        is_converted = isinstance(right, Apply) and right.op is ops.CONVERT and right.args[0] is self.source
        can_widen = is_converted and self.matmul.unit.parts == 1
        return right.args[0].dtype.name if can_widen and self.is_gemv_of_panels else None

    def _right_reading(self) -> Reading:
        has_plain_rows = self.narrow_right or self.source is self.matmul.right and self.column_step == 1
        # A panel of limited columns is read to the end of its last vector, which a caller's array may lack.
        is_short = self.source and self.source.array.live_elements is not None
        if (
            not has_plain_rows
            or self.depth_step is None
            or is_short
            and self.matmul.column.variable.is_limited
        ):
            return Reading.PACKED_BY_COPY
        is_in_panels = 0 < self.depth_step <= self.width
        is_read_once = volume(self.matmul.rows) <= MAX_ROWS and not self.room
        stays_in_l1 = self.right_span <= self.machine.l1_bytes // 2
        if is_in_panels or is_read_once or stays_in_l1:
            return Reading.IN_PLACE
        # A flip is taken out with the sums of the panel's columns, which are needed before the first tile.
        return Reading.PACKED_BY_COPY if self.matmul.unit.flips_left else Reading.PACKED_BY_FIRST_TILE

    def _least_prefetched_bytes(self) -> int:
        """A model's other layers push even small weights out of the cache. Many rows leave time to fetch."""
        is_in_scratch = self.source and self.source.array.memory in self.loops.strides
        is_worth_it = self.all_rows > STREAMED_ROWS or self.matmul.unit.tile_side
        return self.machine.l1_bytes if is_worth_it and not is_in_scratch else self.machine.l2_bytes // 2

    def _prefetch(self, blocks: list[Axis], order: SumOrder) -> Upcoming | None:
        matmul = self.matmul
        is_large = self.source and self.source.array.shape.nbytes > self._least_prefetched_bytes()
        if not self.depth_step and (self.column_pitch or 0) > 1 and far_load(matmul.right, self.machine):
            return Upcoming.CODES_OF_NEXT_PANEL
        if not (is_large and self.depth_step and self.column_step):
            return None
        # One register tile would ask for a whole panel in a burst. Hardware follows packed panels by itself.
        if (
            self.all_rows <= MAX_ROWS
            and self.right_reading is Reading.IN_PLACE
            and self.depth_step == self.width
        ):
            return None
        if order.streams:
            return Upcoming.ROWS_OF_NEXT_BLOCK
        if matmul.outer_columns and matmul.column.size <= self.width:
            return Upcoming.NEXT_OUTER_COLUMN
        is_one_block = volume(blocks) == volume(matmul.depths)
        return Upcoming.NEXT_PANEL if is_one_block else Upcoming.NEXT_PANEL_THEN_NEXT_BLOCK

    def _right_factor(self, sizes: tuple[int, ...], blocks: list[Axis], order: SumOrder) -> RightFactor:
        matmul, scratch = self.matmul, self.scratch
        prefetch = self._prefetch(blocks, order)
        right = RightFactor(self.right_reading, self.column_step, self.depth_step, prefetch)
        if right.reading is Reading.IN_PLACE:
            right = replace(right, widened_from=self.narrow_right)
            stays_in_cache = right.prefetch and self.can_keep_right  # Then only its first tile need fetch it.
            return replace(right, memo_slot=scratch.memo_slot()) if stays_in_cache else right
        panel = Array("panel", ArrayShape(matmul.left.dtype, (*(axis.size for axis in blocks), self.width)))
        panel_bytes = math.prod(sizes) * self.width * self.word_bytes
        panels = volume(matmul.batch + matmul.outer_columns) * math.ceil(matmul.column.size / self.width)
        panels *= math.prod(math.ceil(axis.size / size) for axis, size in zip(matmul.depths, sizes))
        # Narrow panels and shallow blocks take the room of whole ones.
        is_kept = self.can_keep_right and panels * panel_bytes <= 4 * self.room
        packed_at = scratch.lasting(panels * panel_bytes) if is_kept else scratch.brief(panel_bytes)
        memo_slot = scratch.memo_slot() if is_kept else None
        copy = None
        if right.reading is Reading.PACKED_BY_COPY:
            axes = [*blocks, matmul.column.block(self.width)]
            copy = schedule_packing(matmul.right, panel, axes, self.loops, scratch, self.machine)
        return replace(right, packed_at=packed_at, panel_bytes=panel_bytes, copy=copy, memo_slot=memo_slot)

    # Registers

    def _tiles(self, lanes: int) -> tuple[RegisterTile, ...]:
        """A tile's columns may end in a narrow panel, and the last tile's in another."""
        column, unit = self.matmul.column, self.matmul.unit
        counts = column.size, column.variable.extent % column.size
        widths = {width for count in counts for width in (min(count, self.width), count % self.width)} - {0}
        if column.variable.is_limited:  # It may end anywhere, and is then rounded up to the next of these.
            widths.update(range(lanes, max(widths), lanes))
        rows = volume(self.matmul.rows)
        whole_tiles, last_rows = divmod(self.all_rows, rows)
        row_counts = [rows] * min(whole_tiles, 64) + [last_rows]
        return tuple(
            RegisterTile(unit.tile_rows(self.machine, math.ceil(width / lanes), row_counts), width)
            for width in sorted(widths, reverse=True)
        )
