"""Schedules the copies that pack a block of a matmul's factor into scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hlow.hlo.shapes import ArrayShape, ceil_div
from hlow.nests import index as ix
from hlow.nests.ir import Array, Expr, Load, Nest, Store
from hlow.schedule.simd.axes import Axis, Loops
from hlow.schedule.simd.loops import LoopStrategy, schedule_loops
from hlow.schedule.simd.products import main_load
from hlow.schedule.simd.scratch import Scratch
from hlow.schedule.simd.transposes import SHORTEST_SIDE
from hlow.schedule.simd.vectors import SHORT_STEP
from hlow.target.machine import Machine

_STAGED_SHARE = 1 / 6  # of the first cache


@dataclass(frozen=True)
class BlockCopy:
    """Fills `target`, which has a dimension for each of the block's axes."""

    target: Array = field(compare=False)
    axes: tuple[Axis, ...]
    loops: LoopStrategy
    # A factor that takes computing, and lies the other way in memory, is first computed as it lies.
    # That goes a piece at a time, and the axes are then those of one piece.
    staging: BlockCopy | None = None
    staged_at: int | None = None  # in scratch


def _crosswise_axis(factor: Expr, loops: Loops, axes: Sequence[Axis]) -> Axis | None:
    """The axis that a computed factor's memory runs along, if that is not the last."""
    if isinstance(factor, Load) or not (load := main_load(factor)):
        return None
    address = loops.address_of(load)
    steps = {axis: address.stride(axis.variable) for axis in axes if axis.size >= SHORTEST_SIDE}
    near = [axis for axis, step in steps.items() if step and 0 < step <= SHORT_STEP]
    return near[-1] if near and steps.get(axes[-1]) and axes[-1] not in near else None


def schedule_packing(
    factor: Expr, target: Array, axes: Sequence[Axis], loops: Loops, scratch: Scratch, machine: Machine
) -> BlockCopy:
    def copy(value: Expr, array: Array, order: Sequence[Axis]) -> BlockCopy:
        free = tuple(replace(axis, role="parallel") for axis in order)
        variables = [axis.variable for axis in free]
        nest = Nest(variables, stores=[Store(array, tuple(map(ix.of, variables)), value)])
        return BlockCopy(array, free, schedule_loops(nest, loops, free, machine))

    if not (along := _crosswise_axis(factor, loops, axes)):
        return copy(factor, target, axes)
    *others, last = axes
    order = _piece([last, *(axis for axis in others if axis is not along), along], factor, machine)
    staged = Array("staged", ArrayShape(factor.dtype, tuple(axis.size for axis in order)))
    by_variable = {axis.variable: axis for axis in order}
    from_staged = Load(staged, tuple(ix.of(axis.variable) for axis in order), tests=())
    turning = copy(from_staged, target, [by_variable[axis.variable] for axis in axes])
    return replace(turning, staging=copy(factor, staged, order), staged_at=scratch.brief(staged.shape.nbytes))


def _piece(axes: Sequence[Axis], factor: Expr, machine: Machine) -> list[Axis]:
    """What stays in the first cache between its two copies: the rows of one transpose, or part of them."""
    first, *others = axes
    side = max(machine.lanes(factor.dtype.itemsize), SHORTEST_SIDE)
    room = int(_STAGED_SHARE * machine.l1_bytes) // (side * factor.dtype.itemsize)
    piece: list[Axis] = []
    for axis in reversed(others):
        grain = 1 if piece else side
        even = ceil_div(axis.size, ceil_div(axis.size, max(room, 1)) * grain) * grain
        piece.append(axis.block(even))
        room //= axis.size
    return [first.block(side), *reversed(piece)]
