"""Pooling over the last two or three axes. Windows run channels-last, like the convolutions around them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import WindowDim
from hlow.hlo.formulas.expression import Term, iota, linear_index, where
from hlow.hlo.ir import Computation, Node, Op
from hlow.readers.aten.arrays import (
    Dims,
    along,
    each_axis,
    filled,
    identity,
    literal,
    move_axis,
    reduce,
    take,
    wide,
)
from hlow.readers.aten.indexing import scatter_along
from hlow.readers.aten.reductions import extreme_with_place
from hlow.readers.aten.table import OpCall, rule

# For each position along an axis, where its window starts and ends.
Ranges = tuple[NDArray[Any], NDArray[Any]]


def _windows(
    count: int, before: Dims, after: Dims, size: Dims, stride: Dims, *options: Any
) -> list[WindowDim]:
    """`options` are the padding and the dilation. The result's size settles how the last window rounds."""
    columns = [each_axis(values, count) for values in (size, stride or size, *options)]
    return [
        WindowDim(k, s, p, max((m - 1) * s + (k - 1) * d + 1 - n - p, 0), dilation=d)
        for n, m, k, s, p, d in zip(before[-count:], after[-count:], *columns)
    ]


def _slide(operands: Sequence[Node], combiner: Computation, windows: Sequence[WindowDim]) -> list[Term]:
    channel = operands[0].rank - len(windows) - 1
    moved = [move_axis(Term(x), channel, -1).node if x.rank else x for x in operands]
    window = (*[WindowDim(1)] * channel, *windows, WindowDim(1))
    results = build.make(ops.REDUCE_WINDOW, *moved, window=window, to_apply=combiner)
    return [move_axis(Term(x), -1, channel) for x in build.elements(results)]


def _pooled(op: Op, x: Term, windows: Sequence[WindowDim]) -> Term:
    start = literal(identity(op, x.dtype), x.dtype)
    return _slide([x.node, start.node], build.combiner(op, x.dtype), windows)[0]


def _maximum(count: int, call: OpCall, x: Term, *options: Any) -> tuple[Term, Term]:
    windows = _windows(count, x.dims, call.dims, *options[:4])
    dtype = dtypes.S32 if math.prod(x.dims[-count:]) < 2**31 else dtypes.S64
    places = linear_index(x.dims, range(-count, 0), dtype)
    _, chosen = _slide(*extreme_with_place(ops.MAXIMUM, x, places, last_nan=True), windows)
    return _pooled(ops.MAXIMUM, x, windows), chosen


def _maximum_gradient(count: int, call: OpCall, gradient: Term, x: Term, *options: Any) -> Term:
    def flat(y: Term) -> Term:
        return y.reshaped([math.prod(y.dims[:-count]), math.prod(y.dims[-count:])])

    zeros = filled(0, flat(x).dims, call.wide)
    return scatter_along(ops.ADD, zeros, 1, flat(options[-1]), flat(wide(gradient)))


def _range_sums(x: Term, ranges: Sequence[Ranges]) -> Term:
    for axis, (starts, ends) in enumerate(ranges, len(x.dims) - len(ranges)):
        grid = (len(starts), max(int((ends - starts).max()), 1))
        first, limit = (along(literal(bound, dtypes.S32), grid, [0]) for bound in (starts, ends))
        places = first + iota(grid, 1, dtypes.S32)
        terms = take(x, axis, places)
        x = reduce(ops.ADD, where(along(places < limit, terms.dims, [axis, axis + 1]), terms, 0), [axis + 1])
    return x


def _spread(gradient: Term, ranges: Sequence[Ranges], dims: Dims) -> Term:
    """The transpose of `_range_sums`: the windows that cover a position are a range too."""
    covering = [
        (np.searchsorted(ends, np.arange(size), "right"), np.searchsorted(starts, np.arange(size), "right"))
        for (starts, ends), size in zip(ranges, dims[-len(ranges) :])
    ]
    return _range_sums(gradient, covering)


def _per_element(x: Term, ranges: Sequence[Ranges]) -> Term:
    count = x.like(1)
    for axis, (starts, ends) in enumerate(ranges, len(x.dims) - len(ranges)):
        lengths = ends - starts
        is_uniform = (lengths == lengths[0]).all()
        count *= int(lengths[0]) if is_uniform else along(literal(lengths, x.dtype), x.dims, [axis])
    return x / count


def _covered(windows: Sequence[WindowDim], dims: Dims, with_padding: bool) -> list[Ranges]:
    ranges = []
    for window, size in zip(windows, dims[-len(windows) :]):
        starts = np.arange(window.positions(size)) * window.stride - window.low
        margin = window.low * with_padding
        ranges.append((np.maximum(starts, -margin), np.minimum(starts + window.size, size + margin)))
    return ranges


def _averaged(
    x: Term, windows: Sequence[WindowDim], dims: Dims, with_padding: bool, divisor: int | None
) -> Term:
    return x / divisor if divisor else _per_element(x, _covered(windows, dims, with_padding))


def _average(
    count: int, call: OpCall, x: Term, size: Dims, stride: Dims, padding: Dims, *options: Any
) -> Term:
    windows = _windows(count, x.dims, call.dims, size, stride, padding, 1)
    return _averaged(_pooled(ops.ADD, wide(x), windows), windows, x.dims, *options[1:])


def _average_gradient(count: int, call: OpCall, gradient: Term, x: Term, *options: Any) -> Term:
    size, stride, padding, _ceil_mode, *division = options
    windows = _windows(count, x.dims, gradient.dims, size, stride, padding, 1)
    shares = _averaged(wide(gradient), windows, x.dims, *division)
    return _spread(shares, _covered(windows, x.dims, False), x.dims)


def _adaptive_ranges(count: int, before: Dims, after: Dims) -> list[Ranges]:
    sizes = zip(before[-count:], after[-count:])
    return [(np.arange(m) * n // m, -(-np.arange(1, m + 1) * n // m)) for n, m in sizes]


def _adaptive_average(count: int, call: OpCall, x: Term, *_: Any) -> Term:
    ranges = _adaptive_ranges(count, x.dims, call.dims)
    return _per_element(_range_sums(wide(x), ranges), ranges)


def _adaptive_average_gradient(count: int, call: OpCall, gradient: Term, x: Term) -> Term:
    ranges = _adaptive_ranges(count, x.dims, gradient.dims)
    return _spread(_per_element(wide(gradient), ranges), ranges, x.dims)


for _count in (2, 3):
    rule(f"max_pool{_count}d_with_indices")(partial(_maximum, _count))
    rule(f"max_pool{_count}d_with_indices_backward")(partial(_maximum_gradient, _count))
    rule(f"avg_pool{_count}d")(partial(_average, _count))
    rule(f"avg_pool{_count}d_backward")(partial(_average_gradient, _count))
    rule(f"_adaptive_avg_pool{_count}d")(partial(_adaptive_average, _count))
    rule(f"_adaptive_avg_pool{_count}d_backward")(partial(_adaptive_average_gradient, _count))
