"""Splits a reduce-window whose large windows overlap into several with small ones, which share their work."""

from __future__ import annotations

import math

from hlow.hlo import build, ops
from hlow.hlo.attributes import WindowDim
from hlow.hlo.combiners import can_reorder, cumulative_axis, plain_ops
from hlow.hlo.ir import Node

_LEAST_TAPS = 1 << 18  # in all; fewer do not repay compiling several loops
_TAPS_FOR_A_PASS = 8  # storing an element and loading it again takes as long as this many
_LONG_WINDOW = 48


def in_smaller_windows(node: Node) -> Node | None:
    if node.is_tuple or not node.rank or node.dtype.is_complex or _taps(node) < _LEAST_TAPS:
        return None
    if not plain_ops(node.attrs["to_apply"]) or not can_reorder(node) or cumulative_axis(node):
        return None
    return _axis_by_axis(node) or _padded_first(node) or _in_two_steps(node)


def _taps(node: Node) -> int:
    return node.array.size * math.prod(along.size for along in node.attrs["window"])


def _over(node: Node, x: Node, windows: dict[int, WindowDim]) -> Node:
    """The node's reduction, of another array and along these axes alone."""
    window = tuple(windows.get(axis, WindowDim(1)) for axis in range(x.rank))
    return build.make(ops.REDUCE_WINDOW, x, node.operands[1], window=window, to_apply=node.attrs["to_apply"])


def _split(node: Node) -> Node:
    return in_smaller_windows(node) or node


def _axis_by_axis(node: Node) -> Node | None:
    """A window of m by n -> one of m, then one of n."""
    rest = {axis: along for axis, along in enumerate(node.attrs["window"]) if along != WindowDim(1)}
    if len(rest) < 2:
        return None
    axis = min(rest)
    first = _over(node, node.operands[0], {axis: rest.pop(axis)})
    if _taps(first) + _TAPS_FOR_A_PASS * first.array.size + _taps(_over(node, first, rest)) > _taps(node):
        return None
    return _split(_over(node, _split(first), rest))


def _padded_first(node: Node) -> Node | None:
    """Otherwise each tap along the minor axis, or of a long window, would test its bounds."""
    (x, initial), windows = node.operands, node.attrs["window"]
    tested = [windows[-1], *(along for along in windows if along.size >= _LONG_WINDOW)]
    if not any(any(along.padding) for along in tested) or _taps(node) < _TAPS_FOR_A_PASS * x.array.size:
        return None
    padded = build.pad(x, initial, [along.padding for along in windows])
    unpadded = (along._replace(low=0, high=0, base_dilation=1) for along in windows)
    return _split(_over(node, padded, dict(enumerate(unpadded))))


def _in_two_steps(node: Node) -> Node | None:
    """A window of m * n + r -> one of m, then one of n whose taps lie m apart, and one of the r left over."""
    wide = [(axis, along) for axis, along in enumerate(node.attrs["window"]) if along != WindowDim(1)]
    if len(wide) != 1 or wide[0][1] != WindowDim(wide[0][1].size) or wide[0][1].size < _LONG_WINDOW:
        return None
    (axis, along), x = wide[0], node.operands[0]
    run = math.isqrt(along.size)
    runs, left_over = divmod(along.size, run)
    count = node.dims[axis]
    if x.dims[axis] * (run + _TAPS_FOR_A_PASS) + count * (runs + left_over) > count * along.size:
        return None
    head = build.slice_along(x, axis, 0, x.dims[axis] - left_over)
    total = _over(node, _over(node, head, {axis: WindowDim(run)}), {axis: WindowDim(runs, dilation=run)})
    if not left_over:
        return total
    tail = build.slice_along(x, axis, run * runs, x.dims[axis])
    return build.make(node.attrs["to_apply"].root.op, total, _over(node, tail, {axis: WindowDim(left_over)}))
