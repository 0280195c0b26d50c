"""Schedules a fusion: one launch over its tiles, and then one for each sum that those cut into chunks.

On many cores, a launch before it may pack panels, total a scan's chunks or run a matmul in finer tiles.
That changes no bit.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hlow.hlo.ir import Node
from hlow.nests.build import adding_shares, build_nests, reusable_operands
from hlow.nests.forms import has_sizes, index_forms
from hlow.nests.ir import Array, Nest, Nests
from hlow.passes.fusion.config import FusionConfig
from hlow.schedule.base import Schedule, Workspace
from hlow.schedule.simd.launches import TiledLaunch, schedule_launch
from hlow.schedule.simd.owned_scatter import by_owners
from hlow.schedule.simd.running_chunks import in_running_chunks
from hlow.schedule.simd.shared_panels import with_shared_panels
from hlow.schedule.simd.tiling import Tiler, Tiling, nest_cycles
from hlow.target.machine import NOMINAL_CORES, PARALLEL_CYCLES, Machine

_FEWEST_CORES = 2
# Dividing a shorter one does not repay another launch, and storing what it makes.
_LONG_TASK_CYCLES = 100_000


@dataclass(frozen=True)
class TiledFusion(Schedule):
    """Each workspace has the name of the array that a launch fills it with."""

    nests: Nests = field(compare=False)
    launches: tuple[TiledLaunch, ...]
    tiling: Tiling = field(compare=False)  # along the fusion's own shared axes

    @cached_property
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
    divided = _for_many_cores(main, found, machine)
    split = [each for each in divided[-1].nests if each.shares]
    chunks = main.tiles_that_run.chunks
    adding = [adding_shares(each.nest, each.shares, each.nest.kept, chunks) for each in split]
    totals = [_launch([nest], found.results, machine) for nest in adding]
    launches = (*divided, *totals)
    return TiledFusion(
        nests=found,
        launches=launches,
        tiling=main.tiling,
        updates=found.updates,
        may_overwrite=reusable_operands(found, is_cut=any(each.tiling.count > 1 for each in divided)),
        workspaces=tuple(_workspace(array) for each in launches for array in each.workspaces),
    )


def _for_many_cores(main: TiledLaunch, found: Nests, machine: Machine) -> Sequence[TiledLaunch]:
    """What runs in its place, with the same bits."""
    if machine.cores <= _FEWEST_CORES or main.tiling.cycles < PARALLEL_CYCLES or main.live:
        return [main]
    if not any(nest.is_matmul for nest in found.nests):
        return in_running_chunks(main, machine) or [by_owners(main, machine) or main]
    nests = found.nests
    launches: list[TiledLaunch] = []
    for part in _matmuls_apart(main, found, machine) or [main]:
        launches += with_shared_panels(part, nests[: len(part.nests)], found.operands, machine)
        nests = nests[len(part.nests) :]
    return launches


def _matmuls_apart(main: TiledLaunch, found: Nests, machine: Machine) -> Sequence[TiledLaunch] | None:
    """A sum along a shared axis fixes the tiles. If those are too few, the nests before it get their own."""
    count = next((n for n, nest in enumerate(found.nests) if nest.reduced.intersection(nest.tiled)), 0)
    early, late, tasks = found.nests[:count], found.nests[count:], main.tiling.task_count
    cycles = sum(nest_cycles(nest, machine) for nest in early)
    if 2 * tasks > machine.cores or cycles < main.tiling.cycles / 2 or cycles / tasks < _LONG_TASK_CYCLES:
        return None
    handed_on = _inner(early, found.results) & {array.memory for nest in late for array, _ in nest.reads()}
    stored = [*found.results, *handed_on]
    rest = replace(main.tiling, cycles=main.tiling.cycles - cycles)
    second = schedule_launch(late, _inner(late, stored), rest, machine, like=main.orders[count:])
    first = _finest(Tiler(early, _inner(early, stored), machine), main.orders[:count], None, tasks)
    if not first or first.tiling.task_count < 2 * tasks or second.orders != main.orders[count:]:
        return None
    return replace(first, fills=tuple(sorted(handed_on, key=str))), second


def _workspace(array: Array) -> Workspace:
    padded = max(map(operator.mul, array.shape.dims, array.strides), default=1)
    return Workspace(array.name, padded * array.shape.dtype.itemsize)


def other_tile_sizes(fusion: TiledFusion, machine: Machine) -> list[tuple[int, ...]]:
    """What tuning tries."""
    nests, tiling = fusion.nests.nests, fusion.tiling
    return Tiler(nests, _inner(nests, fusion.nests.results), machine).neighbours(tiling)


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
    tiler = Tiler(nests, inner, machine)
    tiling = tiler.choose(fixed)
    if tuned:
        return schedule_launch(nests, inner, replace(tiling, sizes=tuple(tuned)), machine)
    coarse = schedule_launch(nests, inner, tiling, machine)
    return _finest(tiler, coarse.orders, tiling, fixed) or coarse


def _finest(
    tiler: Tiler, orders: list[Hashable], coarse: Tiling | None, too_few_cores: int
) -> TiledLaunch | None:
    """The launch for the most cores that keeps these orders, and the `coarse` tiles' cuts of sums."""
    cores, refused = tiler.machine.cores, None
    while cores > too_few_cores:
        finer = tiler.choose(cores, coarse)
        if coarse and finer.sizes == coarse.sizes:
            break
        if finer.sizes != refused:
            fine = schedule_launch(tiler.nests, tiler.inner, finer, tiler.machine, like=orders)
            if fine.orders == orders:
                return fine
        cores, refused = cores // 2, finer.sizes
    return None
