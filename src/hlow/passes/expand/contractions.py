"""Dots and convolutions are brought to real sums of 32 or 64 bits, with no batch groups or reversal.

An operand keeps its type if that widens exactly to the sum's.
"""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Node, Op
from hlow.hlo.rewrite import Rule
from hlow.hlo.shapes import ArrayShape
from hlow.passes.expand.complex_numbers import join, split
from hlow.passes.widening import SUM_TYPES, absorb_conversions, has_core_types, widens_exactly


def _contract(node: Node, lhs: Node, rhs: Node, dtype: DType) -> Node:
    """The same contraction, of other operands, in `dtype`."""
    operands = tuple(x if widens_exactly(x.dtype, dtype) else build.convert(x, dtype) for x in (lhs, rhs))
    return Node(node.op, ArrayShape(dtype, node.dims), operands, node.attrs)


def _working_type(node: Node) -> DType:
    """Floats use the widest type in sight. Integers wrap, so only the result's width matters."""
    floats = [x.dtype.real.bits for x in (node, *node.operands) if x.dtype.real.is_float]
    if floats:
        return dtypes.F64 if max(floats) == 64 else dtypes.F32
    return node.dtype if node.dtype in SUM_TYPES else dtypes.S32


def _in_parts(node: Node, dtype: DType) -> Node:
    def product(x: Term, y: Term) -> Term:
        return Term(_contract(node, x.node, y.node, dtype))

    lhs, rhs = node.operands
    (a, b), (c, d) = split(lhs), split(rhs)
    if not lhs.dtype.is_complex:
        return join(product(a, c), product(a, d))
    if not rhs.dtype.is_complex:
        return join(product(a, c), product(b, c))
    return join(product(a, c) - product(b, d), product(a, d) + product(b, c))


def _retype(node: Node) -> Node | None:
    lhs, rhs = node.operands
    if has_core_types(node):
        return absorb_conversions(node)  # Now, before a small constant's conversion is folded.
    dtype = _working_type(node)
    if lhs.dtype.is_complex or rhs.dtype.is_complex:
        return build.convert(_in_parts(node, dtype), node.dtype)
    if node.dtype is dtypes.PRED:  # any(a and b) is a count above zero
        lhs, rhs = build.convert(lhs, dtypes.PRED), build.convert(rhs, dtypes.PRED)
    return build.convert(_contract(node, lhs, rhs, dtype), node.dtype)


def _reverse_kernel(node: Node) -> Node | None:
    window = node.attrs["window"]
    axes = [axis for axis, along in zip(node.conv_dims.kernel_spatial, window) if along.reversed]
    if not axes:
        return None
    image, kernel = node.operands
    forward = node.with_attrs(window=tuple(along._replace(reversed=False) for along in window))
    return forward.with_operands([image, build.reverse(kernel, sorted(axes))])


def _regroup(node: Node) -> Node | None:
    """Moves the groups from the front of the batch dimension to the front of the features."""
    groups = node.attrs["batch_group_count"]
    if groups == 1:
        return None
    image, kernel = node.operands
    batch, feature = node.conv_dims.input_batch, node.conv_dims.input_feature
    image = build.merge_axes(build.split_axis(image, batch, groups), batch, feature)
    return node.with_attrs(batch_group_count=1, feature_group_count=groups).with_operands([image, kernel])


def _convolution(node: Node) -> Node | None:
    return _reverse_kernel(node) or _regroup(node) or _retype(node)


RULES: dict[Op, Rule] = {ops.DOT: _retype, ops.CONVOLUTION: _convolution}
