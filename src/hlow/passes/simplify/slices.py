"""Slices, pads and concatenations with static bounds."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from hlow.hlo import build, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.ir import Node
from hlow.hlo.shapes import argsort
from hlow.passes.fold import GROWTH_LIMIT, splat_value
from hlow.passes.simplify.registry import rewrite
from hlow.passes.simplify.views import SPREADS, as_spread

# Finding a part takes time in proportion to their number, once for every slice.
_MOST_PARTS = 256


def taken(node: Node) -> list[range]:
    """The indices that a slice takes along each axis."""
    return list(map(range, node.attrs["starts"], node.attrs["limits"], node.attrs["strides"]))


def take(x: Node, ranges: Sequence[range]) -> Node:
    """The slice of `x` at these indices, written in one way only."""
    strides = [each.step if len(each) > 1 else 1 for each in ranges]
    return build.slice_(x, [each[0] for each in ranges], [each[-1] + 1 for each in ranges], strides)


def _shifted(indices: range, offset: int) -> range:
    return range(indices.start + offset, indices.stop + offset, indices.step)


@rewrite(ops.SLICE)
def merge_slices(node: Node) -> Node | None:
    """slice(slice(x)) -> slice(x), and a slice of everything -> x"""
    (x,) = node.operands
    if x.dims == node.dims:
        return x
    if x.op is not ops.SLICE:
        return None
    pairs = zip(taken(x), taken(node))
    return take(x.operands[0], [inner[outer.start : outer.stop : outer.step] for inner, outer in pairs])


@rewrite(ops.SLICE, first=(ops.TRANSPOSE, *SPREADS))
def slice_first(node: Node) -> Node | None:
    """slice(broadcast(x)) -> broadcast(slice(x)), and slice(transpose(x)) -> transpose(slice(x))"""
    (x,), ranges = node.operands, taken(node)
    if x.op is ops.TRANSPOSE:
        permutation = x.attrs["dimensions"]
        return build.transpose(
            take(x.operands[0], [ranges[axis] for axis in argsort(permutation)]), permutation
        )
    if x.op is ops.IOTA and x.rank == 1 and ranges[0] == range(node.dims[0]):
        return build.iota(node.dims, 0, node.dtype)
    spread = as_spread(x)
    return spread and build.broadcast(
        take(spread.source, [ranges[a] for a in spread.axes]), node.dims, spread.axes
    )


@rewrite(ops.SLICE, first=[ops.RESHAPE])
def slice_of_squeeze(node: Node) -> Node | None:
    """slice(reshape(x)) -> reshape(slice(x)), where the reshape only drops dimensions of size 1"""
    (squeezed,) = node.operands
    (x,), ranges = squeezed.operands, iter(taken(node))
    if squeezed.dims != tuple(size for size in x.dims if size != 1):
        return None
    return build.reshape(take(x, [range(1) if size == 1 else next(ranges) for size in x.dims]), node.dims)


@rewrite(ops.SLICE, first=[ops.CONCATENATE])
def slice_of_concatenate(node: Node) -> Node | None:
    """slice(concatenate(..., x, ...)) -> slice(x), where it lies within x"""
    (x,) = node.operands
    if len(x.operands) > _MOST_PARTS:
        return None
    axis, ranges = x.attrs["dimension"], taken(node)
    offsets = [0, *accumulate(part.dims[axis] for part in x.operands)]
    place = bisect_right(offsets, ranges[axis][0]) - 1
    if ranges[axis][-1] >= offsets[place + 1]:
        return None
    ranges[axis] = _shifted(ranges[axis], -offsets[place])
    return take(x.operands[place], ranges)


@rewrite(ops.SLICE, first=[ops.PAD])
def slice_of_pad(node: Node) -> Node | None:
    """slice(pad(x, fill)) -> slice(x) where it takes no padding, and broadcast(fill) where only that"""
    (padded,) = node.operands
    x, fill = padded.operands
    inside = []
    for indices, padding, size in zip(taken(node), padded.attrs["padding"], x.dims):
        step = padding.interior + 1
        first, last, end = indices[0] - padding.low, indices[-1] - padding.low, (size - 1) * step
        in_step = len(indices) == 1 or indices.step % step == 0
        if last < 0 or first > end or (in_step and first % step):
            return build.broadcast(fill, node.dims, ())
        if first >= 0 and last <= end and in_step:
            inside.append(range(first // step, last // step + 1, max(indices.step // step, 1)))
    return take(x, inside) if len(inside) == x.rank else None


@rewrite(ops.SLICE, first=[ops.DYNAMIC_UPDATE_SLICE])
def slice_of_update(node: Node) -> Node | None:
    """slice(update(x, u, constants)) -> slice(u) where it lies within u, and slice(x) where it misses u"""
    (updated,) = node.operands
    x, update, *starts = updated.operands
    inside = []
    for indices, start, size, whole in zip(taken(node), map(splat_value, starts), update.dims, x.dims):
        if start is None:
            continue
        within = _shifted(indices, -min(max(int(start), 0), whole - size))
        if within[-1] < 0 or within[0] >= size:
            # A late read of a large x would keep it from being updated in place.
            return node.with_operands([x]) if x.array.size <= GROWTH_LIMIT else None
        if within[0] >= 0 and within[-1] < size:
            inside.append(within)
    return take(update, inside) if len(inside) == x.rank else None


@rewrite(ops.PAD)
def trivial_pad(node: Node) -> Node | None:
    """A pad that only crops -> slice, and pad(broadcast(fill), fill) -> broadcast(fill)"""
    x, fill = node.operands
    if x.op is ops.BROADCAST and x.operands[0] is fill:
        return build.broadcast(fill, node.dims, ())
    padding: Sequence[Padding] = node.attrs["padding"]
    if any(p.low > 0 or p.high > 0 or (p.interior and size > 1) for p, size in zip(padding, x.dims)):
        return None
    return take(x, [range(-p.low, size + p.high) for p, size in zip(padding, x.dims)])


@rewrite(ops.CONCATENATE)
def join_neighbours(node: Node) -> Node | None:
    """concatenate(x[a:b], x[b:c]) -> x[a:c], and likewise for broadcasts of one scalar"""
    axis = node.attrs["dimension"]
    parts = [node.operands[0]]
    for part in node.operands[1:]:
        if joined := _joined(parts[-1], part, axis):
            parts[-1] = joined
        else:
            parts.append(part)
    return build.concatenate(parts, axis) if len(parts) == 1 or len(parts) < len(node.operands) else None


def _joined(left: Node, right: Node, axis: int) -> Node | None:
    if (
        left.op is not right.op
        or left.op not in (ops.SLICE, ops.BROADCAST)
        or left.operands != right.operands
    ):
        return None
    (x,), size = left.operands, left.dims[axis] + right.dims[axis]
    if left.op is ops.BROADCAST:
        return None if x.rank else build.broadcast(x, (*left.dims[:axis], size, *left.dims[axis + 1 :]), ())
    ranges = taken(left)
    start, step = ranges[axis].start, ranges[axis].step
    whole = range(start, start + size * step, step)
    before, after = ranges[:axis], ranges[axis + 1 :]
    if taken(right) != [*before, whole[left.dims[axis] :], *after]:
        return None
    return take(x, [*before, whole, *after])
