"""Runs a map that reads along one axis and writes along another, by turning tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlow.codegen.simt.accesses import assumed_below, below, digits, holds, read, under, write
from hlow.codegen.simt.points import Environment, Points
from hlow.codegen.simt.scope import LaunchScope
from hlow.kernel import formats
from hlow.nests import index as ix
from hlow.nests.index import Index, Var
from hlow.schedule.simt.transpose import TransposeLaunch


class _Transpose:
    def __init__(self, scope: LaunchScope, launch: TransposeLaunch) -> None:
        self.scope, self.launch = scope, launch
        (self.nest,) = launch.nests
        variables, side = self.nest.variables, launch.side
        by_name = {variable.name: variable for variable in variables}
        self.cut = by_name[launch.along], by_name[launch.across]
        tiles = [Var(math.ceil(v.extent / side)) if v in self.cut else v for v in variables]
        tile = digits(below(scope.b.block_id, launch.blocks), tiles)
        self.corner = {v: tile[t] * (side if v in self.cut else 1) for v, t in zip(variables, tiles)}

    def _sweep(self, fast: Var, slow: Var) -> Iterator[tuple[Points, list[Index]]]:
        """Covers the tile with neighbouring threads along `fast`: points, and places in shared memory."""
        b, thread, corner = self.scope.b, self.scope.thread, self.corner
        side, pitch = self.launch.side, self.launch.pitch
        lines = [thread // side + n for n in range(0, side, b.threads // side)]
        for batch in [lines] if slow.extent % side == 0 else [[line] for line in lines]:
            offsets = [{fast: thread % side, slow: line} for line in batch]
            points: list[Environment] = [
                {v: assumed_below(corner[v] + at.get(v, 0), v.extent) for v in corner} for at in offsets
            ]
            with under(b, holds(b, [v.high - (corner[v] + offset) for v, offset in offsets[0].items()])):
                places = [ix.combine([at[v] for v in self.cut], (1, pitch)) for at in offsets]
                yield Points(self.scope, points), places

    def emit(self) -> None:
        b, (along, across) = self.scope.b, self.cut
        size = self.launch.side * self.launch.pitch
        tiles = {load: b.shared(formats.storage_type(load.dtype), size) for load in self.launch.loads}
        for points, places in self._sweep(along, across):
            for load, tile in tiles.items():
                write(b, tile, places, [formats.encode(b, x, load.dtype) for x in points.values(load)])
        b.barrier()
        for points, places in self._sweep(across, along):
            for load, tile in tiles.items():
                stored = read(b, tile, formats.storage_type(load.dtype), places)
                points.known[load] = [formats.decode(b, x, load.dtype) for x in stored]
            points.store_all(self.nest.stores)


def emit_transpose(scope: LaunchScope, launch: TransposeLaunch) -> None:
    _Transpose(scope, launch).emit()
