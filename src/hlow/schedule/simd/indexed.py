"""Schedules for places that the program's data pick: scatters of elements, and prefetches of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from hlow.nests.ir import Clamped, Expr, Load, Nest, Store
from hlow.schedule.simd.axes import Axis, Loops, full_volume
from hlow.schedule.simd.walks import Walk
from hlow.target.machine import Machine

_BATCH_REGISTERS, _LEAST_BATCHES = 4, 4
PICKS_AHEAD = 8  # about as many lines as a core can have on their way
_LEAST_PICKS = 1024
MOST_FETCHED_BYTES = 512  # of a row; by then the hardware has taken over


@dataclass(frozen=True)
class ElementScatter:
    """Vectors work out a batch of places and values, and scalars apply them in order."""

    store: Store = field(compare=False)
    outer: tuple[Axis, ...]
    picks: Axis
    lanes: int
    registers: int  # in a batch
    walk: Walk

    order = None  # Its updates keep their order in any tiles.


def as_element_scatter(
    nest: Nest, loops: Loops, axes: Sequence[Axis], walk: Walk, machine: Machine
) -> ElementScatter | None:
    """If it is a long scatter whose innermost loop picks the elements."""
    if len(nest.stores) != 1 or not axes or not nest.stores[0].array.is_updated:
        return None
    (store,) = nest.stores
    *outer, picks = axes
    lanes = machine.lanes(4)
    is_long = picks.size >= _LEAST_BATCHES * _BATCH_REGISTERS * lanes
    is_picked = loops.address_of(store).stride(picks.variable) is None
    if lanes == 1 or not is_long or not is_picked:
        return None
    return ElementScatter(store, tuple(outer), picks, lanes, _BATCH_REGISTERS, walk)


@dataclass(frozen=True)
class PickedRows:
    """Rows that a gather or scatter will soon pick, which no hardware prefetcher can guess."""

    load: Load = field(compare=False)
    picks: Axis
    along: Axis
    ahead: int  # picks
    nbytes: int  # of each row


def picked_rows(
    expressions: Sequence[Expr], loops: Loops, outer: Sequence[Axis], along: Axis, machine: Machine
) -> tuple[PickedRows, ...]:
    """The loads of rows of a large array that indices choose, as one of the `outer` loops runs."""
    found, known = [], {axis.variable for axis in (*outer, along)}
    for load in expressions:
        if not isinstance(load, Load) or load.array.shape.nbytes < machine.l2_bytes:
            continue
        address = loops.address_of(load)
        choosing = {v for atom in address.terms if isinstance(atom, Clamped) for v in atom.variables}
        picks = [axis for axis in outer if axis.variable in choosing]
        is_row = address.stride(along.variable) == 1 and address.variables <= known
        if is_row and picks and picks[-1].size > 2 * PICKS_AHEAD and full_volume(picks) >= _LEAST_PICKS:
            nbytes = min(along.size * load.dtype.itemsize, MOST_FETCHED_BYTES)
            found.append(PickedRows(load, picks[-1], along, PICKS_AHEAD, nbytes))
    return tuple(found)
