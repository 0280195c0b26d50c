"""Cuts a fusion's nests into launches, and picks the strategy of each."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.nests.build import build_nests, reusable_operands
from hlow.nests.ir import Load, Nest, Nests
from hlow.passes.fusion.config import FusionConfig
from hlow.passes.grid.scatters import atomic_for
from hlow.schedule.base import Schedule, Workspace
from hlow.schedule.simt.launch import NestsLaunch, block_threads
from hlow.schedule.simt.matmul import schedule_matmul
from hlow.schedule.simt.tiles import schedule_tiles
from hlow.schedule.simt.transpose import schedule_transpose
from hlow.target.gpu import Gpu


@dataclass(frozen=True, kw_only=True)
class GridFusion(Schedule):
    """Each workspace has the name of the array that it holds."""

    launches: tuple[NestsLaunch, ...]
    nests: Nests = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class ScatterLaunch(NestsLaunch):
    """A thread for each element of the updates."""

    # With none, the updates are sorted, and the thread of the first one for a place applies them all.
    atomic: str | None


def schedule(node: Node, gpu: Gpu) -> GridFusion:
    found = build_nests(node, gpu)
    first, *others = FusionConfig.of(node).stages
    is_scatter = first.op is ops.SCATTER and not others
    launches = tuple(_scatter(first, found, gpu) if is_scatter else _launches(found.nests, found, gpu))
    workspaces = tuple(
        Workspace(array.name, array.shape.nbytes)
        for launch in launches
        for nest in launch.nests
        for array, _ in nest.writes()
        if array not in found.results and array.name not in launch.kept_on_chip
    )
    return GridFusion(
        updates=found.updates,
        may_overwrite=_overwritable(found),
        workspaces=workspaces,
        launches=launches,
        nests=found,
    )


def _launches(nests: Sequence[Nest], found: Nests, gpu: Gpu) -> Iterator[NestsLaunch]:
    """Each strategy takes the first nest, with any others that can join it."""
    while nests:
        if nests[0].is_matmul and (matmul := schedule_matmul(nests, found.results, gpu)):
            launch, nests = matmul
            yield launch
        elif len(nests) == 1 and (transpose := schedule_transpose(nests[0], gpu)):
            yield transpose
            return
        else:
            launches, nests = schedule_tiles(nests, found.results, gpu)
            yield from launches


def _scatter(scatter: Node, found: Nests, gpu: Gpu) -> Iterator[NestsLaunch]:
    (nest,) = found.nests
    atomic = atomic_for(scatter)
    if scatter.attrs["unique_indices"]:
        yield from _launches([replace(nest, serial=frozenset())], found, gpu)
    elif nest.serial and (atomic or scatter.attrs["indices_are_sorted"]):
        threads = block_threads(gpu)
        blocks = math.ceil(nest.size / threads)
        yield ScatterLaunch(blocks=blocks, threads=threads, nests=(nest,), atomic=atomic)
    else:  # Ordinary loops apply the updates in order.
        yield from _launches([nest], found, gpu)


def _overwritable(found: Nests) -> dict[int, list[int]]:
    """A load that is out of bounds reads its array's first element, which another thread might be writing."""
    guarded = {x.array for nest in found.nests for x in nest.expressions if isinstance(x, Load) and x.tests}
    return {
        result: [n for n in operands if found.operands[n] not in guarded]
        for result, operands in reusable_operands(found, is_cut=True).items()
    }
