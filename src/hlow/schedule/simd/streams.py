"""How a GEMV reads its large factor: what is fetched ahead, and which scales are widened ahead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from hlow.hlo import dtypes, ops
from hlow.hlo.shapes import ArrayShape
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.nests.ir import Apply, Array, Expr, Load, reachable
from hlow.schedule.simd.axes import Axis, Loops
from hlow.schedule.simd.packing import BlockCopy, schedule_packing
from hlow.schedule.simd.scratch import Scratch
from hlow.target.machine import Machine

AHEAD_BYTES = 4096  # What memory delivers to one core while it answers a request, and as much again.


@dataclass(frozen=True)
class Stream:
    """An array that is fetched ahead, as its runs are too short for the hardware to find."""

    array: Array = field(compare=False)
    address: Index = field(compare=False)
    ahead: int  # elements
    trip_bytes: int  # of each row, on one trip of the innermost loop
    is_dense: bool  # A register tile's rows are one run of memory, which is then fetched in order.

    def __str__(self) -> str:
        return f"{self.array} + {self.ahead}"


@dataclass(frozen=True)
class StagedScale:
    """A value that each group of weights shares. A register tile works out all of its own, in vectors.

    One at a time, widening and spreading each would take as many shuffles as decoding a small group does.
    """

    value: Expr = field(compare=False)
    staged: Load = field(compare=False)
    copy: BlockCopy
    at: int  # in scratch


def streams_of(factor: Expr, rows: Axis, trip: Axis, loops: Loops, reads_rows_whole: bool) -> list[Stream]:
    """The axes are the factor's rows in a register tile, and the depth that one trip of the loop takes."""
    loads = {expr.array: expr for expr in reachable([factor]) if isinstance(expr, Load)}
    depths = [axis for axis in loops.axes if axis.role == "reduced"]
    streams = []
    for array, load in loads.items():
        address, itemsize = loops.address_of(load), array.shape.dtype.itemsize
        pitch, step = address.stride(rows.variable), address.stride(trip.variable)
        if pitch and step:
            row_length = max((address.stride(axis.variable) or 0) * axis.size for axis in depths)
            is_dense = reads_rows_whole and row_length == pitch
            ahead = max(rows.size * pitch, AHEAD_BYTES // itemsize * is_dense)
            streams.append(Stream(array, address, ahead, step * trip.size * itemsize, is_dense))
    return streams


def staged_scales(
    factor: Expr, axes: Sequence[Axis], loops: Loops, scratch: Scratch, machine: Machine
) -> list[StagedScale]:
    """The largest parts of the factor that move along just these axes: a register tile's rows, and groups."""
    own, parts = {axis.variable for axis in axes}, [factor]
    found: list[StagedScale] = []
    for part in parts:
        if loops.variables_of(part) != own:
            parts += [arg for arg in dict.fromkeys(part.args) if arg not in parts]
        elif part.dtype.is_narrow_float or part.dtype is dtypes.F32 and part.args:
            array = Array(f"scales{len(found)}", ArrayShape(dtypes.F32, tuple(axis.size for axis in axes)))
            wide = Apply(ops.CONVERT, {}, dtypes.F32, [part])  # as registers hold a narrow float
            staged = Load(array, tuple(ix.of(axis.variable) for axis in axes), tests=())
            copy = schedule_packing(wide, array, axes, loops, scratch, machine)
            found.append(StagedScale(part, staged, copy, scratch.brief(array.shape.nbytes)))
    return found
