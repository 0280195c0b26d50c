"""Slices, pads, reversals and concatenations, whose real elements lie where the sizes say."""

from __future__ import annotations

from hlow.hlo import build, custom_calls, ops, sizes
from hlow.hlo.attributes import Padding
from hlow.hlo.dtypes import S64
from hlow.hlo.formulas.expression import Term, apply
from hlow.hlo.ir import Node
from hlow.hlo.sizes import Size, greatest
from hlow.passes.padding.padder import Padder, bounds, varying_axes


def size(p: Padder, node: Node) -> Node:
    return p.size(node.attrs["size"], node.dtype)


def set_dimension_size(p: Padder, node: Node, x: Node, count: Node) -> Node:
    if (symbol := sizes.as_symbol(node.dims[node.attrs["dimension"]])) and symbol not in p.symbols:
        wanted = Term(count).to(S64)
        allowed = apply(ops.CLAMP, symbol.low, wanted, symbol.high)
        complaint = f"the size {symbol.name} must be from {symbol.low} to {symbol.high}"
        p.kept(custom_calls.check(allowed.equals(wanted).node, complaint))
        p.symbols[symbol] = allowed.node
    return x


def slice_(p: Padder, node: Node, x: Node) -> Node:
    starts, strides, zero = node.attrs["starts"], node.attrs["strides"], build.constant(0, x.dtype)
    if varying_axes(strides):
        raise sizes.NeedsFixedSize("so does its stride")
    whole = node.operands[0].dims
    takes_a_fixed_part = set(varying_axes(whole)) - set(varying_axes(node.dims))
    if varying_axes(starts) or takes_a_fixed_part:
        x = p.marked(x, whole)
    for axis, (start, stride, length) in enumerate(zip(starts, strides, bounds(node.dims))):
        x = p.window(x, axis, start, max((length - 1) * stride + 1, 0), zero)
    return build.slice_(x, [0] * x.rank, x.dims, strides)


def pad(p: Padder, node: Node, x: Node, fill: Node) -> Node:
    padding, dims = node.attrs["padding"], node.operands[0].dims
    moves = [
        axis for axis, each in enumerate(padding) if varying_axes((*each, dims[axis])) and each != Padding()
    ]
    if any(isinstance(each.interior, Size) for each in padding):
        raise sizes.NeedsFixedSize("so does the gap between its elements")
    fixed = [Padding(interior=each.interior) if axis in moves else each for axis, each in enumerate(padding)]
    x = build.pad(p.marked(x, dims) if moves else x, fill, fixed)
    for axis in moves:
        if greatest(padding[axis].high) > 0:
            x = p.masked(x, axis, fixed[axis].apply(dims[axis]), fill)
        x = p.window(x, axis, -padding[axis].low, greatest(node.dims[axis]), fill)
    return x


def reverse(p: Padder, node: Node, x: Node) -> Node:
    axes = [axis for axis in node.attrs["dimensions"] if isinstance(node.dims[axis], Size)]
    x = p.same(node, p.marked(x, node.dims) if axes else x)
    for axis in axes:
        x = p.window(x, axis, x.dims[axis] - node.dims[axis], x.dims[axis], build.constant(0, x.dtype))
    return x


def concatenate(p: Padder, node: Node, *parts: Node) -> Node:
    """Each part is written over the padding of those before it."""
    axis = node.attrs["dimension"]
    lengths = [operand.dims[axis] for operand in node.operands]
    first = min(varying_axes(lengths), default=len(parts)) + 1
    joined = build.concatenate(parts[:first], axis)
    if first >= len(parts):
        return joined
    room = [sum(bounds(lengths)) if d == axis else size for d, size in enumerate(joined.dims)]
    so_far = [sum(lengths[:first]) if d == axis else size for d, size in enumerate(node.dims)]
    joined = p.marked(p.resized(p.marked(joined, so_far), room), so_far)
    for n in range(first, len(parts)):
        starts = [p.size(sum(lengths[:n]) if d == axis else 0) for d in range(node.rank)]
        part = p.marked(parts[n], node.operands[n].dims)
        joined = build.make(ops.DYNAMIC_UPDATE_SLICE, joined, part, *starts)
    return joined


def rng(p: Padder, node: Node, *limits: Node) -> Node:
    """A number depends on its element's row-major position, so it is drawn where no padding moves that."""
    flat = Node(node.op, build.reshape(node, [node.array.size]).shape, node.operands, node.attrs)
    p.bind(flat, p.same(flat, *limits))
    return p.value(build.reshape(flat, node.dims))
