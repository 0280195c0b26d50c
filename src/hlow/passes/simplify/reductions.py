"""Reductions and dots take transposes and broadcasts into their dimension numbers."""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.attributes import Dims, DotDims
from hlow.hlo.combiners import IDENTITY, plain_ops
from hlow.hlo.ir import Node
from hlow.hlo.iteration import dot_axes
from hlow.hlo.shapes import argsort
from hlow.passes.scalar_functions import map_over
from hlow.passes.simplify.registry import rewrite
from hlow.passes.simplify.views import SPREADS, as_spread, restrict, spread_axes
from hlow.passes.widening import absorb_conversions, is_mixed

rewrite(ops.DOT, ops.CONVOLUTION)(absorb_conversions)


def _reduce_like(node: Node, x: Node, axes: list[int]) -> Node:
    return build.make(
        ops.REDUCE, x, node.operands[1], dimensions=tuple(axes), to_apply=node.attrs["to_apply"]
    )


@rewrite(ops.REDUCE)
def reduce_one_element(node: Node) -> Node | None:
    """reduce(x, initial) over dimensions of size 1 -> combine(initial, x)"""
    count = len(node.operands) // 2
    inputs, initials = node.operands[:count], node.operands[count:]
    axes = node.attrs["dimensions"]
    if any(inputs[0].dims[axis] != 1 for axis in axes):
        return None
    dims = [size for axis, size in enumerate(inputs[0].dims) if axis not in axes]
    arguments = [build.broadcast(x, dims, ()) for x in initials] + [build.reshape(x, dims) for x in inputs]
    results = map_over(node.attrs["to_apply"], arguments)
    return build.one_or_tuple(results) if results else None


@rewrite(ops.REDUCE, first=[ops.TRANSPOSE])
def reduce_of_transpose(node: Node) -> Node | None:
    """reduce(transpose(x)) -> transpose(reduce(x))"""
    x, axes = node.operands[0], sorted(node.attrs["dimensions"])
    if node.is_tuple:
        return None
    permutation = x.attrs["dimensions"]
    reduced = [permutation[axis] for axis in axes]
    reducer = node.attrs["to_apply"]
    if reduced != sorted(reduced) and not (
        ops.COMMUTATIVE in reducer.root.op.traits and len(reducer.nodes) == 3
    ):
        return None
    kept = [source for source in permutation if source not in reduced]
    return build.transpose(_reduce_like(node, x.operands[0], sorted(reduced)), argsort(argsort(kept)))


@rewrite(ops.REDUCE, first=SPREADS)
def reduce_of_broadcast(node: Node) -> Node | None:
    """reduce(broadcast(x)) -> broadcast(reduce(x)), along the axes that it keeps and those of size 1"""
    x, reduced = node.operands[0], node.attrs["dimensions"]
    spread = None if node.is_tuple else as_spread(x)
    if spread is None:
        return None
    axes = [a for a, size in enumerate(x.dims) if a in spread.axes or (a in reduced and size != 1)]
    if len(axes) == x.rank:
        return None
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    inner = [place for place, axis in enumerate(axes) if axis in reduced]
    result = _reduce_like(node, restrict(spread, x.dims, axes), inner)
    return build.broadcast(result, node.dims, [place for place, axis in enumerate(kept) if axis in axes])


@rewrite(ops.REDUCE, first=[ops.BROADCAST])
def extreme_of_one_value(node: Node) -> Node | None:
    """reduce(broadcast(c), initial) -> op(initial, c), where op(c, c) is c"""
    x, found = node.operands[0], None if node.is_tuple else plain_ops(node.attrs["to_apply"])
    if not found or found[0] in IDENTITY or x.operands[0].rank:
        return None
    return build.broadcast(build.make(found[0], node.operands[1], x.operands[0]), node.dims, ())


def _renumbered(dims: DotDims, side: int, numbers: dict[int, int]) -> DotDims:
    """The dimension numbers once each axis of operand `side` has moved to its new number."""
    fields: list[Dims] = list(dims)
    for field in side, side + 2:
        fields[field] = tuple(numbers[axis] for axis in fields[field])
    return DotDims(*fields)


def _free_axes(node: Node, side: int) -> tuple[Dims, int]:
    """An operand's free axes, and where in the result they begin."""
    dims = node.dot_dims
    if side == 0:
        return dims.lhs_free(node.operands[0].rank), len(dims.lhs_batch)
    free = dims.rhs_free(node.operands[1].rank)
    return free, node.rank - len(free)


def _dot_with(node: Node, side: int, operand: Node, numbers: dict[int, int]) -> Node:
    lhs, rhs = (node.operands[0], operand) if side else (operand, node.operands[1])
    return build.contraction_like(node, lhs, rhs, dims=_renumbered(node.dot_dims, side, numbers))


@rewrite(ops.DOT)
def dot_of_one_term(node: Node) -> Node | None:
    """A dot that contracts a single element -> broadcast(x) * broadcast(y) + 0, as its sum starts from 0"""
    dims = node.dot_dims
    if any(node.operands[0].dims[axis] != 1 for axis in dims.lhs_contracting):
        return None
    has_one_type = all(x.dtype is node.dtype for x in node.operands)
    if node.dtype.is_complex or node.dtype.is_narrow_float or not (has_one_type or is_mixed(node)):
        return None
    factors = []
    for x, axes in zip(node.operands, dot_axes(node)):
        kept = {axis: size for axis, size in zip(axes, x.dims) if axis < node.rank}
        source = build.reshape(build.convert(x, node.dtype), kept.values())
        factors.append(build.broadcast(source, node.dims, kept))
    return build.make(ops.ADD, build.make(ops.MULTIPLY, *factors), build.full_like(node, 0))


@rewrite(ops.DOT)
def dot_of_transpose(node: Node) -> Node | None:
    """dot(transpose(x), y) -> dot(x, y), with a transpose after it if free axes swap and that moves less"""
    for side, x in enumerate(node.operands):
        if x.op is not ops.TRANSPOSE:
            continue
        permutation, (free, first) = x.attrs["dimensions"], _free_axes(node, side)
        order = argsort(argsort([permutation[axis] for axis in free]))
        if order != tuple(range(len(free))) and node.array.size > x.array.size:
            continue
        result = _dot_with(node, side, x.operands[0], dict(enumerate(permutation)))
        axes = list(range(node.rank))
        axes[first : first + len(free)] = [first + place for place in order]
        return build.transpose(result, axes)
    return None


@rewrite(ops.DOT)
def dot_of_broadcast(node: Node) -> Node | None:
    """dot(broadcast(x), y) -> broadcast(dot(x, y)), along the free axes on which x repeats"""
    for side, x in enumerate(node.operands):
        varying = spread_axes(x)
        if varying is None:
            continue
        free, first = _free_axes(node, side)
        repeated = {axis: first + place for place, axis in enumerate(free) if axis not in varying}
        if repeated and (spread := as_spread(x)):
            axes = [axis for axis in range(x.rank) if axis not in repeated]
            numbers = {axis: place for place, axis in enumerate(axes)}
            result = _dot_with(node, side, restrict(spread, x.dims, axes), numbers)
            return build.broadcast(
                result, node.dims, [a for a in range(node.rank) if a not in repeated.values()]
            )
    return None
