"""Schedules a sum of products for a unit whose registers are tiles, as AMX's are.

The blocks and panels are those of `register_tiles.py`. What differs is that a tile is loaded by one stride.
So rows go in *strips*, which lie evenly in both the left factor and the result, and a left factor is packed
unless the words of its depth are adjacent.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from hlow.hlo.shapes import ceil_div
from hlow.nests.index import Index
from hlow.schedule.simd.axes import Axis, Loops, volume
from hlow.schedule.simd.products import TileProduct
from hlow.schedule.simd.register_tiles import Reading, RegisterTile, RegisterTiles, SumOrder, TileChooser
from hlow.schedule.simd.scratch import Scratch
from hlow.target.machine import LINE_BYTES, Machine

STRIP_BYTES = 24  # in their table

# Of the first cache, for a panel. The second cache can feed the tiles one factor at their full speed, but
# not both, so a block is as deep as this allows.
_PANEL_SHARE = 3 / 4
_CROWDED_PITCH = 2048  # bytes; a strip of rows this far apart falls into two sets of the first cache
_PANELS_TO_REPAY_A_COPY = 8
# A strip takes a cycle for each row, but no less than loading the right factor does, and a few cycles more.
_LOADING_CYCLES, _STRIP_CYCLES = 12, 4


@dataclass(frozen=True)
class Strips:
    axes: int  # how many of the last axes of the rows make one even run, which is cut into strips
    height: int
    left_step: int  # from row to row, in words
    result_step: int
    table_at: int  # in scratch


@dataclass(frozen=True)
class MatrixTiles(RegisterTiles):
    strips: Strips
    words: int  # of the depth, that one instruction takes
    streams_left: bool  # past the first cache, where it would push out the panel
    prefetches_result: bool


def as_matrix_tiles(
    matmul: TileProduct, loops: Loops, scratch: Scratch, machine: Machine, room: int
) -> MatrixTiles:
    """`room` is as for register tiles. The order of a sum depends only on its depth."""
    return _Chooser(matmul, loops, scratch, machine, room).choose(None)


def _continues(outer: Axis, inner: Axis, address: Index) -> bool:
    step = address.stride(inner.variable)
    return inner.is_even and step is not None and address.stride(outer.variable) == step * inner.size


class _Chooser(TileChooser):
    def choose(self, like: SumOrder | None) -> MatrixTiles:
        matmul, machine, side = self.matmul, self.machine, self.matmul.unit.tile_side
        common = super().choose(like)
        strips = self._strips(common.left.address)
        *taps, run = common.depth_blocks
        # Equal steps, if there are such. Otherwise the odd words take another pass over the sums.
        steps = ceil_div(run, side)
        words = run // steps if run % steps == 0 and not matmul.depths[-1].variable.is_limited else side
        block_bytes = (volume(matmul.rows) + self.width) * run * self.word_bytes
        shares_lines = math.prod(taps) > 1 or abs(strips.left_step) < run  # as a filter's taps do
        result = matmul.reduction.arrays[0]
        return MatrixTiles(
            **vars(replace(common, tiles=(RegisterTile(2 * strips.height, self.width),))),
            strips=strips,
            words=words,
            streams_left=not shares_lines and block_bytes > machine.l1_bytes,
            prefetches_result=result not in self.loops.strides and result.shape.nbytes > machine.l2_bytes / 2,
        )

    def _tiles(self, lanes: int) -> tuple[RegisterTile, ...]:
        """They follow from the strips."""
        return ()

    def _sum_order(self, depths: tuple[int, ...]) -> SumOrder:
        return SumOrder(depths, int(_PANEL_SHARE * self.machine.l1_bytes) // (self.width * self.word_bytes))

    def _depth_blocks(self, room: int) -> tuple[int, ...]:
        depths, side = self.matmul.depths, self.matmul.unit.tile_side
        if self.stored_depths != depths:  # All taps of some channels are adjacent, so they can be transposed.
            *taps, channels = depths
            sizes = [
                n for n in range(side, max(room // volume(taps), side) + 1, side) if channels.size % n == 0
            ]
            if sizes and channels.is_even:
                return (*(axis.size for axis in taps), sizes[-1])
        sizes = []
        for axis in reversed(depths):
            sizes.append(_even_block(axis, room, 1 if sizes else side))
            has_no_gaps = sizes[-1] == axis.size and axis.is_even
            room = room // axis.size if has_no_gaps else 1
        return tuple(reversed(sizes))

    def _left_in_place(self, block_depth: int) -> Index | None:
        matmul, address = self.matmul, super()._left_in_place(block_depth)
        if address is None or address.stride(matmul.depths[-1].variable) != 1:
            return None
        if not matmul.rows:
            return address
        if (step := address.stride(matmul.rows[-1].variable)) is None:
            return None
        # Rows that straddle lines, or that compete for a few sets of the cache, load at half the speed.
        pitch = step * self.word_bytes
        is_awkward = pitch % LINE_BYTES or pitch % _CROWDED_PITCH == 0
        is_reread = volume([*matmul.outer_columns, matmul.column]) >= _PANELS_TO_REPAY_A_COPY * self.width
        return None if is_awkward and is_reread else address

    def _right_reading(self) -> Reading:
        reading = super()._right_reading()
        return Reading.PACKED_BY_COPY if reading is Reading.PACKED_BY_FIRST_TILE else reading

    def _strips(self, left: Index) -> Strips:
        rows, reduction = self.matmul.rows, self.matmul.reduction
        addresses = left, self.loops.address(reduction.arrays[0], reduction.indices)
        left_step, result_step = (x.stride(rows[-1].variable) if rows else None for x in addresses)
        axes = 0 if left_step is None or result_step is None else 1
        while 0 < axes < len(rows) and all(_continues(rows[-axes - 1], rows[-axes], x) for x in addresses):
            axes += 1
        others, run = rows[: len(rows) - axes], rows[len(rows) - axes :]
        runs, length = volume(others), volume(run)

        def cycles(height: int) -> int:
            pairs = ceil_div(runs * ceil_div(length, height), 2)
            reshaping = _STRIP_CYCLES if length % height else 0
            return pairs * (max(height, _LOADING_CYCLES) + _STRIP_CYCLES) + reshaping

        height = self.matmul.unit.tile_side
        if not any(axis.variable.is_limited for axis in run):
            height = min(range(min(height, length), 0, -1), key=cycles)
        table_at = self.scratch.brief(STRIP_BYTES * (runs * ceil_div(length, height) + 1))
        return Strips(axes, height, left_step or 0, result_step or 0, table_at)


def _even_block(axis: Axis, most: int, multiple: int) -> int:
    """The size of the fewest blocks, all about equal, that cover the axis."""
    count = ceil_div(axis.size, max(most // multiple, 1) * multiple)
    size = min(ceil_div(axis.size, count * multiple) * multiple, axis.size)
    if axis.size == axis.variable.extent:
        return size
    return next(n for n in range(size, 0, -1) if axis.size % n == 0)  # Blocks must not straddle tiles.
