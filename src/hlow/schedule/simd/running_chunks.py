"""Divides a long running total over few rows among many cores: a parallel prefix sum in two launches.

    first:   carries[c] = the total of chunk c, by itself
    second:  chunk c runs on from carries[0] + ... + carries[c - 1]

One core alone takes a sum in blocks in just that way, so with its outermost blocks as chunks the bits are the
same. Integers and extremes are exact in any chunks. A product of floats stays whole: a chunk's could overflow
where the running one never does.
"""

from __future__ import annotations

from dataclasses import replace

from hlow.hlo import dtypes, ops
from hlow.hlo.combiners import plain_ops
from hlow.hlo.shapes import ArrayShape, ceil_div
from hlow.nests.index import ZERO
from hlow.nests.ir import Array, Reduction
from hlow.schedule.simd.divisions import RunningChunk
from hlow.schedule.simd.launches import TiledLaunch, schedule_launch, shares_of
from hlow.schedule.simd.loops import VectorLoops
from hlow.schedule.simd.tiling import TASK_CYCLES, WIDEST_VECTOR
from hlow.schedule.simd.vectors import body_work
from hlow.target.machine import Machine

_LEAST_GAIN = 3  # times the cores at work, as the input is read twice
_LEAST_CYCLES = 50_000  # Less does not repay a second launch.
_CHUNKS_FOR_EACH_CORE = 4


def _is_exact(reduction: Reduction) -> bool:
    """Whether its terms give the same bits however they are grouped."""
    found = zip(plain_ops(reduction.combiner) or (), reduction.arrays)
    types = [array.shape.dtype for op, array in found if op in (ops.ADD, ops.MULTIPLY)]
    return reduction.can_reorder and all(dtype.is_integer or dtype is dtypes.PRED for dtype in types)


def _grouping(loops: VectorLoops) -> tuple[int, tuple[int, ...]]:
    """What decides the bits of a running total, besides its blocks."""
    (axis,) = loops.inner
    return loops.lanes if loops.vector is axis else 1, tuple(loops.walk.cuts.get(axis, ()))


def in_running_chunks(whole: TiledLaunch, machine: Machine) -> tuple[TiledLaunch, TiledLaunch] | None:
    """The two launches that take the place of this one, if it is a running total that leaves cores idle."""
    nest, loops, tiling = whole.nests[0].nest, whole.nests[0].strategy, whole.tiling
    if len(whole.nests) > 1 or not nest.is_running or not isinstance(loops, VectorLoops):
        return None
    # The usual estimate knows neither of a long combiner nor of one that rules out vectors.
    tiling = replace(tiling, cycles=max(tiling.cycles, nest.size / loops.lanes * body_work(nest)))
    if machine.cores < _LEAST_GAIN * tiling.task_count or tiling.cycles < _LEAST_CYCLES or not nest.serial:
        return None
    (reduction,), (running,) = nest.reductions, nest.serial
    is_exact = _is_exact(reduction)
    if is_exact:
        tasks = min(_CHUNKS_FOR_EACH_CORE * machine.cores, int(tiling.cycles / TASK_CYCLES))
        size = ceil_div(running.extent, ceil_div(tasks, tiling.task_count) * WIDEST_VECTOR) * WIDEST_VECTOR
    else:
        size = loops.blocks[0].size if loops.blocks else running.extent
    if (chunks := ceil_div(running.extent, size)) < _LEAST_GAIN:
        return None

    nest, tiling = replace(nest, tiled=(*nest.tiled, running)), tiling.with_axis(running.extent, size)
    second = schedule_launch([nest], (), tiling, machine)
    own = second.nests[0].strategy
    if not isinstance(own, VectorLoops) or not (is_exact or _grouping(own) == _grouping(loops)):
        return None
    own = replace(own, blocks=loops.blocks[1:])

    is_along = [running in index.variables for index in reduction.indices]
    indices = tuple(ZERO if along else index for along, index in zip(is_along, reduction.indices))
    dims = tuple(1 if along else n for along, n in zip(is_along, reduction.arrays[0].shape.dims))
    totals = [Array(f"{x}_chunk", ArrayShape(x.shape.dtype, dims), x.origin) for x in reduction.arrays]
    if is_exact:  # A plain reduction is quicker, and leaves the same shares.
        plain = replace(reduction, arrays=totals, indices=indices, is_running=False)
        summing = replace(nest, reduced=nest.serial, serial=frozenset(), reductions=[plain])
        split = replace(tiling, summed=tiling.order[-1:], most_chunks=chunks)
        first = schedule_launch([summing], (), split, machine)
        carries = first.nests[0].shares
    else:
        carries = {total: shares_of(total, chunks) for total in totals}
        first = second.with_strategy(RunningChunk(own, False, carries, indices), *carries.values())
    return replace(first, needs_threads=True), second.with_strategy(RunningChunk(own, True, carries, indices))
