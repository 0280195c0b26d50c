"""A map that reads along one axis and writes along another turns square tiles in shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from hlow.nests.ir import Load, Nest
from hlow.schedule.simt.launch import NestsLaunch, block_threads
from hlow.schedule.simt.traits import heaviest_loads, step
from hlow.target.gpu import Gpu

_SIDE = 32
_PITCH = _SIDE + 1  # so that a column falls in every bank of shared memory
_SHORTEST = 16  # side that fills enough of a tile
_MOST_WORK = 100  # expressions; more would hide the cost of strided loads


@dataclass(frozen=True, kw_only=True)
class TransposeLaunch(NestsLaunch):
    """Loads are contiguous `along` the variable of that name, and stores `across` another."""

    side: int
    pitch: int
    along: str
    across: str
    turns: tuple[str, ...]  # the arrays of the loads
    loads: tuple[Load, ...] = field(compare=False)


def schedule_transpose(nest: Nest, gpu: Gpu) -> TransposeLaunch | None:
    expressions = nest.expressions
    is_light_map = not nest.reductions and not nest.serial and len(expressions) <= _MOST_WORK
    if not is_light_map or len(nest.variables) < 2 or gpu.max_threads < _SIDE:
        return None
    *others, across = nest.variables
    strided = [x for x in heaviest_loads(expressions) if _SHORTEST <= step(x, across) < math.inf]
    along = next((v for load in strided for v in others if step(load, v) == 1), None)
    if not along or min(along.extent, across.extent) < _SHORTEST:
        return None
    loads = [load for load in strided if step(load, along) == 1 and not load.array.is_updated]
    while sum(load.dtype.itemsize for load in loads) * _SIDE * _PITCH > gpu.shared_bytes:
        loads.pop()
    tiles = [math.ceil(v.extent / _SIDE) if v in (along, across) else v.extent for v in nest.variables]
    return TransposeLaunch(
        blocks=math.prod(tiles),
        threads=block_threads(gpu),
        nests=(nest,),
        side=_SIDE,
        pitch=_PITCH,
        along=along.name,
        across=across.name,
        turns=tuple(load.array.name for load in loads),
        loads=tuple(loads),
    )
