"""Puts contractions and reductions in the form that runs fastest, and that code generation expects."""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.attributes import ConvDims, Dims, Padding, WindowDim
from hlow.hlo.combiners import IDENTITY, is_neutral, plain_ops
from hlow.hlo.ir import Module, Node, Op
from hlow.hlo.iteration import dot_axes, is_pointwise, iteration
from hlow.hlo.rewrite import Rule, rewrite_ops
from hlow.hlo.shapes import argsort
from hlow.passes.layout.dilated_inputs import in_phases
from hlow.passes.layout.dot_transposes import absorb_transposes
from hlow.passes.layout.matmuls import FEWEST_COLUMNS
from hlow.passes.layout.windows import in_smaller_windows
from hlow.passes.widening import has_core_types

_LARGE_RESULT = 1 << 12
_FEW_FEATURES, _LONG_ROW = 4, 24
_MANY_GROUPS = 8
# In planes, each multiply-add loads a vector of its own. Timed on 3 x 3 filters of 2 to 12 outputs.
_STEP_IN_PLANES = 2.6
_NOMINAL_LANES = 8  # of 32 bits; this pass serves every machine.
_SHORT_ROW = 4  # A map stores so many components side by side, with vectors across the rows.
_DEAR_TO_STORE = 8  # times the size of what a result is made from


def _steps_in_planes(outputs: int) -> float:
    """For each step that a register tile with the features last would take, on its one part-empty vector."""
    return _STEP_IN_PLANES * outputs / _NOMINAL_LANES


def _best_order(node: Node) -> ConvDims:
    """Vectors run along the output features or, if those are too few, along the rows of an image's planes."""
    dims, windows, last = node.conv_dims, node.attrs["window"], node.rank - 1
    kernel, spatial = (last - 1, last, tuple(range(last - 1))), tuple(range(1, last))
    has_long_rows = (
        windows
        and windows[-1].stride == 1
        and all(along.base_dilation == 1 for along in windows)
        and node.dims[dims.output_spatial[-1]] >= _LONG_ROW
    )
    inputs, outputs = node.operands[0].dims[dims.input_feature], node.dims[dims.output_feature]
    is_planar = dims.input_feature != last != dims.output_feature
    # Many inputs are a vector's worth themselves, and then the sum runs along them.
    is_quicker = inputs <= _LONG_ROW and _steps_in_planes(outputs) < 1
    # A plain loop chooses its own vector axis, so only register tiles can leave lanes idle.
    if has_long_rows and (is_quicker and outputs >= FEWEST_COLUMNS or is_planar and outputs <= _FEW_FEATURES):
        planes = 0, 1, tuple(range(2, node.rank))
        return ConvDims(*planes, *kernel, *planes)
    return ConvDims(0, last, spatial, *kernel, 0, last, spatial)


def _reordered(x: Node, now: Dims, wanted: Dims) -> Node:
    return build.transpose(x, [now[place] for place in argsort(wanted)])


def _in_best_order(node: Node) -> Node | None:
    """Padding becomes explicit too, so the inner loops test no bounds."""
    dims, windows, wanted = node.conv_dims, node.attrs["window"], _best_order(node)
    if dims == wanted and not any(any(window.padding) for window in windows):
        return None
    now, then = dims.by_array, wanted.by_array
    image, kernel = map(_reordered, node.operands, now, then)
    result = in_phases(build.contraction_like(node, image, kernel, dims=wanted))
    if result is None:
        edges = dict(zip(wanted.input_spatial, (window.padding for window in windows)))
        padding = [edges.get(axis, Padding()) for axis in range(image.rank)]
        image = build.pad(image, build.constant(0, image.dtype), padding)
        unpadded = tuple(window._replace(low=0, high=0, base_dilation=1) for window in windows)
        result = build.contraction_like(node, image, kernel, dims=wanted, window=unpadded)
    return _reordered(result, then[2], now[2])


def _as_depthwise(node: Node) -> Node | None:
    """Where each group has one output, its inputs become an axis of space, and vectors run across the groups.

    The gradient of a depthwise filter is such a convolution.
    """
    (image, kernel), dims, groups = node.operands, node.conv_dims, node.attrs["feature_group_count"]
    inputs = kernel.dims[dims.kernel_input]
    if groups < _MANY_GROUPS or inputs <= 2 or node.dims[dims.output_feature] != groups:
        return None
    image_axes, kernel_axes, result_axes = dims.by_array
    image, kernel = build.transpose(image, image_axes), build.transpose(kernel, kernel_axes)
    image = build.reshape(image, (image.dims[0], groups, inputs, *image.dims[2:]))
    kernel = build.reshape(kernel, (1, *kernel.dims))
    space = tuple(range(2, image.rank))
    attrs = {
        "dims": ConvDims(
            0, 1, space, 0, 2, (1, *space[1:]), 0, image.rank - 1, tuple(range(1, image.rank - 1))
        ),
        "window": (WindowDim(inputs), *node.attrs["window"]),
    }
    deeper = build.contraction_like(node, image, kernel, **attrs)
    result = build.reshape(_in_best_order(deeper) or deeper, (deeper.dims[0], *deeper.dims[2:]))
    return _reordered(result, (0, node.rank - 1, *range(1, node.rank - 1)), result_axes)


def _spelled_out(node: Node) -> Node | None:
    """dot(x, y) -> reduce(x * y), where a few terms make that a map.

    A reader can recompute a map, which suits all pairs of points, and its vectors can cross short rows.
    """
    (lhs, rhs), dims, loops = node.operands, node.dot_dims, iteration(node)
    if dims.lhs_batch or node.array.size < _LARGE_RESULT or not has_core_types(node):
        return None
    is_worth_recomputing = node.array.size >= _DEAR_TO_STORE * max(lhs.array.size, rhs.array.size)
    leaves_lanes_idle = node.dims[-1] * node.dtype.itemsize < 4 * _NOMINAL_LANES
    has_short_rows = 1 < node.dims[-1] <= _SHORT_ROW and leaves_lanes_idle
    if not is_worth_recomputing and not has_short_rows:
        return None
    factors = []
    for x, axes in zip(node.operands, dot_axes(node)):
        ordered = build.transpose(build.convert(x, node.dtype), argsort(axes))
        factors.append(build.broadcast(ordered, loops.sizes, sorted(axes)))
    total = build.reduce(ops.ADD, build.make(ops.MULTIPLY, *factors), 0, loops.reduced)
    return total if is_pointwise(total) else None


def _neutral_start(node: Node) -> Node | None:
    """reduce(x, c) -> c + reduce(x, 0), as partial sums must not each count c."""
    found = plain_ops(node.attrs["to_apply"])
    if not found or len(found) > 1 or is_neutral(found[0], node.operands[1]):
        return None
    (op,), (x, initial) = found, node.operands
    if x.dtype.is_complex:
        return None
    identity = -0.0 if x.dtype.is_float and op is ops.ADD else IDENTITY[op]
    total = node.with_operands([x, build.constant(identity, x.dtype)])
    return build.make(op, build.broadcast(initial, node.dims, ()), total)


_RULES: dict[Op, Rule] = {
    ops.CONVOLUTION: lambda node: _as_depthwise(node) or _in_best_order(node),
    ops.DOT: _spelled_out,
    ops.REDUCE: _neutral_start,
    ops.REDUCE_WINDOW: in_smaller_windows,
}


def canonicalise_contractions(module: Module) -> Module:
    return rewrite_ops(absorb_transposes(module), _RULES, lambda node: _RULES[node.op](node))
