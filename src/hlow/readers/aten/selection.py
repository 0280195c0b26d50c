"""Ops whose results' sizes depend on data. Each is computed at its bound, and then cut to its count."""

from __future__ import annotations

import math
from typing import Any

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas.expression import Term, iota, stack, where
from hlow.hlo.shapes import row_major_strides
from hlow.readers.aten.arrays import at_least_1d, broadcast_dims, cast, expand, filled, reduce, reshape, take
from hlow.readers.aten.indexing import places_of_true, scatter_along
from hlow.readers.aten.reductions import running, sorted_with_places
from hlow.readers.aten.table import OpCall, rule


@rule("nonzero")
def _nonzero(call: OpCall, x: Term) -> Term:
    places = places_of_true(call, cast(x, dtypes.PRED), call.dims[0])
    if not x.dims:
        return filled(0, call.dims, call.dtype)
    return stack([places / step % size for step, size in zip(row_major_strides(x.dims), x.dims)], 1)


@rule("masked_select")
def _masked(call: OpCall, x: Term, mask: Term) -> Term:
    dims = broadcast_dims(x.dims, mask.dims)
    places = places_of_true(call, expand(mask, dims), call.dims[0])
    return take(reshape(expand(x, dims), [math.prod(dims)]), 0, places)


def _runs(call: OpCall, x: Term) -> tuple[Term, Term, Term]:
    """Of the runs of equal elements in a vector: their values, each element's run, and their lengths."""
    places = iota(x.dims, 0, dtypes.S64)
    starts_run = places.equals(0) | x.differs(take(x, 0, places - 1))
    starts = places_of_true(call, starts_run, call.dims[0])
    numbers = iota(starts.dims, 0, dtypes.S64) + 1
    ends = where(numbers < starts.dims[0], take(starts, 0, numbers), x.dims[0])
    return take(x, 0, starts), running(ops.ADD, starts_run.to(dtypes.S64), 0) - 1, ends - starts


@rule("_unique2")
def _unique(call: OpCall, x: Term, *_: Any) -> list[Term]:
    ordered, origins = sorted_with_places(reshape(x, [math.prod(x.dims)]), 0)
    values, runs, lengths = _runs(call, ordered)
    return [values, scatter_along(None, filled(0, runs.dims, runs.dtype), 0, origins, runs), lengths]


@rule("unique_consecutive", unless=lambda x, inverse, counts, dim: dim is not None)
def _unique_neighbours(call: OpCall, x: Term, *_: Any) -> tuple[Term, Term, Term]:
    return _runs(call, reshape(x, [math.prod(x.dims)]))


@rule("repeat_interleave.Tensor", unless=lambda repeats, size: size is None)
def _repeated_places(call: OpCall, repeats: Term, size: int) -> Term:
    """Without `output_size` there is no bound."""
    repeats = at_least_1d(repeats).to(dtypes.S64)
    call.require(repeats >= 0, "repeats cannot be negative")
    call.require(reduce(ops.ADD, repeats, [0]).equals(size), "the repeats do not add up to output_size")
    ends = running(ops.ADD, repeats, 0)
    steps = scatter_along(ops.ADD, filled(0, call.dims, dtypes.S64), 0, ends, ends.like(1))
    return running(ops.ADD, steps, 0)
