"""Launches a map that reads along one axis and writes along another, by turning tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlow.codegen.simt.accesses import assumed_below, below, holds, read, under, write
from hlow.codegen.simt.layout import block_threads, digits, heaviest_loads, step, volume
from hlow.codegen.simt.points import Environment, Points
from hlow.codegen.simt.site import Fusion, Site
from hlow.kernel import formats
from hlow.nests import index as ix
from hlow.nests.index import Index, Var
from hlow.nests.ir import Load, Nest

_SIDE = 32
_PITCH = _SIDE + 1  # so that a column falls in every bank of shared memory
_SHORTEST = 16
_MOST_WORK = 100


def launch_transposed(fusion: Fusion, nest: Nest) -> bool:
    """Launches nothing, and says so, unless the nest is such a map."""
    expressions, gpu = nest.expressions(), fusion.gpu
    if nest.reductions or nest.serial or len(nest.variables) < 2 or len(expressions) > _MOST_WORK:
        return False
    *others, across = nest.variables
    strided = [x for x in heaviest_loads(expressions) if _SHORTEST <= step(x, across) < math.inf]
    along = next((v for load in strided for v in others if step(load, v) == 1), None)
    if not along or min(along.extent, across.extent) < _SHORTEST or gpu.max_threads < _SIDE:
        return False
    loads = [load for load in strided if step(load, along) == 1 and not load.array.is_updated]
    while sum(load.dtype.itemsize for load in loads) * _SIDE * _PITCH > gpu.shared_bytes:
        loads.pop()
    _Transpose(Site(fusion, [nest], block_threads(gpu)), nest, along, across).launch(loads)
    return True


class _Transpose:
    """Loads are contiguous `along` one variable, and stores `across` another."""

    def __init__(self, site: Site, nest: Nest, along: Var, across: Var) -> None:
        self.site, self.nest, self.cut = site, nest, (along, across)
        tiles = [Var(math.ceil(v.extent / _SIDE)) if v in self.cut else v for v in nest.variables]
        self.blocks = volume(tiles)
        tile = digits(below(site.b.block_id, self.blocks), tiles)
        self.corner = {v: tile[t] * (_SIDE if v in self.cut else 1) for v, t in zip(nest.variables, tiles)}

    def _sweep(self, fast: Var, slow: Var) -> Iterator[tuple[Points, list[Index]]]:
        """Covers the tile with neighbouring threads along `fast`: points, and places in shared memory."""
        b, thread, corner = self.site.b, self.site.thread, self.corner
        lines = [thread // _SIDE + n for n in range(0, _SIDE, b.threads // _SIDE)]
        for batch in [lines] if slow.extent % _SIDE == 0 else [[line] for line in lines]:
            offsets = [{fast: thread % _SIDE, slow: line} for line in batch]
            points: list[Environment] = [
                {v: assumed_below(corner[v] + at.get(v, 0), v.extent) for v in corner} for at in offsets
            ]
            with under(b, holds(b, [v.high - (corner[v] + offset) for v, offset in offsets[0].items()])):
                places = [ix.combine([at[v] for v in self.cut], (1, _PITCH)) for at in offsets]
                yield Points(self.site, points), places

    def launch(self, loads: list[Load]) -> None:
        b, (along, across) = self.site.b, self.cut
        tiles = {load: b.shared(formats.storage_type(load.dtype), _SIDE * _PITCH) for load in loads}
        for points, places in self._sweep(along, across):
            for load, tile in tiles.items():
                write(b, tile, places, [formats.encode(b, x, load.dtype) for x in points.values(load)])
        b.barrier()
        for points, places in self._sweep(across, along):
            for load, tile in tiles.items():
                stored = read(b, tile, formats.storage_type(load.dtype), places)
                points.known[load] = [formats.decode(b, x, load.dtype) for x in stored]
            points.store_all(self.nest.stores)
        b.launch(self.blocks)
