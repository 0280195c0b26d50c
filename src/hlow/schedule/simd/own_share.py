"""How much of a fusion's time goes into its own code, and not into the shared functions that it calls."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.schedule.simd.axes import full_volume, volume
from hlow.schedule.simd.launches import ScheduledNest, TiledLaunch
from hlow.schedule.simd.matmul_cost import CALL_CYCLES
from hlow.schedule.simd.packing import BlockCopy
from hlow.schedule.simd.register_tiles import RegisterTiles
from hlow.schedule.simd.tiling import nest_cycles
from hlow.schedule.simd.transposes import BlockTranspose
from hlow.target.machine import Machine

_COPY_CYCLES = 4  # for each vector


def own_share(launches: Sequence[TiledLaunch], machine: Machine) -> float:
    nests = [each for launch in launches for each in launch.nests]
    cycles = [nest_cycles(each.nest, machine) for each in nests]
    return sum(_own_part(each, whole) for each, whole in zip(nests, cycles)) / max(sum(cycles), 1)


def _own_part(scheduled: ScheduledNest, cycles: float) -> float:
    tiles = scheduled.strategy
    if not isinstance(tiles, RegisterTiles) or _has_loops(tiles.left.copy) or _has_loops(tiles.right.copy):
        return cycles
    matmul = tiles.matmul
    in_a_call = volume(matmul.rows) * min(volume(matmul.depths), tiles.order.block) * tiles.width
    calls = scheduled.nest.size / in_a_call
    in_a_halo = full_volume(matmul.batch + matmul.rows) * matmul.depths[-1].size if scheduled.halo else 0
    return calls * CALL_CYCLES + in_a_halo / tiles.lanes * _COPY_CYCLES


def _has_loops(copy: BlockCopy | None) -> bool:
    return copy is not None and (copy.staging is not None or not isinstance(copy.loops, BlockTranspose))
