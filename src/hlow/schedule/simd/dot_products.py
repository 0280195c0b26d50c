"""Schedules `x @ w.T` where one factor is thin, as in a GEMV: vectors run along the depth.

The other factor streams past once, and may be decoded on the way. Its vectors follow its memory, so the codes
that share a byte or a word are in different vectors, and the thin factor is packed in that order.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from hlow.hlo.shapes import ArrayShape
from hlow.nests import index as ix
from hlow.nests.ir import Array, Expr, Load, reachable, work
from hlow.schedule.chains import LONGEST_CHAIN
from hlow.schedule.simd.axes import Axis, Loops, full_volume, volume
from hlow.schedule.simd.packing import BlockCopy, schedule_packing
from hlow.schedule.simd.products import TileProduct, far_load, main_load
from hlow.schedule.simd.scratch import Scratch
from hlow.schedule.simd.streams import StagedScale, Stream, staged_scales, streams_of
from hlow.schedule.simd.walks import Walk, choose_walk, uncut_walk
from hlow.target.machine import Machine
from hlow.target.matrix_units import has_few_columns, has_few_rows

# Of each row in a block: the least that memory delivers quickly, and the most worth having.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2048, 4096
_MOST_ROWS = 4
_REGISTERS_FOR_A_COLUMN = 8  # Its sums then take half of them.
_MOST_UNROLLED = 8  # vectors of each row: the nibbles of a word, or a group of 128
_SHORTEST_GEMV = 8  # vectors; vector loops add up the lanes of shorter rows more quickly
_SMALL_GROUP, _MANY_GROUPS = 4, 8  # vectors in a group, and groups in a row, that repay staging scales


@dataclass(frozen=True)
class DotProducts:
    """The thin factor's block stays in the first cache. The last axes of the depth are unrolled."""

    matmul: TileProduct
    vector: Axis
    lanes: int
    unrolled: int  # how many axes
    tile_rows: int
    tile_columns: int
    turns: int  # sets of sums that the unrolled vectors take in turn
    depth_blocks: tuple[int, ...]
    streams_left: bool
    reads_rows_whole: bool  # All of the thin factor is near, so blocks serve only to keep sums short.
    walk: Walk
    streams: tuple[Stream, ...] = ()
    scales: tuple[StagedScale, ...] = ()
    thin_copy: BlockCopy | None = None
    thin_at: int = 0  # in scratch

    @property
    def looped(self) -> tuple[Axis, ...]:
        return self.matmul.depths[: len(self.matmul.depths) - self.unrolled]

    @property
    def order(self) -> Hashable:
        """All that decides the bits of a result."""
        return tuple(axis.size for axis in self.matmul.depths), self.depth_blocks, self.turns


def _even_part(size: int, most: int, multiple: int = 1) -> int:
    return math.ceil(size / math.ceil(size / most) / multiple) * multiple


def _depth_blocks(depths: Sequence[Axis], vector: Axis, lanes: int, room: int) -> tuple[int, ...]:
    """The fields that follow the vector's axis stay together."""
    sizes = []
    for axis in reversed(depths):
        sizes.append(_even_part(axis.size, room, lanes if axis is vector else 1))
        room = max(room // axis.size, 1)
    return tuple(reversed(sizes))


def _vector_axis(matmul: TileProduct, streamed: Load, loops: Loops) -> Axis | None:
    """That along which the streamed factor's memory runs. Axes after it count the fields of an element."""
    address = loops.address_of(streamed)
    for position, axis in reversed(list(enumerate(matmul.depths))):
        step, fields = address.stride(axis.variable), matmul.depths[position + 1 :]
        if step != 0:
            can_unroll = volume(fields) <= 2 * _MOST_UNROLLED and all(each.is_whole for each in fields)
            return axis if step == 1 and can_unroll else None
    return None


def _unrolled(depths: Sequence[Axis], sizes: Sequence[int], vector: Axis, lanes: int) -> tuple[int, int]:
    """How many of the last axes to unroll, and their vectors, which then know their fields."""
    count = len(depths) - 1 - depths.index(vector)
    copies = volume(depths[len(depths) - count :])
    for axis, size in reversed(list(zip(depths, sizes))[: len(depths) - count]):
        steps = axis.size / lanes if axis is vector else axis.size
        if not axis.is_whole or size < axis.size or steps % 1 or copies * steps > _MOST_UNROLLED:
            break
        count, copies = count + 1, copies * int(steps)
    return count, copies


def _is_decoded(factor: Expr) -> bool:
    """Whether it takes more than loading and widening."""
    return len(reachable([factor])) > 2


def _vectors(
    matmul: TileProduct, streams_left: bool, loops: Loops, machine: Machine
) -> tuple[Axis, int] | None:
    """Their axis and their lanes, if both factors can be read along it."""
    thin, wide = (matmul.right, matmul.left) if streams_left else (matmul.left, matmul.right)
    streamed, lanes = main_load(wide), matmul.unit.lanes(machine)
    if not streamed or not (vector := _vector_axis(matmul, streamed, loops)):
        return None
    # Vector loops take one row of plain weights at a time, which memory likes best.
    is_of_fit_depth = _SHORTEST_GEMV <= volume(matmul.depths) / lanes <= LONGEST_CHAIN**2
    if not matmul.rows and not (_is_decoded(wide) and is_of_fit_depth):
        return None
    thin_address = loops.plain_address(main_load(thin))
    if vector is matmul.depths[-1] and not (thin_address and thin_address.stride(vector.variable) == 1):
        return None
    if not _is_decoded(wide):
        return (vector, lanes) if vector.size >= 2 * lanes else None
    return next(((vector, count) for count in (lanes, lanes // 2) if vector.size >= count), None)


def as_dot_products(
    matmul: TileProduct, loops: Loops, scratch: Scratch, machine: Machine
) -> DotProducts | None:
    unit, depths, depth = matmul.unit, matmul.depths, volume(matmul.depths)
    rows, columns = full_volume(matmul.rows), full_volume([*matmul.outer_columns, matmul.column])
    is_thin = has_few_rows(rows, depth) or has_few_columns(columns, depth, unit.lanes(machine))
    if not is_thin or unit.rows > 1 or not (found := _vectors(matmul, columns < rows, loops, machine)):
        return None
    vector, lanes = found
    tile_columns = 4 if machine.vector_registers >= 4 * _REGISTERS_FOR_A_COLUMN else 2
    if lanes < tile_columns:
        return None
    tile_rows = _even_part(matmul.rows[-1].size, _MOST_ROWS) if matmul.rows else 1
    thin_side = min(rows, columns)
    nbytes = min(max(machine.l1_bytes // 2 // thin_side, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
    room = LONGEST_CHAIN * lanes if thin_side == 1 else nbytes // matmul.left.dtype.itemsize
    sizes = _depth_blocks(depths, vector, lanes, room)
    unrolled, copies = _unrolled(depths, sizes, vector, lanes)
    expressions = reachable([matmul.left, matmul.right])
    tests = [loops.test(test) for expr in expressions for test in expr.tests]
    cuts = choose_walk(
        depths[: len(depths) - unrolled], tests, vector, lanes, work(expressions), machine
    ).cuts
    schedule = DotProducts(
        matmul=matmul,
        vector=vector,
        lanes=lanes,
        unrolled=unrolled,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        turns=2 if tile_rows == 1 and copies > 1 else 1,
        depth_blocks=sizes,
        streams_left=columns < rows,
        reads_rows_whole=thin_side == 1 or math.prod(sizes) >= depth,
        walk=replace(uncut_walk(machine), cuts=cuts),
    )
    schedule = _with_streams(schedule, loops, machine)
    has_groups = len(schedule.looped) == 1 and depths[0] is not vector and sizes[0] >= _MANY_GROUPS
    if has_groups and copies <= _SMALL_GROUP and not schedule.streams_left:
        axes = matmul.column.block(tile_columns), depths[0].block(sizes[0])
        schedule = replace(schedule, scales=tuple(staged_scales(matmul.right, axes, loops, scratch, machine)))
    return schedule if vector is depths[-1] else _with_thin_packed(schedule, loops, scratch, machine)


def _with_streams(schedule: DotProducts, loops: Loops, machine: Machine) -> DotProducts:
    matmul = schedule.matmul
    if schedule.streams_left:
        factor, rows = matmul.left, matmul.rows[-1].block(schedule.tile_rows)
    else:
        factor, rows = matmul.right, matmul.column.block(schedule.tile_columns)
    if not schedule.looped or not far_load(factor, machine):
        return schedule
    trip = schedule.looped[-1].block(schedule.lanes if schedule.looped[-1] is schedule.vector else 1)
    return replace(schedule, streams=tuple(streams_of(factor, rows, trip, loops, schedule.reads_rows_whole)))


def _with_thin_packed(schedule: DotProducts, loops: Loops, scratch: Scratch, machine: Machine) -> DotProducts:
    matmul, vector = schedule.matmul, schedule.vector
    thin, own = (matmul.right, (matmul.column,)) if schedule.streams_left else (matmul.left, matmul.rows)
    axes = [*own, *(axis for axis in matmul.depths if axis is not vector), vector]
    array = Array("thin", ArrayShape(thin.dtype, tuple(axis.size for axis in axes)))
    packed = Load(array, tuple(ix.of(axis.variable) for axis in axes), tests=())
    return replace(
        schedule,
        matmul=replace(matmul, right=packed) if schedule.streams_left else replace(matmul, left=packed),
        thin_copy=schedule_packing(thin, array, axes, loops, scratch, machine),
        thin_at=scratch.brief(array.shape.nbytes),
    )
