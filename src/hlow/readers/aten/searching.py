"""Binary search, for all the values at once."""

from __future__ import annotations

import math
from typing import Any

from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.formulas.expression import Term, where
from hlow.hlo.sizes import Size
from hlow.readers.aten.arrays import Operand, cast, filled, reshape
from hlow.readers.aten.indexing import checked, gather_along
from hlow.readers.aten.loops import repeat_while
from hlow.readers.aten.pointwise import common_type
from hlow.readers.aten.table import OpCall, rule

_MOST_UNROLLED_STEPS = 8  # Unrolled steps fuse into one pass over the values, but take longer to compile.


def _search(rows: Term, values: Term, right: bool) -> Term:
    """It probes where torch does, so that the answers agree for NaN and for rows that are not sorted."""
    axis, count = len(rows.dims) - 1, rows.dims[-1]

    def halve(start: Term, end: Term, rows: Term, values: Term) -> list[Term]:
        middle = start + (end - start >> 1)
        probe = gather_along(rows, axis, middle)
        is_before = (probe > values if right else probe >= values) | start.equals(end)
        return [where(is_before, start, middle + 1), where(is_before, middle, end)]

    bounds = [filled(bound, values.dims, dtypes.S64) for bound in (0, count)]
    if isinstance(count, Size) or count.bit_length() > _MOST_UNROLLED_STEPS:
        return repeat_while(lambda start, end, *_: start < end, halve, [*bounds, rows, values])[0]
    for _ in range(count.bit_length()):
        bounds = halve(bounds[0], bounds[1], rows, values)
    return bounds[0]


@rule("searchsorted.Tensor searchsorted.Scalar")
def _search_sorted(
    call: OpCall, rows: Term, values: Operand, _: Any, right: bool, side: str | None, sorter: Term | None
) -> Term:
    if side not in (None, "left", "right") or side == "left" and right:
        raise HlowError(f"side cannot be {side!r} with right={right}")
    if sorter and 0 not in sorter.dims:
        rows = gather_along(rows, len(rows.dims) - 1, checked(call, sorter, rows.dims[-1]))
    dtype = common_type(rows, values)
    batch = rows.dims[:-1]
    values = reshape(cast(values, dtype), (*batch, math.prod(call.dims[len(batch) :])))
    return _search(cast(rows, dtype), values, right or side == "right")


@rule("bucketize.Tensor bucketize.Scalar")
def _bucketize(call: OpCall, values: Operand, boundaries: Term, narrow: bool, right: bool) -> Term:
    if len(boundaries.dims) != 1:
        raise HlowError(f"the boundaries must have one dimension, not {len(boundaries.dims)}")
    return _search_sorted(call, boundaries, values, narrow, right, None, None)
