"""Schedules the copy of the part of a convolution's input that one tile's windows reach, with its padding."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hlow.nests.index import Index, Var
from hlow.nests.ir import Array, Load, Nest, Product
from hlow.nests.products import product_of
from hlow.schedule.simd.axes import Loops
from hlow.schedule.simd.loops import LoopStrategy, schedule_loops
from hlow.schedule.simd.scratch import Scratch
from hlow.target.machine import Machine


@dataclass(frozen=True)
class Halo:
    load: Load = field(compare=False)  # the convolution's, from the copy
    fill: Nest = field(compare=False)
    loops: Loops = field(compare=False)
    box: tuple[int, ...]
    kept_at: int  # in scratch
    strategy: LoopStrategy


def halo_box(load: Load, tile: Mapping[Var, int]) -> tuple[int, ...]:
    def reach(index: Index) -> int:
        return 1 + sum(index.terms[v] * (tile.get(v, v.extent) - 1) for v in index.variables)

    return tuple(min(reach(index), extent) for index, extent in zip(load.indices, load.array.shape.dims))


def halo_bytes(nest: Nest, tile: Mapping[Var, int]) -> int:
    return math.prod(halo_box(nest.halo[1], tile)) * nest.halo[1].dtype.itemsize if nest.halo else 0


def schedule_halo(
    nest: Nest,
    tile: Mapping[Var, int],
    strides: Mapping[Array, tuple[int, ...]],
    scratch: Scratch,
    machine: Machine,
) -> tuple[Halo, Nest]:
    """Also gives the nest that reads the copy. `strides` has the copy's already."""
    assert nest.halo
    fill, load = nest.halo
    box = halo_box(load, tile)
    wide = [size for size, extent in zip(box, load.array.shape.dims) if extent > 1]
    loops = Loops(fill, dict(zip(fill.variables, wide)), strides)
    offset = scratch.brief(halo_bytes(nest, tile))
    halo = Halo(load, fill, loops, box, offset, schedule_loops(fill, loops, loops.axes, machine))
    product = product_of(nest)
    reading = replace(nest.reductions[0], values=[Product(load, product.args[1], product.unit)])
    return halo, replace(nest, reductions=[reading])
