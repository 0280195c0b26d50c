"""Runs nests that share rows, one tile in each block."""

from __future__ import annotations

from hlow.codegen.simt.accesses import below
from hlow.codegen.simt.loops import NestEmitter
from hlow.codegen.simt.scope import LaunchScope
from hlow.nests.index import Index
from hlow.schedule.simt.tiles import RowTiles, TileLaunch


def emit_tiles(scope: LaunchScope, launch: TileLaunch) -> None:
    b = scope.b
    for phase in launch.phases:
        for array in phase.in_shared_memory:
            scope.keep_in_block(array)
    if len(launch.phases) == 1:
        return _emit_tile(scope, launch.phases[0], below(b.block_id, launch.blocks))
    # However many blocks of a cooperative launch are resident, they take turns at the same tiles.
    for number, phase in enumerate(launch.phases):
        if number:
            b.grid_barrier()
        count = phase.tiles * phase.chunks
        with b.loop(b.block_id, count, b.block_count) as block:
            _emit_tile(scope, phase, below(block, count))
            if phase.in_shared_memory:  # The next turn writes there too.
                b.barrier()


def _emit_tile(scope: LaunchScope, tiles: RowTiles, block: Index) -> None:
    for number, mapping in enumerate(tiles.nests):
        if number:
            scope.b.barrier()
        scope.since = scope.b.mark()
        NestEmitter(scope, tiles, mapping, block).emit()
