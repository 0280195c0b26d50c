"""Interval arithmetic, written as HLO, so that it can run both while compiling and with the program.

Rounding keeps order, so an exact op on the ends of its operands' ranges bounds its result. Where a float
could be NaN, or nothing is known of it, both its bounds are NaN. A pred's bounds say "surely" and
"perhaps".
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Dims
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node
from hlow.hlo.iteration import VIEWS, iteration
from hlow.passes.simplify.ranges import value_range

FLOATS = (dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64)  # those that have infinities and NaN
_UNDERFLOW = -1000  # Below this, an exponential is zero in every type.


class Bounds(NamedTuple):
    low: Node
    high: Node

    @property
    def magnitude(self) -> Node:
        return build.make(ops.MAXIMUM, build.make(ops.ABS, self.low), build.make(ops.ABS, self.high))

    @property
    def is_zero(self) -> Node:
        return build.compare("EQ", self.magnitude, build.full_like(self.low, 0))

    @property
    def is_finite(self) -> Node:
        return build.make(ops.IS_FINITE, self.magnitude)


def unknown(dtype: DType, dims: Dims) -> Bounds:
    low, high = (math.nan, math.nan) if dtype.is_float else dtype.bounds
    return Bounds(build.full(dims, low, dtype), build.full(dims, high, dtype))


def _hull(*values: Node) -> Bounds:
    least, most = (ops.AND, ops.OR) if values[0].dtype is dtypes.PRED else (ops.MINIMUM, ops.MAXIMUM)
    low = reduce(lambda x, y: build.make(least, x, y), values)
    return Bounds(low, reduce(lambda x, y: build.make(most, x, y), values))


def _only_if(holds: Node, x: Bounds) -> Bounds:
    return Bounds(*(build.select(holds, end, build.full_like(end, math.nan)) for end in x))


def _corners(node: Node, x: Bounds, y: Bounds) -> Bounds:
    return _hull(*(build.make(node.op, a, b) for a in x for b in y))


def bounds_of(node: Node, operands: Sequence[Bounds], dims: Dims) -> Bounds:
    """Bounds on the node's elements, from those on its operands'. Each is an array of these dimensions."""
    op = node.op
    if op in VIEWS:
        return operands[0]
    if op is ops.SELECT:
        (surely, perhaps), x, y = operands
        ends = zip(x, y, _hull(*x, *y))
        return Bounds(*(build.select(surely, a, build.select(perhaps, either, b)) for a, b, either in ends))
    if op in (ops.MAXIMUM, ops.MINIMUM) or (op in (ops.AND, ops.OR) and node.dtype is dtypes.PRED):
        return Bounds(*(build.make(op, a, b) for a, b in zip(*operands)))
    if op is ops.NOT and node.dtype is dtypes.PRED:
        return Bounds(*(build.make(op, end) for end in reversed(operands[0])))
    if op is ops.COMPARE and not node.attrs["total_order"]:
        return _compared(node.attrs["direction"], *operands)
    if op is ops.CONVERT and _keeps_order(node.operands[0], node.dtype):
        return Bounds(*(build.convert(end, node.dtype) for end in _in_range(node.operands[0], operands[0])))
    if node.dtype.is_float:
        return _of_floats(node, operands) or unknown(node.dtype, dims)
    cannot_wrap = op in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY) and value_range(node) != node.dtype.bounds
    if not cannot_wrap:
        return unknown(node.dtype, dims)
    return _corners(node, *map(_in_range, node.operands, operands))


def _in_range(node: Node, x: Bounds) -> Bounds:
    """An op that cannot wrap on an integer's `value_range` could still wrap on looser bounds."""
    if not node.dtype.is_integer:
        return x
    least, most = (build.full_like(x.low, end) for end in value_range(node))
    return Bounds(build.make(ops.MAXIMUM, x.low, least), build.make(ops.MINIMUM, x.high, most))


def _keeps_order(x: Node, dtype: DType) -> bool:
    if dtype.is_float or x.dtype.is_float:
        return dtype.is_float
    low, high = value_range(x)
    return dtype.bounds[0] <= low and high <= dtype.bounds[1]


def _compared(direction: str, x: Bounds, y: Bounds) -> Bounds:
    if direction in ("GT", "GE"):
        return _compared({"GT": "LT", "GE": "LE"}[direction], y, x)
    if direction in ("LT", "LE"):
        holds = build.compare(direction, x.high, y.low)
        fails = build.compare({"LT": "GE", "LE": "GT"}[direction], x.low, y.high)
    else:
        holds = build.compare("EQ", *_hull(*x, *y))
        fails = build.make(ops.OR, build.compare("LT", x.high, y.low), build.compare("GT", x.low, y.high))
        if direction == "NE":
            holds, fails = fails, holds
    return Bounds(holds, build.make(ops.NOT, fails))


def _of_floats(node: Node, operands: Sequence[Bounds]) -> Bounds | None:
    op = node.op
    if not operands or not all(x.low.dtype.is_float for x in operands):
        return None
    x, y = operands[0], operands[-1]

    def number(value: float) -> Node:
        return build.full(x.low.dims, value, node.dtype)

    if op in (ops.ADD, ops.SUBTRACT):
        return _corners(node, x, y)
    if op in (ops.MULTIPLY, ops.DIVIDE):
        # A zero inside a range makes NaN or an infinity that no corner shows.
        is_safe = build.make(ops.AND, x.is_finite, y.is_finite)
        if op is ops.DIVIDE:
            is_safe = build.make(ops.AND, is_safe, _compared("NE", y, Bounds(number(0), number(0))).low)
        return _only_if(is_safe, _corners(node, x, y))
    if op is ops.NEGATE:
        return _hull(*(build.make(op, end) for end in x))
    # The rest are approximate, so their bounds are generous.
    if op is ops.EXPONENTIAL:
        most = build.make(op, build.make(ops.ADD, build.make(ops.MAXIMUM, x.high, number(0)), number(1)))
        vanishes = build.compare("LT", x.high, number(_UNDERFLOW))
        return _hull(number(0), build.select(vanishes, number(0), most))
    if op is ops.LOG:
        return _hull(*(build.make(ops.ADD, build.make(op, end), number(by)) for end, by in zip(x, (-8, 8))))
    if op in (ops.TANH, ops.LOGISTIC):
        return _only_if(x.is_finite, Bounds(number(-2), number(2)))
    if op is ops.DOT:
        depth = math.prod(iteration(node).sizes[node.rank :])
        term = build.make(ops.MULTIPLY, *(build.convert(each.magnitude, node.dtype) for each in operands))
        most = build.make(ops.MULTIPLY, term, number(2 * depth))
        return _only_if(build.make(ops.IS_FINITE, most), Bounds(build.make(ops.NEGATE, most), most))
    return None
