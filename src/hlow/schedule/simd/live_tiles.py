"""The tiles of a launch whose loops stop at run-time sizes: how many there really are, and how large.

The schedule's own tiles are for the bounds. They set the scratch, and no live one is larger.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hlow.hlo.shapes import ceil_div
from hlow.hlo.sizes import maximum, minimum
from hlow.nests.forms import index_forms, split_factors
from hlow.nests.ir import Nest
from hlow.nests.products import Roles
from hlow.schedule.simd.tiling import USUAL_TILE_ROWS, WIDEST_VECTOR, Tiling, nest_cycles
from hlow.target.machine import PARALLEL_CYCLES, Machine
from hlow.target.widths import LEAST_SHARE_CYCLES

_LOOP_TASKS_FOR_EACH_CORE = 4  # A matmul gets one, as each further tile reads the right factor again.
_SHORTEST_RUN = 256  # elements; shorter tiles of a vector's own axis are not worth claiming
_CYCLE_FRACTIONS = 1024  # A size has integer factors, and one point takes a fraction of a cycle.


@dataclass(frozen=True)
class LiveTiles:
    """Each number is a `Size`."""

    tiling: Tiling = field(compare=False)
    threads: int = field(compare=False)  # the most that its work pays for
    sizes: str


def _grain(nests: Sequence[Nest], axis: int) -> tuple[int, int] | None:
    """What a tile's size must be a multiple of, and the least worth having. None if it must stay as it is."""
    multiple, least = 1, 1
    for nest in nests:
        variable, forms = nest.tiled[axis], index_forms(nest)
        if nest.is_matmul and (variable in nest.reduced or variable is nest.kept[-1]):
            return None
        multiple = math.lcm(multiple, *split_factors(forms, variable))
        if nest.is_matmul and variable in Roles.of(nest).rows[-1:]:
            multiple = math.lcm(multiple, USUAL_TILE_ROWS)
        if variable is nest.variables[-1]:
            multiple, least = math.lcm(multiple, WIDEST_VECTOR), _SHORTEST_RUN
    return multiple, least


def _evened(live: Tiling, nests: Sequence[Nest], limits: Sequence[int], cores: int) -> Tiling:
    """Cuts the outermost limited axis that it can into equal tiles, enough for the cores at any size."""
    fixed_tasks = math.prod(
        live.tasks(axis)
        for axis in live.order
        if not nests[0].tiled[axis].is_limited and axis not in live.summed
    )
    has_matmul = any(nest.is_matmul for nest in nests)
    wanted = ceil_div(cores * (1 if has_matmul else _LOOP_TASKS_FOR_EACH_CORE), fixed_tasks)
    for axis in live.order:
        is_reduced = any(nest.tiled[axis] in nest.reduced for nest in nests)
        grain = _grain(nests, axis) if nests[0].tiled[axis].is_limited and not is_reduced else None
        if grain and (most := live.sizes[axis]) > max(grain):
            multiple, least = grain
            tiles = maximum(ceil_div(limits[axis], wanted * most), 1) * wanted
            even = ceil_div(maximum(ceil_div(limits[axis], tiles), least), multiple) * multiple
            extents = (*live.extents[:axis], limits[axis], *live.extents[axis + 1 :])
            return replace(live, extents=extents).resized(axis, minimum(even, most))
    return live


def _halved(live: Tiling, nests: Sequence[Nest]) -> Tiling:
    """Gives a short sum two tiles. Their size sets its order, so the number of cores must not."""
    axis = live.summed[0]
    if not nests[0].tiled[axis].is_limited or not (grain := _grain(nests, axis)):
        return live
    multiple, least = grain
    half = maximum(ceil_div(live.extents[axis], 2), max(least, 2 * USUAL_TILE_ROWS))
    return live.resized(axis, minimum(ceil_div(half, multiple) * multiple, live.sizes[axis]))


def live_tiles(nests: Sequence[Nest], tiling: Tiling, machine: Machine) -> LiveTiles | None:
    if not any(variable.is_limited for nest in nests for variable in nest.variables):
        return None
    limits = [variable.limit for variable in nests[0].tiled]
    # An axis that is not cut has its one tile even if it is empty, since a sum along it has still to start.
    extents = [limit if tiling.tiles(axis) > 1 else tiling.extents[axis] for axis, limit in enumerate(limits)]
    live = replace(tiling, extents=tuple(extents))
    if tiling.cycles >= PARALLEL_CYCLES:
        live = _evened(live, nests, limits, machine.cores)
    if len(live.summed) == 1 and any(nest.is_matmul for nest in nests):
        live = _halved(live, nests)
    cycles = sum(
        math.prod(v.limit for v in nest.variables)
        * math.ceil(_CYCLE_FRACTIONS * nest_cycles(nest, machine) / nest.size)
        for nest in nests
    )
    spelt = ", ".join(f"{extent} by {size}" for extent, size in zip(live.extents, live.sizes))
    return LiveTiles(live, cycles // (_CYCLE_FRACTIONS * LEAST_SHARE_CYCLES), spelt)
