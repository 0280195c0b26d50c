"""What a matmul costs, with its packing and its traffic, when it is cut into tiles of a given size."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence

from hlow.nests.index import Var, volume
from hlow.nests.ir import Array, Expr, Load, Nest, Packed
from hlow.nests.products import Roles, product_of
from hlow.schedule.simd.products import main_load
from hlow.schedule.simd.register_tiles import BLOCK_DEPTH, STREAMED_ROWS, room_to_keep
from hlow.target.machine import Machine

# Cycles for each vector of a factor that a tile takes in.
_STREAMED, _FETCHED, _PACKED, _TRANSPOSED = 0.4, 1.2, 3.5, 7.0
CALL_CYCLES = 60  # of the microkernel, with working out where its panel lies
# To start on another row of a factor that comes from memory. A few rows are too little work to hide it.
_PAGE_CYCLES, _STREAMED_PAGE_CYCLES = 40, 300
_PAGE_VECTORS = 128  # A longer row gains nothing more.
# The usual heights of a register tile, and how much slower each is for its extra loads.
_SLOWDOWNS = {6: 1, 5: 1.03, 4: 1.08}
# A unit of tiles outruns all but the first two caches. These are cycles for a line from beyond them, for a
# line of sums to leave the tiles and come back, and to shape the tiles. They are estimates, and not fitted.
_FAR_LINE, _SUMS_LINE, _SHAPING_CYCLES = 5.0, 4.0, 200


def _runs_along(factor: Expr, variables: Collection[Var]) -> bool:
    terms = load.array.address(load.indices).terms if (load := main_load(factor)) else {}
    steps = (1, len(factor.args)) if isinstance(factor, Packed) else (1,)
    return any(terms.get(variable) in steps for variable in variables)


@functools.lru_cache(1024)
def _rows_computed(all_rows: int, rows_in_a_tile: int, slowdowns: tuple[tuple[int, float], ...]) -> float:
    """With those that only fill up register tiles, at the height that wastes least."""
    whole, rest = divmod(all_rows, rows_in_a_tile)
    return min(
        (whole * math.ceil(rows_in_a_tile / height) + math.ceil(rest / height)) * height * slowdown
        for height, slowdown in slowdowns
    )


class MatmulCost:
    def __init__(self, nest: Nest, inner: Collection[Array], machine: Machine) -> None:
        self.nest, self.machine = nest, machine
        product = product_of(nest)
        left, right = product.args
        self.unit = product.unit
        self.minor = nest.kept[-1]
        self.roles = Roles.of(nest).with_column(self.minor)
        self.all_rows = math.prod(variable.extent for variable in self.roles.rows)
        self.depth = math.prod(variable.extent for variable in self.roles.depth)
        self.word_bytes = left.dtype.itemsize
        self.lanes = self.unit.lanes(machine)
        self.width = self.unit.panel_width(machine, self.all_rows, self.minor.extent)
        is_left_near = isinstance(left, Load) and left.array in inner
        self.left_cost = 0 if is_left_near else _FETCHED if _runs_along(left, nest.reduced) else _TRANSPOSED
        self.right_cost = _PACKED if _runs_along(right, [self.minor]) else _TRANSPOSED
        is_large = self.depth * self.minor.extent * self.word_bytes > 2 * machine.l2_bytes
        self.is_right_far = is_large and self.right_cost == _PACKED
        self.points, self.room = nest.size, room_to_keep(nest, machine)
        self.all_columns = volume(self.roles.batch + self.roles.columns)
        slowdowns = dict.fromkeys(_SLOWDOWNS, 1.0) if machine.has_wide_second_cache else _SLOWDOWNS
        self.heights = ((2 * self.unit.tile_side, 1.0),) if self.unit.tile_side else tuple(slowdowns.items())
        # For the batch, rows, columns and minor axis: the part that is never cut, and the shared axes.
        self.parts = [
            (
                volume(v for v in role if v not in nest.tiled),
                [n for n, v in enumerate(nest.tiled) if v in role],
            )
            for role in (*self.roles[:3], [self.minor])
        ]

    def cycles(self, sizes: Sequence[int], cores: int) -> float:
        """For the whole matmul, in tiles of these sizes along the shared axes."""
        machine, all_rows = self.machine, self.all_rows
        batch, rows, columns, run = (
            uncut * math.prod(map(sizes.__getitem__, axes)) for uncut, axes in self.parts
        )
        block_depth = min(self.depth, BLOCK_DEPTH)
        fetched = _FAR_LINE if self.unit.tile_side else _FETCHED

        # A packed right factor serves one tile's rows or, if it is kept, all the rows that its core takes.
        reuse, rereading = rows, 0.0
        kept_bytes = batch * columns * self.depth * self.word_bytes
        if rows < all_rows and kept_bytes <= self.room:
            right_tiles = self.all_columns / batch / columns
            reuse = max(int(all_rows / max(cores / right_tiles, 1)), rows)
            for_a_vector = _STREAMED if kept_bytes < machine.l2_bytes / 2 else fetched
            rereading = for_a_vector * (1 / rows + 1 / reuse)

        # From here on, these are cycles for each of the unit's instructions.
        cost = _rows_computed(all_rows, rows, self.heights) / self.unit.per_cycle / all_rows
        cost += self.right_cost / reuse + rereading + self.left_cost / columns
        if self.is_right_far:
            page_cycles = _STREAMED_PAGE_CYCLES if all_rows <= STREAMED_ROWS else _PAGE_CYCLES
            cost += page_cycles / (reuse * min(run / self.lanes, _PAGE_VECTORS))
        cost += CALL_CYCLES / (rows * block_depth * self.width / self.lanes)
        does_left_spill = rows * block_depth * self.word_bytes > 0.6 * machine.l2_bytes
        if does_left_spill:
            cost += _STREAMED / self.width
        if self.unit.tile_side:
            cost += self._traffic_of_tiles(batch, rows, columns, block_depth)
        return cost * self.points / self.lanes

    def _traffic_of_tiles(self, batch: int, rows: int, columns: int, block_depth: int) -> float:
        """What hides behind the arithmetic of vectors, and does not behind that of tiles."""
        sums_and_left_bytes = rows * (columns + block_depth) * self.word_bytes
        cost = _SUMS_LINE / block_depth
        if self.depth > block_depth:  # Between blocks the sums wait in the second cache, if they fit.
            crowding = max(sums_and_left_bytes / (self.machine.l2_bytes / 2), 1)
            cost += _FAR_LINE * math.log2(crowding) / block_depth
        cost += _FETCHED / rows  # The first rows wait for each panel.
        if self.left_cost:
            cost += _FAR_LINE / columns
        return cost + _SHAPING_CYCLES * self.lanes / (batch * rows * columns * self.depth)
