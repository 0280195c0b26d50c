"""Packs a matmul's right factor once, in a launch of its own, where many threads would each pack its panels.

    panels[column // width][depth][column % width] = right[depth][column]

The matmul then reads them in place, like weights that were packed beforehand. Its sums keep their order.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from hlow.hlo.shapes import ArrayShape
from hlow.nests import index as ix
from hlow.nests.ir import Array, Load, Nest, Product, Store, reachable
from hlow.nests.products import Roles, product_of
from hlow.schedule.simd.launches import ScheduledNest, TiledLaunch, schedule_launch
from hlow.schedule.simd.register_tiles import Reading, RegisterTiles
from hlow.schedule.simd.tiling import Tiler, Tiling, mean_step, nest_cycles
from hlow.target.machine import Machine

# For a vector: what a thread loses by packing it from beyond its caches, and the cost of one copy for all.
_REPACKING_CYCLES, _SHARING_CYCLES = 8, 32  # from the times of ResNet's and GPT-2's tasks on Zen 5
_LAUNCH_CYCLES = 8_000  # that every core waits, to start and to end one more
_LEAST_GAIN = 0.03  # of the matmul's time; less is not worth the memory, or another kernel to compile


def _times_packed(scheduled: ScheduledNest, tiles: RegisterTiles, tiling: Tiling, cores: int) -> float:
    """Of each panel. A thread that keeps its panels packs again only when its run of tiles moves on."""
    different = math.prod(map(tiling.tiles, scheduled.right_moves_along))
    packings = tiling.count
    if tiles.right.memo_slot is not None:
        packings = min(different + cores - math.gcd(different, cores), packings)
    return packings / different


def _packing(
    scheduled: ScheduledNest, ready: Collection[Array], tiling: Tiling, machine: Machine
) -> Nest | None:
    """The nest that packs this one's right factor for all threads, if that pays."""
    nest, tiles = scheduled.nest, scheduled.strategy
    if not isinstance(tiles, RegisterTiles) or tiles.right.reading is Reading.IN_PLACE:
        return None
    right, minor, width = tiles.matmul.right, nest.kept[-1], tiles.width
    loads = [expr for expr in reachable([right]) if isinstance(expr, Load)]
    is_ready = all(load.array.memory in ready for load in loads)
    is_staged = tiles.right.copy and tiles.right.copy.staging  # Plain loops would gather it.
    if not is_ready or is_staged or minor.extent % width:
        return None

    roles, left = Roles.of(nest).with_column(minor), product_of(nest).args[0]
    outer, depth = roles.batch + roles.columns[:-1], roles.depth
    if isinstance(left, Load):  # The microkernel follows the left factor's memory.
        depth = sorted(depth, key=lambda variable: -mean_step(left.array.address(left.indices), variable))
    variables = [*outer, *depth, minor]
    vectors = ix.volume(variables) / tiles.lanes
    times = _times_packed(scheduled, tiles, tiling, machine.cores)
    saved = vectors * (times * _REPACKING_CYCLES - _SHARING_CYCLES) - _LAUNCH_CYCLES * machine.cores
    if saved < _LEAST_GAIN * nest_cycles(nest, machine):
        return None

    dims = (*(v.extent for v in outer), minor.extent // width, *(v.extent for v in depth), width)
    indices = (*map(ix.of, outer), ix.of(minor) // width, *map(ix.of, depth), ix.of(minor) % width)
    panels = Array(f"{nest.reductions[0].arrays[0]}_panels", ArrayShape(right.dtype, dims), right.origin)
    return Nest(variables, stores=[Store(panels, indices, right)], tiled=tuple(variables))


def _reading(nest: Nest, packing: Nest) -> Nest:
    (store,), product = packing.stores, product_of(nest)
    term = Product(product.args[0], Load(store.array, store.indices, tests=()), product.unit)
    term.origin = product.origin
    return replace(nest, reductions=[replace(nest.reductions[0], values=[term])])


def _launch(packing: Nest, machine: Machine) -> TiledLaunch:
    panels = packing.stores[0].array
    cycles = _SHARING_CYCLES / 2 * panels.shape.nbytes / machine.vector_bytes  # The readers bear the rest.
    tiling = Tiler([packing], (), machine, cycles).choose(machine.cores)
    return replace(schedule_launch([packing], (), tiling, machine), fills=(panels,))


def with_shared_panels(
    main: TiledLaunch, nests: Sequence[Nest], ready: Collection[Array], machine: Machine
) -> Sequence[TiledLaunch]:
    """A launch for each factor that is worth sharing, and then the one that takes the place of `main`.

    The `ready` arrays are whole before it starts.
    """
    packings = [_packing(each, ready, main.tiling, machine) for each in main.nests]
    if not any(packings):
        return [main]
    nests = [_reading(nest, packing) if packing else nest for nest, packing in zip(nests, packings)]
    inner = [tile.array for each in main.nests for tile in each.keeps]
    shared = schedule_launch(nests, inner, main.tiling, machine, like=main.orders)
    changed = [each.strategy for each, packing in zip(shared.nests, packings) if packing]
    is_in_place = all(isinstance(x, RegisterTiles) and x.right.reading is Reading.IN_PLACE for x in changed)
    if shared.orders != main.orders or not is_in_place:
        return [main]
    return [
        *(_launch(packing, machine) for packing in packings if packing),
        replace(shared, fills=main.fills),
    ]
