"""Schedules a fusion: one launch over its tiles, and then one for each sum that those cut into chunks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from hlow.hlo.ir import Node
from hlow.nests.build import adding_shares, build_nests, reusable_operands
from hlow.nests.forms import has_sizes, index_forms
from hlow.nests.ir import Array, Nest, Nests
from hlow.passes.fusion.config import FusionConfig
from hlow.schedule.base import Schedule, Workspace
from hlow.schedule.simd.launches import TiledLaunch, schedule_launch
from hlow.schedule.simd.tiling import Tiler
from hlow.target.machine import NOMINAL_CORES, Machine

_FEWEST_CORES = 2


@dataclass(frozen=True)
class TiledFusion(Schedule):
    """Each workspace has the name of the shares that it holds."""

    nests: Nests = field(compare=False)
    launches: tuple[TiledLaunch, ...]

    @property
    def reads_sizes(self) -> bool:
        forms = (form for nest in self.nests.nests for form in index_forms(nest))
        return any(launch.live for launch in self.launches) or any(map(has_sizes, forms))

    @property
    def inline_cycles(self) -> float | None:
        if self.reads_sizes:
            return None
        return sum(launch.tiling.cycles for launch in self.launches)


def schedule(fusion: Node, machine: Machine) -> TiledFusion:
    found = build_nests(fusion, machine)
    main = _launch(found.nests, found.results, machine, FusionConfig.of(fusion).tiles)
    split = [each for each in main.nests if each.shares]
    chunks = main.tiles_that_run.chunks
    adding = [adding_shares(each.nest, each.shares, each.nest.kept, chunks) for each in split]
    totals = [_launch([nest], found.results, machine) for nest in adding]
    return TiledFusion(
        nests=found,
        launches=(main, *totals),
        updates=found.updates,
        may_overwrite=reusable_operands(found, is_cut=main.tiling.count > 1),
        workspaces=tuple(_workspace(array) for each in split for array in each.shares.values()),
    )


def _workspace(shares: Array) -> Workspace:
    return Workspace(shares.name, shares.shape.dims[0] * shares.strides[0] * shares.shape.dtype.itemsize)


def other_tile_sizes(fusion: TiledFusion, machine: Machine) -> list[tuple[int, ...]]:
    """What tuning tries."""
    nests, tiling = fusion.nests.nests, fusion.launches[0].tiling
    return Tiler(nests, _inner(nests, fusion.nests.results), machine, machine.cores).neighbours(tiling)


def _inner(nests: Sequence[Nest], results: Collection[Array]) -> set[Array]:
    return {array for nest in nests for array, _ in nest.writes() if array not in results}


def _launch(
    nests: Sequence[Nest], results: Collection[Array], machine: Machine, tuned: Sequence[int] = ()
) -> TiledLaunch:
    """Tiles decide the order of sums, which must not depend on the number of cores.

    So the order is that of the tiles for a fixed number of cores. A machine with more gets finer tiles, if
    they keep that order. A sum cannot be cut finer, so where that is the main work the number is larger.
    """
    inner, fixed = _inner(nests, results), machine.cores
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
