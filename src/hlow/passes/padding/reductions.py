"""Ops that combine elements along an axis. Its padding is first filled with a value that changes nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from hlow.hlo import build, ops
from hlow.hlo.attributes import DotDims, Padding, WindowDim
from hlow.hlo.combiners import IDENTITY, cumulative_axis, is_neutral, plain_ops, swapped
from hlow.hlo.formulas.expression import Term, stack
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import argsort
from hlow.hlo.sizes import NeedsFixedSize, Size, greatest
from hlow.passes.padding.padder import Padder, varying_axes

_MOST_PLACES = 128  # of a window that varies, as each takes a dot


def _neutral_values(combiner: Computation, initial: Sequence[Node]) -> Sequence[Node]:
    """HLO lets a reduction apply its initial values any number of times, but a sum counts its own once."""
    found = plain_ops(combiner)
    if found is None:
        return initial
    return [
        x if is_neutral(op, x) else build.constant(-0.0 if op is ops.ADD else IDENTITY[op], x.dtype)
        for op, x in zip(found, initial)
    ]


def _masked(p: Padder, x: Node, dims: Sequence[int], axes: Iterable[int], fill: Node) -> Node:
    for axis in axes:
        x = p.masked(x, axis, dims[axis], fill)
    return x


def reduce(p: Padder, node: Node, *operands: Node) -> Node:
    count, dims = len(operands) // 2, node.operands[0].dims
    fills = _neutral_values(node.attrs["to_apply"], operands[count:])
    inputs = [_masked(p, x, dims, node.attrs["dimensions"], fill) for x, fill in zip(operands, fills)]
    return p.same(node, *inputs, *operands[count:])


def _zeroed(p: Padder, x: Node, axis: int, size: int) -> Node:
    """The mask goes beneath what a dot can take into itself."""
    if not isinstance(size, Size):
        return x
    if x.op is ops.TRANSPOSE:
        return x.with_operands([_zeroed(p, x.operands[0], x.attrs["dimensions"][axis], size)])
    if x.op is ops.CONVERT and x.operands[0].dtype.bits >= 16:
        return x.with_operands([_zeroed(p, x.operands[0], axis, size)])
    return p.masked(x, axis, size, build.constant(0, x.dtype))


def dot(p: Padder, node: Node, left: Node, right: Node) -> Node:
    """Both factors need zeros, as zero times a NaN is no zero."""
    for a, b in zip(node.dot_dims.lhs_contracting, node.dot_dims.rhs_contracting):
        size = node.operands[0].dims[a]
        left, right = _zeroed(p, left, a, size), _zeroed(p, right, b, size)
    return p.same(node, left, right)


def _is_running_total(window: WindowDim, size: int) -> bool:
    return window in (WindowDim(size, low=size - 1), WindowDim(size, high=size - 1))


def _windowed(
    p: Padder, x: Node, fill: Node, windows: dict[int, WindowDim]
) -> tuple[Node, dict[int, WindowDim]]:
    """For a symbolic array and fill: the array at its bounds, and windows of which no part varies."""
    found, padding = dict(windows), [Padding()] * x.rank
    for axis, window in windows.items():
        if _is_running_total(window, x.dims[axis]):
            continue
        if varying_axes((window.size, window.stride, window.dilation, window.base_dilation)):
            raise NeedsFixedSize("so does its window")
        if varying_axes(window):
            padding[axis], found[axis] = window.padding, window._replace(low=0, high=0, base_dilation=1)
    x = build.pad(x, fill, padding)
    reach_the_end = [axis for axis, window in found.items() if greatest(window.high) > 0]
    return _masked(p, p.value(x), x.dims, reach_the_end, p.value(fill)), found


def _turned_round(node: Node, axis: int) -> Node:
    """A running total from the far end would start in the padding. One from the near end can stop early."""
    count, windows = len(node.operands) // 2, list(node.attrs["window"])
    windows[axis] = windows[axis]._replace(low=windows[axis].high, high=0)
    inputs = [build.reverse(x, [axis]) for x in node.operands[:count]]
    totals = node.with_operands([*inputs, *node.operands[count:]])
    totals = totals.with_attrs(window=tuple(windows), to_apply=swapped(node.attrs["to_apply"]))
    return build.one_or_tuple([build.reverse(x, [axis]) for x in build.elements(totals)])


def reduce_window(p: Padder, node: Node, *operands: Node) -> Node:
    count = len(operands) // 2
    axis, is_backwards = cumulative_axis(node) or (0, False)
    if is_backwards and isinstance(size := node.operands[0].dims[axis], Size) and p.can_limit(size):
        return p.value(_turned_round(node, axis))
    windows = dict(enumerate(node.attrs["window"]))
    inputs = [_windowed(p, x, fill, windows) for x, fill in zip(node.operands, node.operands[count:])]
    return p.same(node, *(x for x, _ in inputs), *operands[count:], window=tuple(inputs[0][1].values()))


def _as_dots(node: Node) -> Node:
    """A filter's gradient, whose window is as large as the image: a dot for each of the few places it takes.

    Zeros in the window's padding would not do, as they would meet real elements, which may be NaNs.
    """
    (image, kernel), dims, windows = node.operands, node.conv_dims, node.attrs["window"]
    places = [node.dims[d] for d in dims.output_spatial]
    is_grouped = node.attrs["feature_group_count"] * node.attrs["batch_group_count"] > 1
    if is_grouped or varying_axes(places) or not 0 < math.prod(places) <= _MOST_PLACES:
        raise NeedsFixedSize("so does its window")
    image_axes, kernel_axes, result_axes = dims.by_array
    image, kernel = build.transpose(image, image_axes), build.transpose(kernel, kernel_axes)
    padding = [Padding(), Padding(), *(w.padding for w in windows)]
    image = build.pad(image, build.constant(0, image.dtype), padding)
    kernel = build.reverse(kernel, (axis for axis, w in enumerate(windows, 2) if w.reversed))
    space, parts = tuple(range(2, node.rank)), []
    for place in itertools.product(*map(range, places)):
        covered = image
        for axis, w, index in zip(space, windows, place):
            start = index * w.stride
            stop = start + (w.size - 1) * w.dilation + 1
            covered = build.slice_along(covered, axis, start, stop, w.dilation)
        product = build.dot(covered, kernel, DotDims((1, *space), (0, *space)), node.dtype)
        parts.append(Term(product.with_attrs(precision=node.attrs["precision"])))
    result = stack(parts, -1).reshaped((*parts[0].dims, *places))
    return build.transpose(result.node, argsort(result_axes))


def convolution(p: Padder, node: Node, _: Node, kernel: Node) -> Node:
    (given, taps), dims = node.operands, node.conv_dims
    features, batch = given.dims[dims.input_feature], given.dims[dims.input_batch]
    grouped = {"feature_group_count": features, "batch_group_count": batch}
    for name, size in grouped.items():
        if node.attrs.get(name) != 1 and varying_axes((size, taps.dims[dims.kernel_output])):
            raise NeedsFixedSize("so do its groups")
    if varying_axes([window.size for window in node.attrs["window"]]):
        return p.value(_as_dots(node))
    windows = dict(zip(dims.input_spatial, node.attrs["window"]))
    image, windows = _windowed(p, given, build.constant(0, given.dtype), windows)
    image = _zeroed(p, image, dims.input_feature, features)
    kernel = _zeroed(p, kernel, dims.kernel_input, features)
    edges_vary = bool(varying_axes([given.dims[axis] for axis in dims.input_spatial]))
    return p.same(node, image, kernel, window=tuple(windows.values()), has_varying_edges=edges_vary)
