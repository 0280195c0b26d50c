"""Pooling over the last two or three axes. Windows run channels-last, like the convolutions around them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import WindowDim
from hlow.hlo.formulas.expression import Term, apply, counting_type, iota, linear_index, where
from hlow.hlo.ir import Computation, Node, Op
from hlow.hlo.shapes import ceil_div
from hlow.hlo.sizes import Size, greatest, maximum
from hlow.readers.aten.arrays import (
    Dims,
    along,
    each_axis,
    filled,
    fixed_padding,
    identity,
    literal,
    move_axis,
    reduce,
    respelt,
    take,
    wide,
)
from hlow.readers.aten.indexing import scatter_along
from hlow.readers.aten.reductions import extreme_with_place
from hlow.readers.aten.table import OpCall, rule


class _Ranges(NamedTuple):
    """For each position along an axis, where its window starts and ends."""

    starts: Term
    ends: Term
    longest: int
    is_uniform: bool = False


def _windows(
    count: int, before: Dims, after: Dims, size: Dims, stride: Dims, *options: Any
) -> list[WindowDim]:
    """`options` are the padding and the dilation. The result's size settles how the last window rounds."""
    columns = [each_axis(values, count) for values in (size, stride or size, *options)]
    return [
        WindowDim(k, s, p, maximum(fixed_padding((m - 1) * s + (k - 1) * d + 1 - n - p, s), 0), dilation=d)
        for n, m, k, s, p, d in zip(before[-count:], after[-count:], *columns)
    ]


def _slide(
    operands: Sequence[Node], combiner: Computation, windows: Sequence[WindowDim], dims: Dims
) -> list[Term]:
    channel = operands[0].rank - len(windows) - 1
    moved = [move_axis(Term(x), channel, -1).node if x.rank else x for x in operands]
    window = (*[WindowDim(1)] * channel, *windows, WindowDim(1))
    results = build.make(ops.REDUCE_WINDOW, *moved, window=window, to_apply=combiner)
    pooled = (move_axis(Term(x), -1, channel) for x in build.elements(results))
    return [Term(build.slice_(x.node, [0] * len(dims), dims)) for x in pooled]


def _pooled(op: Op, x: Term, windows: Sequence[WindowDim], dims: Dims) -> Term:
    start = literal(identity(op, x.dtype), x.dtype)
    return _slide([x.node, start.node], build.combiner(op, x.dtype), windows, dims)[0]


def _maximum(count: int, call: OpCall, x: Term, *options: Any) -> tuple[Term, Term]:
    windows = _windows(count, x.dims, call.dims, *options[:4])
    places = linear_index(x.dims, range(-count, 0), counting_type(math.prod(x.dims[-count:])))
    _, chosen = _slide(*extreme_with_place(ops.MAXIMUM, x, places, last_nan=True), windows, call.dims)
    return _pooled(ops.MAXIMUM, x, windows, call.dims), chosen


def maximum_gradient(count: int, call: OpCall, gradient: Term, x: Term, *options: Any) -> Term:
    def flat(y: Term) -> Term:
        return y.reshaped([math.prod(y.dims[:-count]), math.prod(y.dims[-count:])])

    zeros = filled(0, flat(x).dims, call.wide)
    return scatter_along(
        ops.ADD, zeros, 1, flat(options[-1]), flat(respelt(wide(gradient), options[-1].dims))
    )


def _range_sums(x: Term, ranges: Sequence[_Ranges]) -> Term:
    for axis, (starts, ends, longest, _) in enumerate(ranges, len(x.dims) - len(ranges)):
        grid = (*starts.dims, longest)
        places = along(starts, grid, [0]) + iota(grid, 1, starts.dtype)
        terms = take(x, axis, places)
        is_inside = along(places < along(ends, grid, [0]), terms.dims, [axis, axis + 1])
        x = reduce(ops.ADD, where(is_inside, terms, 0), [axis + 1])
    return x


def _per_element(x: Term, ranges: Sequence[_Ranges]) -> Term:
    count = x.like(1)
    for axis, (starts, ends, longest, is_uniform) in enumerate(ranges, len(x.dims) - len(ranges)):
        count *= longest if is_uniform else along((ends - starts).to(x.dtype), x.dims, [axis])
    return x / count


def _covered(window: WindowDim, before: int, after: int, with_padding: bool) -> _Ranges:
    margin = window.low * with_padding
    starts = iota((after,), 0, dtypes.S32) * window.stride - window.low
    ends = apply(ops.MINIMUM, starts + window.size, before + margin)
    is_uniform = margin == window.low and greatest(window.high) <= margin
    return _Ranges(apply(ops.MAXIMUM, starts, -margin), ends, window.size, is_uniform)


def _covering(window: WindowDim, before: int, after: int) -> _Ranges:
    """The windows that cover a position are a range too."""
    places = iota((before,), 0, dtypes.S32) + window.low
    starts = apply(ops.MAXIMUM, places - window.size + window.stride, 0) / window.stride
    ends = apply(ops.MINIMUM, places / window.stride + 1, after)
    return _Ranges(starts, ends, ceil_div(window.size, window.stride))


def _averaged(
    x: Term, windows: Sequence[WindowDim], dims: Dims, with_padding: bool, divisor: int | None
) -> Term:
    if divisor:
        return x / divisor
    axes = zip(windows, dims[-len(windows) :], x.dims[-len(windows) :])
    return _per_element(x, [_covered(*axis, with_padding) for axis in axes])


def _average(
    count: int, call: OpCall, x: Term, size: Dims, stride: Dims, padding: Dims, *options: Any
) -> Term:
    windows = _windows(count, x.dims, call.dims, size, stride, padding, 1)
    return _averaged(_pooled(ops.ADD, wide(x), windows, call.dims), windows, x.dims, *options[1:])


def _average_gradient(count: int, call: OpCall, gradient: Term, x: Term, *options: Any) -> Term:
    size, stride, padding, _ceil_mode, *division = options
    windows = _windows(count, x.dims, gradient.dims, size, stride, padding, 1)
    shares = _averaged(wide(gradient), windows, x.dims, *division)
    return _range_sums(shares, list(map(_covering, windows, x.dims[-count:], gradient.dims[-count:])))


def _adaptive(before: int, after: int) -> _Ranges:
    """With the sizes swapped, these are the windows that cover each position."""
    places = iota((after,), 0, counting_type((before + 1) * (after + 1)))
    common = 1 if isinstance(before, Size) or isinstance(after, Size) else math.gcd(before, after)
    longest = ceil_div(before + after - common, after)
    ends = ((places + 1) * before + (after - 1)) / after
    return _Ranges(places * before / after, ends, longest, common == after)


def _adaptive_average(count: int, call: OpCall, x: Term, *_: Any) -> Term:
    ranges = list(map(_adaptive, x.dims[-count:], call.dims[-count:]))
    return _per_element(_range_sums(wide(x), ranges), ranges)


def _adaptive_average_gradient(count: int, call: OpCall, gradient: Term, x: Term) -> Term:
    before, after = x.dims[-count:], gradient.dims[-count:]
    shares = _per_element(wide(gradient), list(map(_adaptive, before, after)))
    return _range_sums(shares, list(map(_adaptive, after, before)))


for _count in (2, 3):
    rule(f"max_pool{_count}d_with_indices")(partial(_maximum, _count))
    rule(f"max_pool{_count}d_with_indices_backward")(partial(maximum_gradient, _count))
    rule(f"avg_pool{_count}d")(partial(_average, _count))
    rule(f"avg_pool{_count}d_backward")(partial(_average_gradient, _count))
    rule(f"_adaptive_avg_pool{_count}d")(partial(_adaptive_average, _count))
    rule(f"_adaptive_avg_pool{_count}d_backward")(partial(_adaptive_average_gradient, _count))
