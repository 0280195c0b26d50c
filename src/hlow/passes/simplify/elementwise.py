"""Move views after elementwise ops, where they meet other views and merge or cancel."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import build, ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, argsort
from hlow.passes.simplify.registry import rewrite
from hlow.passes.simplify.views import SPREADS, as_spread, reshaped_spread, restrict, spread_axes

_TRANSPOSABLE = (ops.TRANSPOSE, ops.BROADCAST, ops.IOTA)
_RESHAPABLE = (ops.RESHAPE, ops.BROADCAST)


def applied_to(node: Node, operands: Sequence[Node]) -> Node:
    """The elementwise op of `node` on operands of another size."""
    shape = ArrayShape(node.dtype, operands[0].dims)
    return Node(node.op, shape, tuple(operands), node.attrs, node.name, node.metadata)


@rewrite(*ops.MAYBE_ELEMENTWISE, first=SPREADS, last=SPREADS)
def broadcast_last(node: Node) -> Node | None:
    """op(broadcast(x), broadcast(y)) -> broadcast(op(x, y)), along the axes that all operands repeat on."""
    varying: set[int] = set()
    for operand in node.operands:
        own = spread_axes(operand)
        if own is None:
            return None
        varying.update(own)
    if len(varying) == node.rank or not ops.is_elementwise(node):
        return None
    axes = sorted(varying)
    operands = [restrict(spread, node.dims, axes) for spread in map(as_spread, node.operands) if spread]
    if len(operands) < len(node.operands):
        return None
    return build.broadcast(applied_to(node, operands), node.dims, axes)


@rewrite(*ops.MAYBE_ELEMENTWISE, first=_TRANSPOSABLE, last=_TRANSPOSABLE)
def transpose_last(node: Node) -> Node | None:
    """op(transpose(x), transpose(y), broadcast(z)) -> transpose(op(x, y, broadcast(z)))"""
    permutation = None
    for operand in node.operands:
        if operand.op is ops.TRANSPOSE and permutation in (None, operand.attrs["dimensions"]):
            permutation = operand.attrs["dimensions"]
        elif operand.op is not ops.BROADCAST and operand.op is not ops.IOTA:
            return None
    if permutation is None or not ops.is_elementwise(node):
        return None
    for operand in node.operands:
        if operand.op is ops.BROADCAST:
            source, axes = operand.operands[0], operand.attrs["dimensions"]
            order = argsort([permutation[axis] for axis in axes])
            if order != tuple(range(len(axes))) and not _undoes(order, source):
                return None
    inverse = argsort(permutation)
    return build.transpose(
        applied_to(node, [build.transpose(x, inverse) for x in node.operands]), permutation
    )


def _undoes(permutation: Sequence[int], node: Node) -> bool:
    return node.op is ops.TRANSPOSE and argsort(permutation) == node.attrs["dimensions"]


@rewrite(*ops.MAYBE_ELEMENTWISE, first=_RESHAPABLE, last=_RESHAPABLE)
def reshape_last(node: Node) -> Node | None:
    """op(reshape(x), reshape(y), broadcast(z)) -> reshape(op(x, y, broadcast(z)))"""
    dims = None
    for operand in node.operands:
        if operand.op is ops.RESHAPE and dims in (None, operand.operands[0].dims):
            dims = operand.operands[0].dims
        elif operand.op is not ops.BROADCAST:
            return None
    if dims is None or dims.count(1) > node.dims.count(1) or not ops.is_elementwise(node):
        return None
    operands = []
    for operand in node.operands:
        before = operand.operands[0] if operand.op is ops.RESHAPE else reshaped_spread(operand, dims)
        if before is None:
            return None
        operands.append(before)
    return build.reshape(applied_to(node, operands), node.dims)
