"""Schedules a copy whose two sides run along different axes, as square blocks that turn in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from hlow.nests.index import Index
from hlow.nests.ir import Load, Nest, Store
from hlow.schedule.simd.axes import Axis, Loops, volume
from hlow.target.machine import Machine

SHORTEST_SIDE = 8
_LONGEST_SIDE = 16  # A block takes a register for each of its rows.


@dataclass(frozen=True)
class BlockTranspose:
    store: Store = field(compare=False)  # of a plain load
    outer: tuple[Axis, ...]
    rows: Axis  # adjacent in the target
    columns: tuple[Axis, ...]  # adjacent in the source, innermost first: a long one, after any short ones
    side: int  # of a block
    fetches_source: bool

    order = None  # It sums nothing.


def _column_axes(axes: Sequence[Axis], source: Index, target: Index) -> list[Axis]:
    found: list[Axis] = []
    while following := [a for a in axes if source.stride(a.variable) == volume(found) and a not in found]:
        axis = following[0]
        if axis.size >= SHORTEST_SIDE:
            return [*found, axis]
        # The short ones must make one even run in the target too.
        steps = [target.stride(each.variable) for each in (*found, axis)]
        if not axis.is_whole or not steps[0] or steps[-1] != steps[0] * volume(found):
            break
        found.append(axis)
    return []


def as_block_transpose(
    nest: Nest, loops: Loops, axes: Sequence[Axis], machine: Machine
) -> BlockTranspose | None:
    if nest.reductions or nest.serial or len(nest.stores) != 1:
        return None
    (store,) = nest.stores
    if store.tests or (source := loops.plain_address(store.value)) is None:
        return None
    target = loops.address_of(store)
    rows = next((axis for axis in axes if target.stride(axis.variable) == 1), None)
    columns = _column_axes(axes, source, target)
    if not rows or not columns or rows in columns or rows.size < SHORTEST_SIDE:
        return None
    if not source.stride(rows.variable) or not all(target.stride(axis.variable) for axis in columns):
        return None
    fitting = 1 << min(rows.size, volume(columns)).bit_length() - 1
    side = min(machine.lanes(store.value.dtype.itemsize), _LONGEST_SIDE, fitting)
    outer = tuple(axis for axis in axes if axis not in (rows, *columns))
    is_far = isinstance(store.value, Load) and store.value.array.shape.nbytes > machine.l1_bytes
    return BlockTranspose(store, outer, rows, tuple(columns), side, is_far)
