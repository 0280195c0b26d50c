"""Schedules a nest that is no matmul: maps, reductions along any axes, running totals and updates."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlow.nests.ir import Nest
from hlow.schedule.chains import LONGEST_CHAIN, block_steps, needs_blocks
from hlow.schedule.simd.axes import Axis, Loops, full_volume, volume
from hlow.schedule.simd.indexed import ElementScatter, PickedRows, as_element_scatter, picked_rows
from hlow.schedule.simd.products import far_load
from hlow.schedule.simd.transposes import BlockTranspose, as_block_transpose
from hlow.schedule.simd.vectors import Vectors, body_work, choose_vectors
from hlow.schedule.simd.walks import Walk, choose_walk
from hlow.target.machine import Machine

_SHORT_ROW = 16  # vectors; adding up the lanes of each such row by itself would take a large part of the time
_MANY_ROWS = 64
# A body this light waits on its totals, unless this many registers of them take turns along so long an axis.
_LIGHT_WORK, _CHAINS, _LONG_AXIS = 8, 8, 16


class LoopOrder(NamedTuple):
    loops: tuple[tuple[int, ...], ...]
    sharing: tuple[int, int] | None  # the lanes and registers that share a total
    adds_rows_together: bool
    blocks: tuple[int, ...]
    turns: int


@dataclass(frozen=True, kw_only=True)
class VectorLoops:
    """The loops are `outer`, then `rows`, then `inner`. A parallel `vector` axis comes before `inner`.

    Lanes along a parallel axis have their own results. Along any other they share a total, or a running one.
    """

    nest: Nest = field(compare=False)
    outer: tuple[Axis, ...]
    rows: Axis | None  # many short ones, whose lanes are added up together
    inner: tuple[Axis, ...]  # what the totals run along
    vector: Axis | None
    lanes: int  # of one register
    registers: int = 1  # that one vector spans
    components: Axis | None  # of each lane's result, which are stored side by side
    blocks: tuple[Axis, ...]  # A long sum is taken in blocks of blocks, outermost first.
    turns: int = 1  # sets of totals that take turns along the innermost axis
    # Unroll and jam: axes whose points take each step together, as they decode the same weights.
    jammed: tuple[Axis, ...] = ()
    walk: Walk
    prefetches: tuple[PickedRows, ...]
    trips: int = field(compare=False)  # of the loops within a row

    @property
    def order(self) -> Hashable:
        """All that decides the bits of its totals."""
        if not any(value.dtype.is_float for each in self.nest.reductions for value in each.initial):
            return None
        sharing = (self.lanes, self.registers) if self.vector in self.inner else None
        loops = tuple((axis.size, *self.walk.cuts.get(axis, ())) for axis in self.inner)
        blocks = tuple(block.size for block in self.blocks)
        return LoopOrder(loops, sharing, self.rows is not None, blocks, self.turns)


LoopStrategy = VectorLoops | BlockTranspose | ElementScatter


def schedule_loops(
    nest: Nest, loops: Loops, axes: Sequence[Axis], machine: Machine, like: Hashable = None
) -> LoopStrategy:
    """`like` may be the order of other tiles of the nest, which it then tries to keep."""
    if transpose := as_block_transpose(nest, loops, axes, machine):
        return transpose
    vectors, work = choose_vectors(nest, loops, axes, machine), body_work(nest)
    vector, lanes, registers, components = vectors
    tests = [loops.test(test) for expr in nest.expressions for test in expr.tests]
    walk = choose_walk(axes, tests, vector, lanes, work, machine)
    if vector is None and (scatter := as_element_scatter(nest, loops, axes, walk, machine)):
        return scatter

    inner = [axis for axis in axes if axis.role == "reduced" or nest.is_running and axis.role == "serial"]
    inner.sort(key=lambda axis: axis is vector)
    outer = [axis for axis in axes if axis not in inner and axis is not vector and axis is not components]
    jammed = _jammed(nest, loops, outer, vector, machine)
    outer = [axis for axis in outer if axis not in jammed]
    while registers > 1 and registers * volume(jammed) > machine.vector_registers // 2:
        registers //= 2
    trips = math.ceil(volume(axes) / volume(outer) / lanes)
    prefetches = picked_rows(nest.expressions, loops, outer, vector, machine) if vector else ()
    has_short_sums = vector is not None and vector.role == "reduced" and trips <= _SHORT_ROW
    has_many_rows = full_volume(outer) >= _MANY_ROWS and outer[-1].size >= lanes
    if isinstance(like, LoopOrder) and outer:
        has_many_rows = like.adds_rows_together
    rows = outer.pop() if has_short_sums and has_many_rows else None
    most_turns = 1 if vector in inner or jammed else _most_turns(nest, work, registers)
    blocks, turns = _blocks(nest, inner, vectors, most_turns)
    return VectorLoops(
        nest=nest,
        outer=tuple(outer),
        rows=rows,
        inner=tuple(inner),
        vector=vector,
        lanes=lanes,
        registers=registers,
        components=components,
        blocks=blocks,
        turns=turns,
        jammed=jammed,
        walk=walk,
        prefetches=prefetches,
        trips=trips,
    )


def _jammed(
    nest: Nest, loops: Loops, outer: Sequence[Axis], vector: Axis | None, machine: Machine
) -> tuple[Axis, ...]:
    """In a product with computed weights: the fields of their bytes, then the rows, while registers last."""
    product = nest.reductions[0].product if nest.reductions and vector and vector.role == "parallel" else None
    if not product or not (weights := product.args[1]).args or not (load := far_load(weights, machine)):
        return ()
    moving = loops.address_of(load).variables
    jammed: list[Axis] = []
    for axis in reversed(outer):
        can_unroll = axis.is_whole and axis.variable not in moving
        if can_unroll and volume([*jammed, axis]) <= machine.vector_registers // 2:
            jammed.append(axis)
    return tuple(jammed)


def _most_turns(nest: Nest, work: int, registers: int) -> int:
    is_light = work <= _LIGHT_WORK and registers < _CHAINS // 2
    can_reorder = not nest.is_running and all(each.can_reorder for each in nest.reductions)
    if not (nest.reductions and is_light and can_reorder):
        return 1
    return max(_CHAINS // (registers * len(nest.reductions)), 1)


def _blocks(nest: Nest, inner: list[Axis], vectors: Vectors, most_turns: int) -> tuple[tuple[Axis, ...], int]:
    """Cuts blocks out of the last block until its chain of additions is short. Also gives its turns."""
    vector = vectors.axis and vectors.axis.variable
    blocks: list[Axis] = []
    while True:
        can_take_turns = inner and inner[-1].size >= _LONG_AXIS and inner[-1].is_even
        turns = most_turns if can_take_turns else 1
        steps = [vectors.lanes * vectors.registers if axis.variable is vector else 1 for axis in inner]
        trips = [math.ceil(axis.size / step) for axis, step in zip(inner, steps)]
        if math.prod(trips) <= LONGEST_CHAIN * turns or not needs_blocks(nest):
            return tuple(blocks), turns
        # The innermost axes that fit in a block stay whole, and the next is cut.
        wanted, position = block_steps(math.prod(trips)), len(inner) - 1
        while math.prod(trips[position:]) <= max(LONGEST_CHAIN, wanted):
            position -= 1
        size = max(wanted // math.prod(trips[position + 1 :]), 1) * steps[position]
        blocks.append(inner[position].block(size))
        inner = [blocks[-1], *inner[position + 1 :]]
