"""Elementwise formulas written with Python's operators. A plain number takes the other operand's shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node, Op
from hlow.hlo.sizes import greatest


def _arithmetic(op: Op, reflected: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda x, y: apply(op, y, x) if reflected else apply(op, x, y)


def _comparison(direction: str) -> Callable[[Term, Term | float], Term]:
    return lambda x, y: Term(build.compare(direction, x.node, x.like(y).node))


class Term:
    """A node in a formula. `==` keeps its Python meaning: use `equals` and `differs`."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __radd__ = _arithmetic(ops.ADD), _arithmetic(ops.ADD, True)
    __sub__, __rsub__ = _arithmetic(ops.SUBTRACT), _arithmetic(ops.SUBTRACT, True)
    __mul__, __rmul__ = _arithmetic(ops.MULTIPLY), _arithmetic(ops.MULTIPLY, True)
    __truediv__, __rtruediv__ = _arithmetic(ops.DIVIDE), _arithmetic(ops.DIVIDE, True)
    __mod__ = _arithmetic(ops.REMAINDER)
    __and__, __or__, __xor__ = _arithmetic(ops.AND), _arithmetic(ops.OR), _arithmetic(ops.XOR)
    __lshift__, __rshift__ = _arithmetic(ops.SHIFT_LEFT), _arithmetic(ops.SHIFT_RIGHT_LOGICAL)
    __lt__, __le__ = _comparison("LT"), _comparison("LE")
    __gt__, __ge__ = _comparison("GT"), _comparison("GE")
    equals, differs = _comparison("EQ"), _comparison("NE")

    def __neg__(self) -> Term:
        return apply(ops.NEGATE, self)

    def __abs__(self) -> Term:
        return apply(ops.ABS, self)

    def __invert__(self) -> Term:
        return apply(ops.NOT, self)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self.node.dims

    @property
    def limits(self) -> np.finfo:
        return np.finfo(self.dtype.numpy)

    def like(self, value: Term | float) -> Term:
        return value if isinstance(value, Term) else Term(build.full_like(self.node, value))

    def to(self, dtype: DType) -> Term:
        return Term(build.convert(self.node, dtype))

    def viewed_as(self, dtype: DType) -> Term:
        return Term(build.bitcast_convert(self.node, dtype))

    def reshaped(self, dims: Iterable[int]) -> Term:
        return Term(build.reshape(self.node, dims))

    def sliced(self, axis: int, start: int, limit: int) -> Term:
        return Term(build.slice_along(self.node, axis % self.node.rank, start, limit))

    def at(self, axis: int, index: int) -> Term:
        """The slice at one index, without its axis."""
        axis %= self.node.rank
        return self.sliced(axis, index, index + 1).reshaped(self.dims[:axis] + self.dims[axis + 1 :])

    def repeated(self, axis: int, count: int) -> Term:
        """Copies along a new axis, which has this number in the result."""
        axis %= self.node.rank + 1
        dims = (*self.dims[:axis], count, *self.dims[axis:])
        return Term(build.broadcast(self.node, dims, (d for d in range(len(dims)) if d != axis)))

    def filling(self, dims: Iterable[int]) -> Term:
        """A scalar, broadcast."""
        return Term(build.broadcast(self.node, tuple(dims), ()))


def apply(op: Op, *operands: Term | float) -> Term:
    model = next(operand for operand in operands if isinstance(operand, Term))
    return Term(build.make(op, *[model.like(operand).node for operand in operands]))


def where(condition: Term, if_true: Term | float, if_false: Term | float) -> Term:
    model = if_true if isinstance(if_true, Term) else if_false
    assert isinstance(model, Term), "one choice must give the type"
    return Term(build.select(condition.node, model.like(if_true).node, model.like(if_false).node))


def counting_type(count: int) -> DType:
    return dtypes.S32 if greatest(count) < 2**31 else dtypes.S64


def iota(dims: tuple[int, ...], axis: int, dtype: DType) -> Term:
    return Term(build.iota(dims, axis % len(dims), dtype))


def linear_index(dims: tuple[int, ...], axes: Iterable[int], dtype: DType) -> Term:
    """Each element's row-major position among `axes`."""
    index = None
    for axis in axes:
        along = iota(dims, axis, dtype)
        index = along if index is None else index * dims[axis] + along
    return index or Term(build.full(dims, 0, dtype))


def concatenate(parts: Iterable[Term], axis: int) -> Term:
    nodes = [part.node for part in parts]
    axis %= nodes[0].rank
    return Term(build.concatenate([node for node in nodes if node.dims[axis] != 0] or nodes[:1], axis))


def stack(parts: Iterable[Term], axis: int) -> Term:
    return concatenate((part.repeated(axis, 1) for part in parts), axis)


def copy_sign(magnitude: Term | float, sign: Term) -> Term:
    """A magnitude that is not negative, given the sign bit of `sign`."""
    magnitude = sign.like(magnitude)
    return where(sign.viewed_as(dtypes.signed(sign.dtype.bits)) < 0, -magnitude, magnitude)


def widened(dtype: DType) -> DType:
    """The type to compute in, so that a result of several steps rounds once."""
    return dtypes.F32 if dtype.is_narrow_float else dtype
