"""Convolutions and pooling at real sizes, where TensorFlow's SAME padding depends on the size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.hlo import build, ops, sizes
from hlow.hlo.attributes import WindowDim
from hlow.hlo.inference.arrays import as_array, require
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.readers.bounded.resizing import resized
from hlow.readers.bounded.rules import paired, remade, rule
from hlow.readers.bounded.scope import Scope


def _span(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


def _same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    """The least with which a window takes ceil(size / stride) places. The odd one goes at the end."""
    total = sizes.maximum((ceil_div(size, stride) - 1) * stride + span - size, 0)
    return total // 2, total - total // 2


def _padded_the_same(window: Sequence[WindowDim], dims: Sequence[int]) -> tuple[WindowDim, ...]:
    paddings = (_same_padding(size, _span(w.size, w.dilation), w.stride) for w, size in zip(window, dims))
    return tuple(w._replace(low=low, high=high) for w, (low, high) in zip(window, paddings))


def _window_of(
    call: Node, operands: Sequence[Node], count: int, rank: int | None = None
) -> Sequence[WindowDim]:
    """A custom call's window, which the verifier has not looked at."""
    require(len(operands) == count and not any(x.is_tuple for x in operands), f"it takes {count} arrays")
    window = call.attrs.get("window", ())
    fits = len(window) == (operands[0].rank if rank is None else rank)
    require(
        fits and all(min(w.stride, w.dilation, w.base_dilation) > 0 for w in window),
        "its window does not fit",
    )
    return window


@rule(ops.SELECT_AND_SCATTER)
def _select_and_scatter(scope: Scope, node: Node, x: Node, source: Node, initial: Node) -> Node:
    dims = [w.positions(size) for w, size in zip(node.attrs["window"], x.dims)]
    return remade(node, [x, resized(source, dims), initial])


@rule("DynamicReduceWindowSamePadding")
def _pool(scope: Scope, call: Node, *operands: Node) -> Node:
    window = _padded_the_same(_window_of(call, operands, 2), operands[0].dims)
    require(len(call.called) == 1, "it needs one computation")
    return build.make(ops.REDUCE_WINDOW, *operands, window=window, to_apply=call.called[0])


@rule("DynamicSelectAndScatterSamePadding")
def _pool_gradient(scope: Scope, call: Node, *operands: Node) -> Node:
    window = _padded_the_same(_window_of(call, operands, 3), operands[0].dims)
    require(
        len(call.called) == 2 and operands[1].rank == len(window), "it needs two computations and a source"
    )
    attrs = {"window": window, "select": call.called[0], "scatter": call.called[1]}
    return _select_and_scatter(
        scope, Node(ops.SELECT_AND_SCATTER, call.shape, (), attrs, call.name), *operands
    )


def _convolved(scope: Scope, node: Node, image: Node, kernel: Node, window: Sequence[WindowDim]) -> Node:
    dims, attrs = node.conv_dims, node.attrs
    first = len(node.operands) - 2
    image_bounds, kernel_bounds = node.operands[first].dims, node.operands[first + 1].dims
    if attrs["batch_group_count"] > 1:
        image = scope.at_bound(image, dims.input_batch, image_bounds[dims.input_batch])
    if attrs["feature_group_count"] > 1:
        image = scope.at_bound(image, dims.input_feature, image_bounds[dims.input_feature])
        kernel = scope.at_bound(kernel, dims.kernel_input, kernel_bounds[dims.kernel_input])
    else:
        features = paired(first, [dims.input_feature], first + 1, [dims.kernel_input])
        image, kernel = scope.agreeing([image] * (first + 1) + [kernel], features)[first:]
    if attrs["feature_group_count"] * attrs["batch_group_count"] > 1:
        kernel = scope.at_bound(kernel, dims.kernel_output, kernel_bounds[dims.kernel_output])
    window = tuple(w._replace(size=kernel.dims[axis]) for w, axis in zip(window, dims.kernel_spatial))
    kept: Any = {name: attrs.get(name) for name in ("dims", *ops.CONVOLUTION.defaults)}
    return build.make(ops.CONVOLUTION, image, kernel, shape=node.shape, window=window, **kept)


@rule(ops.CONVOLUTION)
def _convolution(scope: Scope, node: Node, image: Node, kernel: Node) -> Node:
    return _convolved(scope, node, image, kernel, node.attrs["window"])


def _convolution_window(call: Node, operands: Sequence[Node], count: int) -> Sequence[WindowDim]:
    rank = as_array(call.shape).rank
    window = _window_of(call, operands, count, rank - 2)
    is_labelled = all(sorted(axes) == list(range(rank)) for axes in call.conv_dims.by_array)
    require(
        is_labelled and operands[-2].rank == operands[-1].rank == rank, "its labels do not fit its arrays"
    )
    return window


def _is_same(call: Node) -> bool:
    return call.attrs["kind"] == "same"


@rule("DynamicConvolutionForward")
def _forward(scope: Scope, call: Node, *operands: Node) -> Node:
    window = _convolution_window(call, operands, 2)
    image, kernel = operands
    if _is_same(call):
        window = _padded_the_same(window, [image.dims[axis] for axis in call.conv_dims.input_spatial])
    return _convolved(scope, call, image, kernel, window)


@rule("DynamicConvolutionInputGrad")
def _image_gradient(scope: Scope, call: Node, *operands: Node) -> Node:
    """The forward stride is this window's base dilation. The first operand has the image's sizes."""
    window, dims = [], call.conv_dims
    written = _convolution_window(call, operands, 3)
    counts, gradient, kernel = operands
    require(counts.dims == (call.rank,) and counts.dtype.is_integer, "it needs the sizes of its result")
    for w, source, target in zip(written, dims.input_spatial, dims.output_spatial):
        size = scope.size_of(
            build.reshape(build.slice_(counts, [target], [target + 1]), ()), call.dims[target]
        )
        span = _span(w.size, w.dilation)
        before, _ = _same_padding(size, span, w.base_dilation) if _is_same(call) else (0, 0)
        spread = w._replace(low=0, high=0).padding.apply(gradient.dims[source])
        window.append(w._replace(low=span - 1 - before, high=size + before - spread))
    return _convolved(scope, call, gradient, kernel, window)


@rule("DynamicConvolutionKernelGrad")
def _kernel_gradient(scope: Scope, call: Node, *operands: Node) -> Node:
    """The forward stride is this window's dilation, and the other way round."""
    window, dims = [], call.conv_dims
    written = _convolution_window(call, operands, 2)
    image, gradient = operands
    for w, source, step, target in zip(written, dims.input_spatial, dims.kernel_spatial, dims.output_spatial):
        size, span = image.dims[source], _span(call.dims[target], w.stride)
        before, _ = _same_padding(size, span, w.dilation) if _is_same(call) else (0, 0)
        reach = span - 1 + _span(gradient.dims[step], w.dilation)
        window.append(w._replace(low=before, high=reach - size - before))
    return _convolved(scope, call, image, gradient, window)
