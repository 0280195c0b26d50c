"""Fetches the rows that a gather or scatter will soon pick, since no hardware prefetcher can guess them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlow.codegen.simd.axes import Axis
from hlow.codegen.simd.microkernel import LINE_BYTES
from hlow.codegen.simd.points import Environment, Known, Place, Point, Site, corner
from hlow.kernel import formats
from hlow.nests import index as ix
from hlow.nests.ir import Clamped, Expr, Load

_PICKS_AHEAD = 8
_LEAST_PICKS = 1024
_MOST_BYTES = 512  # of a row; by then the hardware has taken over


class PickedRows(NamedTuple):
    load: Load
    picks: Axis
    along: Axis

    def fetch(self, site: Site, environment: Environment) -> None:
        b, load, variable = site.b, self.load, self.picks.variable
        here = Point(site, Place(environment))
        # The indices may exist only for this tile.
        later = b.op("smin", here.integer(environment[variable]) + _PICKS_AHEAD, self.picks.stop - 1)
        there = {**environment, variable: ix.of(Known(later, 0, variable.high)), **corner([self.along])}
        address, element = site.loops.address(load.array, load.indices), formats.storage_type(load.dtype)
        row, _ = Point(site, Place(there)).locate(site.pointers[load.array], address, element)
        for offset in range(0, min(self.along.size * element.nbytes, _MOST_BYTES), LINE_BYTES):
            b.prefetch(b.offset(row, offset))


def picked_rows(
    site: Site, expressions: Sequence[Expr], outer: Sequence[Axis], along: Axis
) -> list[PickedRows]:
    """The loads of rows of a large array that indices choose, as one of the `outer` loops runs."""
    found, known = [], {axis.variable for axis in (*outer, along)}
    for load in expressions:
        if not isinstance(load, Load) or load.array.shape.nbytes < site.b.machine.l2_bytes:
            continue
        address = site.loops.address(load.array, load.indices)
        choosing = {v for atom in address.terms if isinstance(atom, Clamped) for v in atom.variables}
        picks = [axis for axis in outer if axis.variable in choosing]
        is_row = address.stride(along.variable) == 1 and address.variables <= known
        if is_row and picks and picks[-1].size > 2 * _PICKS_AHEAD and _count(picks) >= _LEAST_PICKS:
            found.append(PickedRows(load, picks[-1], along))
    return found


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.variable.extent for axis in axes)
