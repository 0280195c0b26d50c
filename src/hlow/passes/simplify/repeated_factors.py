"""Takes a factor that is the same in every term out of a sum of integers, which wrap and so distribute.

A zero point times a matrix of codes is such a sum. As written, it costs a second matmul.
"""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.ir import Node
from hlow.hlo.iteration import CONTRACTIONS
from hlow.hlo.sizes import Size
from hlow.passes.simplify.registry import rewrite
from hlow.passes.widening import has_core_types


def _summed_axes(node: Node) -> list[tuple[int, int]]:
    """The pairs of axes, one of each operand, that a sum runs along whole."""
    if node.op is ops.DOT:
        return list(zip(node.dot_dims.lhs_contracting, node.dot_dims.rhs_contracting))
    is_grouped = node.attrs["feature_group_count"] > 1
    return [] if is_grouped else [(node.conv_dims.input_feature, node.conv_dims.kernel_input)]


def _one_along(x: Node, axis: int) -> list[int]:
    return [1 if d == axis else size for d, size in enumerate(x.dims)]


@rewrite(*CONTRACTIONS)
def sum_before_multiplying(node: Node) -> Node | None:
    """dot(broadcast(z), w) -> dot(z, sum(w)), for integers, along an axis that the broadcast adds"""
    if not node.dtype.is_integer or not has_core_types(node):
        return None
    for axes in _summed_axes(node):
        for side in (0, 1):
            repeated, other = node.operands[side], node.operands[1 - side]
            axis, other_axis = axes[side], axes[1 - side]
            length = repeated.dims[axis]
            is_repeated = repeated.op is ops.BROADCAST and axis not in repeated.attrs["dimensions"]
            if is_repeated and not isinstance(length, Size) and length > 1:
                once = build.broadcast(
                    repeated.operands[0], _one_along(repeated, axis), repeated.attrs["dimensions"]
                )
                sums = build.reduce(ops.ADD, build.convert(other, node.dtype), 0, [other_axis])
                sums = build.reshape(sums, _one_along(other, other_axis))
                return node.with_operands([sums, once] if side else [once, sums])
    return None
