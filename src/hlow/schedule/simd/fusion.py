"""Schedules a fusion: one launch over its tiles, and then one for each sum that those cut into chunks."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hlow.hlo.ir import Node
from hlow.nests.build import build_nests, reusable_operands
from hlow.nests.ir import Array, Nest, Nests
from hlow.passes.fusion.config import FusionConfig
from hlow.schedule.base import Schedule, Workspace
from hlow.schedule.simd.launches import TiledLaunch, adding_shares, schedule_launch
from hlow.schedule.simd.tiling import Tiler
from hlow.target.machine import NOMINAL_CORES, Machine

_FEWEST_CORES = 2


@dataclass(frozen=True)
class TiledFusion(Schedule):
    nests: Nests = field(compare=False)
    homes: Mapping[Array, int | Workspace] = field(compare=False)  # A number counts operands, then results.
    launches: tuple[TiledLaunch, ...]


def schedule(fusion: Node, machine: Machine) -> TiledFusion:
    found = build_nests(fusion, machine)
    homes: dict[Array, int | Workspace] = {array: n for n, array in enumerate(found.operands + found.results)}
    main = _launch(found.nests, homes, machine, FusionConfig.of(fusion).tiles)
    shares = {each.array: each.workspace for nest in main.nests for each in nest.shares}
    homes |= shares
    totals = [_launch([adding_shares(nest)], homes, machine) for nest in main.nests if nest.shares]
    return TiledFusion(
        nests=found,
        homes=homes,
        launches=(main, *totals),
        updates=found.updates,
        may_overwrite=reusable_operands(found, is_cut=main.tiling.count > 1),
        workspaces=tuple(shares.values()),
    )


def other_tile_sizes(fusion: TiledFusion, machine: Machine) -> list[tuple[int, ...]]:
    """What tuning tries."""
    nests, tiling = fusion.nests.nests, fusion.launches[0].tiling
    return Tiler(nests, _inner(nests, fusion.homes), machine, machine.cores).neighbours(tiling)


def _inner(nests: Sequence[Nest], homed: Collection[Array]) -> set[Array]:
    return {array for nest in nests for array, _ in nest.writes() if array not in homed}


def _launch(
    nests: Sequence[Nest], homed: Collection[Array], machine: Machine, tuned: Sequence[int] = ()
) -> TiledLaunch:
    """Tiles decide the order of sums, which must not depend on the number of cores.

    So the order is that of the tiles for a fixed number of cores. A machine with more gets finer tiles, if
    they keep that order. A sum cannot be cut finer, so where that is the main work the number is larger.
    """
    inner, fixed = _inner(nests, homed), machine.cores
    if any(nest.reductions for nest in nests):
        main = [nest for nest in nests if nest.is_matmul] or nests
        shares_a_sum = any(nest.reduced.intersection(nest.tiled) for nest in main)
        fixed = NOMINAL_CORES if shares_a_sum else _FEWEST_CORES
    tiling = Tiler(nests, inner, machine, fixed).choose()
    if tuned:
        return schedule_launch(nests, inner, replace(tiling, sizes=tuple(tuned)), machine)
    coarse, cores = schedule_launch(nests, inner, tiling, machine), machine.cores
    while cores > fixed:
        finer = Tiler(nests, inner, machine, cores, tiling).choose()
        if finer.sizes == tiling.sizes:
            break
        fine = schedule_launch(nests, inner, finer, machine, like=coarse)
        if fine.orders == coarse.orders:
            return fine
        cores //= 4
    return coarse
