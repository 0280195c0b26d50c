"""Divides a scatter into a large array among many cores, by giving each row of that array one owner.

Every task reads all the indices, a vector at a time, and applies only the updates of its own rows. So each
element gets its updates in their order, with no copy of the array and no atomic instruction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from hlow.hlo.shapes import ceil_div
from hlow.nests.index import Index, Var
from hlow.nests.ir import Clamped, Load, Nest, Store, reachable, work
from hlow.schedule.simd.axes import Axis, Loops, full_volume, volume
from hlow.schedule.simd.divisions import OwnedScatter
from hlow.schedule.simd.indexed import MOST_FETCHED_BYTES, PICKS_AHEAD
from hlow.schedule.simd.launches import TiledLaunch
from hlow.schedule.simd.loops import schedule_loops
from hlow.schedule.simd.tiling import TASK_CYCLES
from hlow.target.machine import LINE_BYTES, Machine

_SIFTED = 4096  # picks at a time; the list of those that are kept is on the stack
_SIFTING_REGISTERS, _MOST_SIFTING_LANES = 4, 64
_SIFTING_WORK = 6  # instructions for a vector of keys, besides those that give its indices
_LISTING_CYCLES = 3  # for a pick that is kept
_NEAR_PICK_CYCLES, _FAR_PICK_CYCLES = 2, 5  # into an array that the second cache holds, and into a larger one
_CYCLES_FOR_A_LINE = 8  # of a row, which goes in and out of the cache
_LEAST_GAIN = 2
_MOST_OWNERS_FOR_A_CORE = 4  # Several even out the rows that are picked often,
_SIFTING_SHARE = 1 / 8  # while sifting is a small part of the work.
# Owners take turns in runs of this many bytes, so that few cache lines have two. Sorted or skewed indices
# would leave most owners of one long run idle.
_OWNED_BYTES = 1024


def _has_disjoint_rows(store: Store) -> bool:
    """Whether windows that start at different places cannot overlap."""
    is_picked = [any(isinstance(atom, Clamped) for atom in index.terms) for index in store.indices]
    return any(is_picked) and all(len(x.terms) == 1 for x, picked in zip(store.indices, is_picked) if picked)


def _prefetches(nest: Nest, loops: Loops, picks: Axis, row: Sequence[Axis]) -> tuple[tuple[Load, int], ...]:
    loads = [expr for expr in nest.expressions if isinstance(expr, Load) and row]
    rows = [(load, loops.address_of(load)) for load in loads]
    return tuple(
        (load, min(row[-1].size * load.dtype.itemsize, MOST_FETCHED_BYTES))
        for load, address in rows
        if picks.variable in address.variables and address.stride(row[-1].variable) == 1
    )


def by_owners(given: TiledLaunch, machine: Machine) -> TiledLaunch | None:
    """The launch to take the place of this one, if it is a scatter that leaves cores idle."""
    nest, tiling = given.nests[0].nest, given.tiling
    is_scatter = len(given.nests) == 1 and nest.serial and nest.stores and nest.stores[0].array.is_updated
    if not is_scatter or tiling.task_count >= machine.cores:
        return None
    store = nest.stores[0]
    if not _has_disjoint_rows(store):
        return None

    # With owners to divide the work, tiles can take whole rows.
    last_pick = max(map(nest.variables.index, nest.serial))
    for axis, variable in enumerate(nest.tiled):
        if nest.variables.index(variable) > last_pick:
            tiling = tiling.resized(axis, variable.extent)
    loops = Loops(nest, dict(zip(nest.tiled, tiling.sizes)), {})
    position = max(n for n, axis in enumerate(loops.axes) if axis.role == "serial")
    outer, picks, row = loops.axes[:position], loops.axes[position], loops.axes[position + 1 :]
    key = Index({atom: n for atom, n in loops.address_of(store).terms.items() if isinstance(atom, Clamped)})
    deciding = key.variables.union(*(loops.test(test).variables for test in store.tests))
    if picks.variable not in key.variables or any(axis.variable in deciding for axis in row):
        return None

    # Cycles, for one pick.
    itemsize, width = store.array.shape.dtype.itemsize, machine.lanes(4)
    lanes = min(_SIFTING_REGISTERS * width, _MOST_SIFTING_LANES)
    filled = picks.size / (ceil_div(picks.size, width) * width)
    sifting = (work(reachable([], [key])) + _SIFTING_WORK) / (width * filled)
    is_far = store.array.shape.nbytes / tiling.task_count > machine.l2_bytes / 2
    applying = _FAR_PICK_CYCLES if is_far else _NEAR_PICK_CYCLES
    applying += _CYCLES_FOR_A_LINE * (volume(row) * itemsize // LINE_BYTES)

    shift = (_OWNED_BYTES // itemsize).bit_length() - 1
    runs = min(math.prod(atom.high + 1 for atom in key.terms), (key.high >> shift) + 1)
    all_picks = full_volume([*outer, picks])
    cores = ceil_div(machine.cores, tiling.task_count)
    for_a_core = min(max(int(_SIFTING_SHARE * applying / (sifting * cores)), 1), _MOST_OWNERS_FOR_A_CORE)
    owners = min(cores * for_a_core, runs, int(all_picks * applying / (TASK_CYCLES * tiling.task_count)))
    at_once = min(machine.cores / tiling.task_count, owners)
    before = applying * tiling.task_count / given.tiling.task_count
    if owners < 2 or _LEAST_GAIN * (sifting + (applying + _LISTING_CYCLES) / at_once) > before:
        return None

    strategy = OwnedScatter(
        owners=owners,
        owners_for_a_thread=Fraction(for_a_core, tiling.task_count),
        key=key,
        tests=store.tests,
        shift=shift,
        outer=tuple(outer),
        picks=picks.block(_SIFTED),
        lanes=lanes,
        row=tuple(row),
        row_loops=schedule_loops(nest, loops, row, machine),
        prefetches=_prefetches(nest, loops, picks, row),
        ahead=PICKS_AHEAD * (2 if volume(row) * itemsize < MOST_FETCHED_BYTES else 1),
    )
    owned = replace(nest, tiled=(*nest.tiled, Var(owners, "owner")))
    tiling = replace(tiling.with_axis(owners, 1), cycles=all_picks * (applying + sifting * owners))
    scheduled = replace(given.nests[0], nest=owned, loops=loops)
    return replace(given, tiling=tiling, nests=(scheduled,)).with_strategy(strategy)
