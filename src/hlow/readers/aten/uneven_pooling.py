"""Adaptive and fractional max pooling, whose windows are not evenly spaced. Axes are pooled one by one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hlow.hlo import build, dtypes, ops
from hlow.hlo.formulas.expression import Term, apply, iota, linear_index, where
from hlow.readers.aten.arrays import along, each_axis, reshape, take
from hlow.readers.aten.indexing import gather_along
from hlow.readers.aten.pooling import maximum_gradient
from hlow.readers.aten.reductions import extreme_with_place
from hlow.readers.aten.table import OpCall, rule


def _pooled(count: int, x: Term, windows: Callable[[Term, int], Term]) -> Sequence[Term]:
    """`windows` turns one axis into two: the outputs, and what each of them reads."""
    pair: Sequence[Term] = x, linear_index(x.dims, range(-count, 0), dtypes.S64)
    for axis in reversed(range(len(x.dims) - count, len(x.dims))):
        values, places = (windows(each, axis) for each in pair)
        operands, combiner = extreme_with_place(ops.MAXIMUM, values, places, last_nan=True)
        found = build.make(ops.REDUCE, *operands, dimensions=(axis + 1,), to_apply=combiner)
        pair = list(map(Term, build.elements(found)))
    return pair


def _adaptive(count: int, call: OpCall, x: Term, *_: Any) -> Sequence[Term]:
    def windows(y: Term, axis: int) -> Term:
        before, after = x.dims[axis], call.dims[axis]
        grid = (after, before // after + (0 if before % after == 0 else 2))
        outputs = iota(grid, 0, dtypes.S64)
        first, last = outputs * before / after, ((outputs + 1) * before - 1) / after
        # A shorter window reads its last element again.
        return take(y, axis, apply(ops.MINIMUM, first + iota(grid, 1, dtypes.S64), last))

    return _pooled(count, x, windows)


def _fractional(
    count: int, call: OpCall, x: Term, size: Sequence[int], _: Any, draws: Term
) -> Sequence[Term]:
    planes = x.dims[:-count]
    draws = reshape(draws.sliced(0, 0, math.prod(planes[:-1])), (*planes, count))

    def windows(y: Term, axis: int) -> Term:
        number, after = axis - len(planes), call.dims[axis]
        width, dims = each_axis(size, count)[number], y.dims[:axis] + (after,) + y.dims[axis + 1 :]
        room = x.dims[axis] - width
        # With two axes, the first draw is the width's.
        draw = along(draws.at(-1, number if count == 3 else 1 - number), dims, range(len(planes)))
        step = draw.like(room) / max(after - 1, 1)
        outputs = iota(dims, axis, dtypes.S64)
        starts = ((outputs.to(draw.dtype) + draw) * step).to(dtypes.S64) - (draw * step).to(dtypes.S64)
        starts = where(outputs.equals(after - 1), room, starts).repeated(axis + 1, width)
        places = starts + iota(starts.dims, axis + 1, dtypes.S64)
        flat = reshape(places, (*dims[:axis], after * width, *dims[axis + 1 :]))
        return reshape(gather_along(y, axis, flat), places.dims)

    return _pooled(count, x, windows)


for _count in (2, 3):
    for _name, _rule in ("adaptive", _adaptive), ("fractional", _fractional):
        rule(f"{_name}_max_pool{_count}d")(partial(_rule, _count))
        rule(f"{_name}_max_pool{_count}d_backward")(partial(maximum_gradient, _count))
