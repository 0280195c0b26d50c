"""Schedules `x @ w.T` where one factor is thin, as in a GEMV: vectors run along the depth."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from hlow.schedule.simd.axes import Loops, full_volume, volume
from hlow.schedule.simd.products import TileProduct, main_load
from hlow.schedule.simd.walks import Walk, uncut_walk
from hlow.target.machine import Machine
from hlow.target.matrix_units import has_few_columns, has_few_rows

# Of each row in a block: the least that memory delivers quickly, and the most worth having.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2048, 4096
_MOST_ROWS = 4
_REGISTERS_FOR_A_COLUMN = 8  # Its sums then take half of them.


@dataclass(frozen=True)
class DotProducts:
    """The thin factor's block stays in the first cache, and the other factor streams past once."""

    matmul: TileProduct
    lanes: int
    tile_rows: int
    tile_columns: int
    depth_blocks: tuple[int, ...]
    streams_left: bool
    prefetches: bool  # the streamed factor's next tile, whose runs are too short for the hardware to find
    walk: Walk

    @property
    def order(self) -> Hashable:
        """All that decides the bits of a result."""
        return tuple(axis.size for axis in self.matmul.depths)


def _even_part(size: int, most: int, multiple: int = 1) -> int:
    return math.ceil(size / math.ceil(size / most) / multiple) * multiple


def _depth_blocks(matmul: TileProduct, thin_side: int, lanes: int, machine: Machine) -> tuple[int, ...]:
    nbytes = min(max(machine.l1_bytes // 2 // thin_side, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
    room, sizes = nbytes // matmul.left.dtype.itemsize, []
    for axis in reversed(matmul.depths):
        sizes.append(_even_part(axis.size, room, lanes if axis is matmul.depths[-1] else 1))
        room = max(room // axis.size, 1)
    return tuple(reversed(sizes))


def as_dot_products(matmul: TileProduct, loops: Loops, machine: Machine) -> DotProducts | None:
    lanes = matmul.unit.lanes(machine)
    tile_columns = 4 if machine.vector_registers >= 4 * _REGISTERS_FOR_A_COLUMN else 2
    if not matmul.rows or lanes < tile_columns or matmul.unit.rows > 1:
        return None
    rows, columns = full_volume(matmul.rows), full_volume([*matmul.outer_columns, matmul.column])
    depth, innermost = volume(matmul.depths), matmul.depths[-1]
    is_thin = has_few_rows(rows, depth) or has_few_columns(columns, depth, lanes)
    if not is_thin or innermost.size < 2 * lanes:
        return None
    left, right = main_load(matmul.left), main_load(matmul.right)
    addresses = map(loops.plain_address, (left, right))
    run_along_depth = all(address and address.stride(innermost.variable) == 1 for address in addresses)
    if not (left and right and run_along_depth):
        return None
    streams_left = columns < rows
    return DotProducts(
        matmul=matmul,
        lanes=lanes,
        tile_rows=_even_part(matmul.rows[-1].size, _MOST_ROWS),
        tile_columns=tile_columns,
        depth_blocks=_depth_blocks(matmul, min(rows, columns), lanes, machine),
        streams_left=streams_left,
        prefetches=(left if streams_left else right).array.shape.nbytes > machine.l2_bytes,
        walk=uncut_walk(machine),
    )
