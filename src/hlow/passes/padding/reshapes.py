"""Reshapes. Padding lies between the rows of `[batch, length, 64]`, but only after those of
`[batch * length, 64]`, so to get from one to the other the rows must move."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from hlow.hlo import build, ops
from hlow.hlo.attributes import Dims, IndexingDims
from hlow.hlo.formulas.expression import Term, apply, counting_type, iota
from hlow.hlo.ir import Node
from hlow.hlo.sizes import greatest
from hlow.passes.padding.padder import Padder, bounds, varying_axes


def dense_dims(dims: Dims) -> Dims:
    """With the axes merged up to the last that varies. Then the real elements come first, with no gap."""
    count = max(varying_axes(dims), default=-1) + 1
    return (math.prod(dims[:count]), *dims[count:]) if count else dims


def is_dense(dims: Dims) -> bool:
    """Whether the real elements come first as it is."""
    return not varying_axes([size for size in dims if size != 1][1:])


def _groups(source: Dims, target: Dims) -> list[tuple[Dims, Dims]]:
    """The shortest runs of dimensions that hold the same elements."""

    def ends(dims: Dims) -> dict[int, int]:
        """From a number of elements to how many of the first dimensions hold it."""
        return {product: n for n, product in enumerate(itertools.accumulate(dims, operator.mul), 1)}

    ours, theirs = ends(source), ends(target)
    cuts = [(0, 0), *((ours[count], theirs[count]) for count in ours if count in theirs and count != 1)]
    return [(source[a:b], target[c:d]) for (a, c), (b, d) in itertools.pairwise(cuts)]


def _with_axes(x: Node, first: int, count: int, dims: Sequence[int]) -> Dims:
    """Its dimensions, with `dims` in the place of `count` of them."""
    return (*x.dims[:first], *dims, *x.dims[first + count :])


def _rows_at(x: Node, axis: int, starts: Term, length: int | None = None) -> Node:
    """The axes of `starts` take the place of this one, and are followed by a run of `length`, if given."""
    picks = range(axis, axis + len(starts.dims))
    rank = x.rank + len(picks) - (length is None)
    window = tuple(d for d in range(rank) if d not in picks)
    numbers = IndexingDims(window, (axis,) * (length is None), (axis,), len(picks))
    return build.make(ops.GATHER, x, starts.node, dims=numbers, sizes=_with_axes(x, axis, 1, [length or 1]))


def _merged(p: Padder, x: Node, axis: int, dims: Dims) -> Node:
    """One axis for those from `axis` on, which have these sizes."""
    if is_dense(dims):
        return build.reshape(x, _with_axes(x, axis, len(dims), [math.prod(bounds(dims))]))
    last = varying_axes(dims)[-1]
    outer, inner = dims[: last + 1], dims[last + 1 :]
    if _has_own_ops(p, outer):
        x = build.make(ops.MERGE_ROWS, x, dimension=axis, sizes=outer)
    else:
        x = _gathered_rows(p, p.marked(x, _with_axes(x, axis, len(dims), dims)), axis, outer)
    return build.reshape(x, _with_axes(x, axis, 1 + len(inner), [math.prod((x.dims[axis], *inner))]))


def _has_own_ops(p: Padder, sizes: Dims) -> bool:
    """Where kernels know the sizes, these are just strides. Elsewhere a gather moves the rows."""
    return all(map(p.can_limit, sizes))


def _gathered_rows(p: Padder, x: Node, axis: int, dims: Dims) -> Node:
    room = math.prod(bounds(dims))
    left = iota((greatest(math.prod(dims)),), 0, counting_type(room))
    place = left.like(0)
    for d in reversed(range(1, len(dims))):
        divisor = apply(ops.MAXIMUM, p.spread(dims[d], left.node), 1)
        quotient = left / divisor
        place += (left - quotient * divisor) * math.prod(bounds(dims[d + 1 :]))
        left = quotient
    place += left * math.prod(bounds(dims[1:]))
    return _rows_at(build.reshape(x, _with_axes(x, axis, len(dims), [room])), axis, place)


def _split(p: Padder, x: Node, axis: int, dims: Dims) -> Node:
    """The inverse. Each run along the last axis that varies is one window, so vectors can load it."""
    x = p.resized(x, _with_axes(x, axis, 1, [math.prod(bounds(dims))]))
    if is_dense(dims):
        return build.reshape(x, _with_axes(x, axis, 1, bounds(dims)))
    last = varying_axes(dims)[-1]
    outer, run, inner = dims[:last], dims[last], dims[last + 1 :]
    room = math.prod(bounds((*outer, run)))
    x = build.reshape(x, _with_axes(x, axis, 1, (room, *inner)))
    if _has_own_ops(p, (*outer, run)):
        return build.make(ops.SPLIT_ROWS, x, dimension=axis, sizes=(*outer, run))
    x = p.marked(x, _with_axes(x, axis, 1, [math.prod(outer) * run]))
    starts = Term(build.full(bounds(outer), 0, counting_type(room)))
    for d in range(last):
        stride = p.spread(math.prod(dims[d + 1 : last + 1]), starts.node)
        starts += iota(starts.dims, d, starts.dtype) * stride
    return _rows_at(x, axis, starts, greatest(run))


def reshape(p: Padder, node: Node, x: Node) -> Node:
    source, target = node.operands[0].dims, node.dims
    if 0 in bounds(target):
        return build.full(bounds(target), 0, x.dtype)
    wide = [tuple(size for size in dims if size != 1) for dims in (source, target)]
    x, axis = build.reshape(x, bounds(wide[0])), 0
    for these, those in _groups(*wide):
        if these != those:
            x = _split(p, _merged(p, x, axis, these), axis, those)
        axis += len(those)
    return build.reshape(x, bounds(target))
