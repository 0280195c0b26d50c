"""Medians, modes and k-th values, each picked from a stable sort that puts NaN last."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas.expression import Term, concatenate, iota, where
from hlow.readers.aten.arrays import at_least_1d, filled, move_axis, reduce, reshape, unreduced
from hlow.readers.aten.indexing import gather_along
from hlow.readers.aten.reductions import running, sorted_with_places
from hlow.readers.aten.table import OpCall, rule


def _sorted_rows(x: Term, dim: int) -> tuple[Term, Term, int]:
    """The values in order along the last axis, where they were, and that axis."""
    rows = move_axis(at_least_1d(x), dim, -1)
    values, places = sorted_with_places(rows, -1)
    return values, places, len(rows.dims) - 1


def _at_ranks(values: Term, places: Term, ranks: Term) -> list[Term]:
    return [gather_along(each, len(ranks.dims), ranks.repeated(-1, 1)) for each in (values, places)]


@rule("kthvalue")
def _kth_value(call: OpCall, x: Term, k: int, dim: int, *_: Any) -> list[Term]:
    values, places, axis = _sorted_rows(x, dim)
    rank = filled(k, (), dtypes.S64) - 1
    call.require((rank >= 0) & (rank < values.dims[axis]), "k is out of range")
    return _at_ranks(values, places, rank.filling(values.dims[:axis]))


def _median(skips_nan: bool, call: OpCall, x: Term, dim: int, *_: Any) -> list[Term]:
    """The lower of two middles, or else the first NaN."""
    values, places, axis = _sorted_rows(x, dim)
    numbers = reduce(ops.ADD, values.equals(values).to(dtypes.S64), [axis])
    middle = (numbers - 1) / 2
    return _at_ranks(
        values, places, middle if skips_nan else where(numbers < values.dims[axis], numbers, middle)
    )


def _whole_median(skips_nan: bool, call: OpCall, x: Term) -> Term:
    count, of_nothing = math.prod(x.dims), filled(math.nan, (), x.dtype)
    if count == 0:
        return of_nothing
    median = reshape(_median(skips_nan, call, reshape(x, [count]), 0)[0], ())
    return where(filled(count, (), dtypes.S64) > 0, median, of_nothing)


for _name, _skips_nan in ("median", False), ("nanmedian", True):
    rule(_name)(partial(_whole_median, _skips_nan))
    rule(f"{_name}.dim")(partial(_median, _skips_nan))


@rule("mode")
def _mode(call: OpCall, x: Term, dim: int, *_: Any) -> list[Term]:
    """The least of the commonest values, at its last place."""
    values, places, axis = _sorted_rows(x, dim)
    ranks, count = iota(values.dims, axis, dtypes.S64), values.dims[axis]
    previous = concatenate([values.sliced(axis, 0, 1), values.sliced(axis, 0, count - 1)], axis)
    repeats = ranks - running(ops.MAXIMUM, where(values.equals(previous), 0, ranks), axis)
    most = unreduced(reduce(ops.MAXIMUM, repeats, [axis]), repeats, [axis])
    return _at_ranks(values, places, reduce(ops.MINIMUM, where(repeats.equals(most), ranks, count), [axis]))
