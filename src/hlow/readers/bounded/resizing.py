"""Gives an array other dimensions, keeping each element at its index.

A program at its bounds makes an array of the bound's size and then cuts it. Where that array is cheap, it is
made again at the size that is wanted, so that the work follows the size. An array that grows gets back what
was cut from it, as on XLA, and zeros after that.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import build, ops, sizes
from hlow.hlo.attributes import Dims, Padding
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Size

_DEEPEST_REMAKING = 12  # ops; it bounds the recursion, and the work that is done twice


def resized(x: Node, dims: Sequence[int]) -> Node:
    return _Resizer().resized(x, tuple(dims), _DEEPEST_REMAKING)


def resized_along(x: Node, axis: int, size: int) -> Node:
    return resized(x, (*x.dims[:axis], size, *x.dims[axis + 1 :]))


def strided(x: Node, starts: Dims, strides: Dims, dims: Dims) -> Node:
    """A slice that may reach past the end."""
    return _Resizer().strided(x, starts, strides, dims, _DEEPEST_REMAKING)


class _Resizer:
    def __init__(self) -> None:
        self._made: dict[tuple[Node, Dims], Node] = {}

    def resized(self, x: Node, dims: Dims, depth: int) -> Node:
        if x.dims == dims:
            return x
        if (x, dims) not in self._made:
            self._made[x, dims] = (self._remade(x, dims, depth - 1) if depth else None) or _cut(x, dims)
        return self._made[x, dims]

    def strided(self, x: Node, starts: Dims, strides: Dims, dims: Dims, depth: int) -> Node:
        limits, extent = [], []
        for start, stride, size, available in zip(starts, strides, dims, x.dims):
            limit = start + size * stride
            if isinstance(limit, Size) or (start, stride) == (0, 1):
                extent.append(limit)
            else:
                limit = max(limit - stride + 1, start)  # The last step need not be whole.
                extent.append(sizes.maximum(available, limit))
            limits.append(limit)
        return build.slice_(self.resized(x, tuple(extent), depth), starts, limits, strides)

    def _remade(self, x: Node, dims: Dims, depth: int) -> Node | None:
        attrs, shape = x.attrs, ArrayShape(x.dtype, dims)
        if x.op is ops.IOTA:
            return build.iota(dims, attrs["dimension"], x.dtype)
        if x.op is ops.BROADCAST:
            operand = self.resized(x.operands[0], tuple(dims[axis] for axis in attrs["dimensions"]), depth)
            return build.broadcast(operand, dims, attrs["dimensions"])
        if ops.is_elementwise(x):
            return Node(x.op, shape, tuple(self.resized(each, dims, depth) for each in x.operands), attrs)
        if x.op is ops.SET_DIMENSION_SIZE:
            return self.resized(x.operands[0], dims, depth)
        if x.op is ops.SLICE:
            return self.strided(x.operands[0], attrs["starts"], attrs["strides"], dims, depth)
        if x.op is ops.PAD and _only_grows(x):
            return self.resized(x.operands[0], dims, depth)
        if x.op is ops.RESHAPE and (source := _across_ones(x, dims)) is not None:
            return build.reshape(self.resized(x.operands[0], source, depth), dims)
        return None


def _cut(x: Node, dims: Dims) -> Node:
    if all(sizes.least(old - new) >= 0 for old, new in zip(x.dims, dims)):
        return build.slice_(x, [0] * x.rank, dims)
    return build.pad(x, build.constant(0, x.dtype), [Padding(0, new - old) for old, new in zip(x.dims, dims)])


def _only_grows(pad: Node) -> bool:
    """Whether it is what `_cut` would make."""
    fill = pad.operands[1]
    is_zero = fill.op is ops.CONSTANT and fill.attrs["value"] is not None and not any(fill.value.tobytes())
    is_cut = any(sizes.least(each.high) < 0 for each in pad.attrs["padding"])
    return is_zero and not is_cut and all(each.low == each.interior == 0 for each in pad.attrs["padding"])


def _across_ones(reshape: Node, dims: Dims) -> Dims | None:
    """The operand's new dimensions, if the reshape only adds and drops ones that stay as they are."""
    before = reshape.operands[0].dims
    if [size for size in before if size != 1] != [size for size in reshape.dims if size != 1]:
        return None
    if any(old == 1 and new != 1 for old, new in zip(reshape.dims, dims)):
        return None
    changed = iter([new for old, new in zip(reshape.dims, dims) if old != 1])
    return tuple(1 if size == 1 else next(changed) for size in before)
