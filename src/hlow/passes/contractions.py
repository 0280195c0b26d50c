"""Puts contractions and reductions in the form that runs fastest, and that code generation expects."""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.attributes import ConvDims, Padding
from hlow.hlo.combiners import IDENTITY, is_neutral, plain_ops
from hlow.hlo.ir import Module, Node, Op
from hlow.hlo.iteration import is_pointwise, iteration
from hlow.hlo.rewrite import Rule, rewrite_module
from hlow.passes.dilated_inputs import in_phases
from hlow.passes.dot_transposes import absorb_transposes
from hlow.passes.simplify.views import argsort
from hlow.passes.windows import in_smaller_windows

_LARGE_RESULT = 1 << 12


def _padded(x: Node, edges: list[Padding]) -> Node:
    """Narrow integers are padded before they are widened, so that their products can still be paired."""
    source = x.operands[0].dtype if x.op is ops.CONVERT else x.dtype
    if source.is_integer and x.dtype.is_integer and source.bits < x.dtype.bits:
        return build.convert(_padded(x.operands[0], edges), x.dtype)
    return build.pad(x, build.constant(0, x.dtype), edges)


def _channels_last(node: Node) -> Node | None:
    """Vectors run along the output features, and padding is explicit, so the inner loops test no bounds."""
    image, kernel = node.operands
    dims, windows = node.attrs["dims"], node.attrs["window"]
    last = node.rank - 1
    spatial = tuple(range(1, last))
    wanted = ConvDims(0, last, spatial, last - 1, last, tuple(range(last - 1)), 0, last, spatial)
    if dims == wanted and not any(any(window.padding) for window in windows):
        return None
    image = build.transpose(image, (dims.input_batch, *dims.input_spatial, dims.input_feature))
    kernel = build.transpose(kernel, (*dims.kernel_spatial, dims.kernel_input, dims.kernel_output))
    result = in_phases(build.make(ops.CONVOLUTION, image, kernel, **{**node.attrs, "dims": wanted}))
    if result is None:
        edges = [Padding(), *(window.padding for window in windows), Padding()]
        image = _padded(image, edges)
        unpadded = tuple(window._replace(low=0, high=0, base_dilation=1) for window in windows)
        result = build.make(
            ops.CONVOLUTION, image, kernel, **{**node.attrs, "dims": wanted, "window": unpadded}
        )
    return build.transpose(result, argsort((dims.output_batch, *dims.output_spatial, dims.output_feature)))


def _spelled_out(node: Node) -> Node | None:
    """dot(x, y) -> reduce(x * y), where a few terms make that a map.

    A reader can recompute a map, which suits all pairs of points, and a map can interleave three components.
    """
    (lhs, rhs), dims, loops = node.operands, node.attrs["dims"], iteration(node)
    if dims.lhs_batch or node.array.size < _LARGE_RESULT or not lhs.dtype is rhs.dtype is node.dtype:
        return None
    if node.dims[-1] != 3 and node.array.size < 8 * max(lhs.array.size, rhs.array.size):
        return None
    left, right = dims.lhs_free(lhs.rank), dims.rhs_free(rhs.rank)
    factors = []
    for x, order, first in (
        (lhs, left + dims.lhs_contracting, 0),
        (rhs, right + dims.rhs_contracting, len(left)),
    ):
        free = range(first, first + x.rank - len(loops.reduced))
        factors.append(build.broadcast(build.transpose(x, order), loops.sizes, [*free, *loops.reduced]))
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
    ops.CONVOLUTION: _channels_last,
    ops.DOT: _spelled_out,
    ops.REDUCE: _neutral_start,
    ops.REDUCE_WINDOW: in_smaller_windows,
}


def canonicalise_contractions(module: Module) -> Module:
    return rewrite_module(
        absorb_transposes(module), lambda node: (rule := _RULES.get(node.op)) and rule(node)
    )
