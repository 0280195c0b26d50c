"""Runs a map that reads along one axis and writes along another, by turning tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlow.codegen.indices import Environment
from hlow.codegen.simt.accesses import assumed_below, below, digits, holds, read, under, write
from hlow.codegen.simt.kernels import NestsTask
from hlow.codegen.simt.points import Points
from hlow.kernel import formats
from hlow.nests.index import Index, Var
from hlow.schedule.simt.transpose import TransposeLaunch


def emit_transpose(b: NestsTask, launch: TransposeLaunch) -> None:
    side, (nest,) = launch.side, launch.nests
    by_name = {variable.name: variable for variable in nest.variables}
    along, across = cut = by_name[launch.along], by_name[launch.across]
    tiles = [Var(math.ceil(v.extent / side)) if v in cut else v for v in nest.variables]
    tile = digits(below(b.block_id, launch.blocks), tiles)
    corner = {v: tile[t] * (side if v in cut else 1) for v, t in zip(nest.variables, tiles)}

    def sweep(fast: Var, slow: Var) -> Iterator[tuple[Points, list[Index]]]:
        """Covers the tile with neighbouring threads along `fast`: points, and places in shared memory."""
        lines = [b.thread // side + n for n in range(0, side, b.threads // side)]
        for batch in [lines] if slow.extent % side == 0 else [[line] for line in lines]:
            offsets = [{fast: b.thread % side, slow: line} for line in batch]
            points: list[Environment] = [
                {v: assumed_below(corner[v] + at.get(v, 0), v.extent) for v in corner} for at in offsets
            ]
            with under(b, holds(b, [v.high - (corner[v] + offset) for v, offset in offsets[0].items()])):
                yield Points(b, points), [at[along] + at[across] * launch.pitch for at in offsets]

    squares = {load: b.shared(formats.storage_type(load.dtype), side * launch.pitch) for load in launch.loads}
    for points, places in sweep(along, across):
        for load, square in squares.items():
            write(b, square, places, [formats.encode(b, x, load.dtype) for x in points.values(load)])
    b.barrier()
    for points, places in sweep(across, along):
        for load, square in squares.items():
            stored = read(b, square, formats.storage_type(load.dtype), places)
            points.known[load] = [formats.decode(b, x, load.dtype) for x in stored]
        points.store_all(nest.stores)
