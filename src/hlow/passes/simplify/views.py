"""Chains of broadcasts, reshapes, transposes and reversals.

A chain ends as at most one broadcast, which comes last, has its dimensions in order and adds elements.
One that only adds or moves dimensions of size 1 is a reshape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Node
from hlow.hlo.iteration import reshape_groups
from hlow.hlo.shapes import argsort
from hlow.passes.simplify.registry import rewrite

SPREADS = (ops.BROADCAST, ops.IOTA, ops.RESHAPE, ops.CONSTANT)  # the ops that may be a `Spread`


class Spread(NamedTuple):
    """An array seen as a smaller `source` that lies along `axes` and repeats along all others."""

    source: Node
    axes: Dims


def spread_axes(node: Node) -> Dims | None:
    """Where a broadcast, an iota, or a reshape or constant with dimensions of size 1 varies."""
    op = node.op
    if op is ops.BROADCAST:
        return tuple(node.attrs["dimensions"])
    if op is ops.IOTA:
        return (node.attrs["dimension"],) if node.rank > 1 else None
    if (op is ops.RESHAPE or op is ops.CONSTANT) and 1 in node.dims:
        return tuple([axis for axis, size in enumerate(node.dims) if size != 1])
    return None


def as_spread(node: Node) -> Spread | None:
    axes = spread_axes(node)
    if axes is None:
        return None
    if node.op is ops.BROADCAST:
        return Spread(node.operands[0], axes)
    dims = tuple([node.dims[axis] for axis in axes])
    if node.op is ops.IOTA:
        return Spread(build.iota(dims, 0, node.dtype), axes)
    if node.op is ops.CONSTANT:
        value = node.attrs["value"]
        return None if value is None else Spread(build.constant(value.reshape(dims), node.dtype), axes)
    return Spread(build.reshape(node.operands[0], dims), axes)


def restrict(spread: Spread, dims: Dims, axes: Sequence[int]) -> Node:
    """The array of size `dims` that `spread` describes, with only `axes` left. They include its own."""
    return build.broadcast(spread.source, [dims[axis] for axis in axes], map(axes.index, spread.axes))


def reshaped_spread(node: Node, dims: Dims) -> Node | None:
    """reshape(node) as a broadcast, unless it would merge an axis that varies with one that repeats."""
    if node.op not in (ops.BROADCAST, ops.IOTA) or (spread := as_spread(node)) is None:
        return None
    if list(spread.axes) != sorted(spread.axes):
        return None
    axes: list[int] = []
    for old, new in reshape_groups(node.dims, dims):
        varying = sum(axis in spread.axes for axis in old)
        if varying == len(old):
            axes += new
        elif varying:
            return None
    source = build.reshape(spread.source, [dims[axis] for axis in axes])
    return None if source.array.size == math.prod(dims) else build.broadcast(source, dims, axes)


@rewrite(ops.BROADCAST)
def order_broadcast(node: Node) -> Node | None:
    """broadcast(x, unordered) -> broadcast(transpose(x)), and one that adds no elements -> reshape(x)"""
    (x,), axes = node.operands, node.attrs["dimensions"]
    if len(axes) > 1 and list(axes) != sorted(axes):
        return build.broadcast(build.transpose(x, argsort(axes)), node.dims, sorted(axes))
    return build.reshape(x, node.dims) if math.prod(x.dims) == math.prod(node.dims) else None


@rewrite(ops.BROADCAST, first=SPREADS)
def merge_broadcasts(node: Node) -> Node | None:
    """broadcast(broadcast(x)) -> broadcast(x), and broadcast(iota) -> iota"""
    (x,), axes = node.operands, node.attrs["dimensions"]
    if x.op is ops.IOTA:
        return build.iota(node.dims, axes[x.attrs["dimension"]], node.dtype)
    inner = as_spread(x)
    return inner and build.broadcast(inner.source, node.dims, [axes[axis] for axis in inner.axes])


@rewrite(ops.IOTA)
def single_step_iota(node: Node) -> Node | None:
    """iota along a dimension of size 1 -> 0"""
    return build.full_like(node, 0) if node.dims[node.attrs["dimension"]] == 1 else None


@rewrite(ops.RESHAPE)
def merge_reshapes(node: Node) -> Node | None:
    """reshape(reshape(x)) -> reshape(x), and reshape(broadcast(x)) -> broadcast(reshape(x))"""
    (x,) = node.operands
    if x.dims == node.dims:
        return x
    if x.op is ops.RESHAPE:
        return build.reshape(x.operands[0], node.dims)
    if x.op is ops.IOTA and [size for size in node.dims if size != 1] == [x.dims[x.attrs["dimension"]]]:
        return build.iota(node.dims, node.dims.index(x.array.size), node.dtype)
    return reshaped_spread(x, node.dims)


@rewrite(ops.TRANSPOSE)
def merge_transposes(node: Node) -> Node | None:
    """transpose(transpose(x)) -> transpose(x), and one that moves only dimensions of size 1 -> reshape"""
    (x,), permutation = node.operands, node.attrs["dimensions"]
    if x.op is ops.TRANSPOSE:
        return build.transpose(x.operands[0], [x.attrs["dimensions"][axis] for axis in permutation])
    moved = [axis for axis in permutation if x.dims[axis] != 1]
    return build.reshape(x, node.dims) if moved == sorted(moved) else None


@rewrite(ops.PACK)
def pack_of_transpose(node: Node) -> Node | None:
    """pack(transpose(x)) -> pack(x)"""
    (x,) = node.operands
    if x.op is not ops.TRANSPOSE:
        return None
    return build.pack(x.operands[0], [x.attrs["dimensions"][axis] for axis in node.attrs["dimensions"]])


@rewrite(ops.TRANSPOSE, first=SPREADS)
def transpose_of_broadcast(node: Node) -> Node | None:
    """transpose(broadcast(x)) -> broadcast(x)"""
    spread = as_spread(node.operands[0])
    return spread and build.broadcast(
        spread.source, node.dims, map(node.attrs["dimensions"].index, spread.axes)
    )


@rewrite(ops.REVERSE)
def merge_reversals(node: Node) -> Node | None:
    """Reversing an axis twice, or one along which nothing varies, does nothing."""
    (x,), given = node.operands, node.attrs["dimensions"]
    if x.op is ops.REVERSE:
        return build.reverse(x.operands[0], sorted(set(given) ^ set(x.attrs["dimensions"])))
    if spread := as_spread(x):
        inner = [place for place, axis in enumerate(spread.axes) if axis in given]
        return build.broadcast(build.reverse(spread.source, inner), node.dims, spread.axes)
    axes = [axis for axis in given if x.dims[axis] != 1]
    return None if axes and len(axes) == len(given) else build.reverse(x, axes)
