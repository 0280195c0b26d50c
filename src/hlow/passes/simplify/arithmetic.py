"""Scalar identities. Those on floats hold for NaN, the infinities and both zeros, so there are few."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes

from hlow.hlo import build, dtypes, ops
from hlow.hlo.combiners import plain_ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node
from hlow.passes.fold import SPLATS, splat_value
from hlow.passes.simplify.elementwise import applied_to
from hlow.passes.simplify.ranges import compare_ranges, value_range
from hlow.passes.simplify.registry import rewrite

_SHIFTS = (ops.SHIFT_LEFT, ops.SHIFT_RIGHT_LOGICAL, ops.SHIFT_RIGHT_ARITHMETIC)
_IEEE = (dtypes.BF16, dtypes.F16, dtypes.F32, dtypes.F64)


def number(node: Node) -> Any:
    """The Python number that fills an integer, pred or IEEE float array, or None."""
    value = splat_value(node)
    if value is None:
        return None
    if node.dtype in _IEEE:
        return float(value)
    return int(value) if _is_whole(node.dtype) else None


def _is_whole(dtype: DType) -> bool:
    return dtype.kind in ("pred", "signed", "unsigned")


def _all_ones(dtype: DType) -> int:
    return -1 if dtype.kind == "signed" else dtype.bounds[1]


def _is_negative(zero: float) -> bool:
    return math.copysign(1, zero) < 0


@rewrite(ops.ADD, ops.SUBTRACT, last=SPLATS)
def add_zero(node: Node) -> Node | None:
    """x + -0 -> x and x - 0 -> x. x + 0 turns -0 into 0, so it goes only where x cannot be -0."""
    x, y = node.operands
    zero = number(y)
    if zero != 0:
        return None
    exact = not node.dtype.is_float or _is_negative(zero) == (node.op is ops.ADD)
    return x if exact or _is_sum_from_zero(x) else None


def _is_sum_from_zero(node: Node) -> bool:
    """A sum is -0 only if every term is."""
    if node.op is ops.RESHAPE or node.op is ops.TRANSPOSE:
        node = node.operands[0]
    if node.op is ops.REDUCE:
        if plain_ops(node.attrs["to_apply"]) != [ops.ADD]:
            return False
    elif node.op is not ops.ADD:
        return False
    term = number(node.operands[1])
    return bool(term == 0 and not _is_negative(term))


@rewrite(ops.ADD, ops.SUBTRACT)
def add_negation(node: Node) -> Node | None:
    """x + -y -> x - y, and x - -y -> x + y"""
    x, y = node.operands
    if node.op is ops.ADD and x.op is ops.NEGATE:
        x, y = y, x
    if y.op is not ops.NEGATE or not (node.dtype.is_integer or node.dtype in _IEEE):
        return None
    return build.make(ops.SUBTRACT if node.op is ops.ADD else ops.ADD, x, y.operands[0])


@rewrite(ops.MULTIPLY, ops.DIVIDE, last=SPLATS)
def multiply_by_one(node: Node) -> Node | None:
    """x * 1 -> x and x / 1 -> x, except on complex numbers, where infinity times 1 has a NaN part."""
    return node.operands[0] if number(node.operands[1]) == 1 else None


@rewrite(ops.DIVIDE, last=SPLATS)
def divide_by_power_of_two(node: Node) -> Node | None:
    """x / 2^k -> x * 2^-k, where 2^-k is a normal number: both round the same real value."""
    x, y = node.operands
    divisor = number(y)
    if divisor is None or not node.dtype.is_float or abs(math.frexp(divisor)[0]) != 0.5:
        return None
    limits = ml_dtypes.finfo(node.dtype.numpy)
    if not float(limits.smallest_normal) <= abs(1 / divisor) <= float(limits.max):
        return None
    return build.make(ops.MULTIPLY, x, build.full_like(x, 1 / divisor))


@rewrite(ops.DIVIDE, ops.REMAINDER, last=SPLATS)
def unsigned_by_power_of_two(node: Node) -> Node | None:
    """x / 2^k -> x >> k, and x % 2^k -> x & (2^k - 1), on unsigned integers"""
    x, y = node.operands
    divisor = number(y) if node.dtype.kind == "unsigned" else None
    if divisor is None or divisor.bit_count() != 1:
        return None
    if node.op is ops.REMAINDER:
        return build.make(ops.AND, x, build.full_like(x, divisor - 1))
    return build.make(ops.SHIFT_RIGHT_LOGICAL, x, build.full_like(x, divisor.bit_length() - 1))


@rewrite(ops.MAXIMUM, ops.MINIMUM, last=SPLATS)
def extreme_bound(node: Node) -> Node | None:
    """max(x, lowest) -> x, and min(x, highest) -> x"""
    x, y = node.operands
    bound = number(y)
    if bound is None:
        return None
    lowest, highest = node.dtype.bounds if node.dtype.is_float else value_range(x)
    return x if (bound <= lowest if node.op is ops.MAXIMUM else bound >= highest) else None


@rewrite(ops.MAXIMUM, ops.MINIMUM, ops.AND, ops.OR, ops.XOR, ops.SUBTRACT)
def equal_operands(node: Node) -> Node | None:
    """max(x, x) -> x and x & x -> x. On integers x - x -> 0 and x ^ x -> 0."""
    x, y = node.operands
    if x is not y:
        return None
    if node.op in (ops.XOR, ops.SUBTRACT):
        return build.full_like(x, 0) if _is_whole(node.dtype) else None
    return x


@rewrite(ops.MULTIPLY, ops.AND, ops.OR, ops.XOR, *_SHIFTS, last=SPLATS)
def integer_zeros_and_ones(node: Node) -> Node | None:
    """x * 0 -> 0, x & 0 -> 0, x & ~0 -> x, x | 0 -> x, x | ~0 -> ~0, x ^ 0 -> x and x << 0 -> x"""
    x, y = node.operands
    value = number(y) if _is_whole(node.dtype) else None
    if value == 0:
        return y if node.op in (ops.MULTIPLY, ops.AND) else x
    if value is not None and value == _all_ones(node.dtype) and node.op in (ops.AND, ops.OR):
        return x if node.op is ops.AND else y
    return None


@rewrite(ops.ADD, ops.MULTIPLY, first=(ops.ADD, ops.MULTIPLY), last=SPLATS)
def gather_integer_constants(node: Node) -> Node | None:
    """(x + a) + b -> x + (a + b) on integers, which wrap around. Likewise for products."""
    inner, b = node.operands
    if inner.op is not node.op or not node.dtype.is_integer or number(b) is None:
        return None
    x, a = inner.operands
    return None if number(a) is None else build.make(node.op, x, build.make(node.op, a, b))


@rewrite(ops.SHIFT_RIGHT_LOGICAL, last=SPLATS)
def shift_out_every_bit(node: Node) -> Node | None:
    """x >> k -> 0, where 0 <= x < 2^k"""
    x, y = node.operands
    count = number(y)
    if count is None or count < 0:
        return None
    low, high = value_range(x)
    return build.full_like(x, 0) if low >= 0 and high.bit_length() <= count else None


@rewrite(ops.NEGATE, ops.NOT, first=(ops.NEGATE, ops.NOT))
def double_negation(node: Node) -> Node | None:
    """-(-x) -> x, and ~(~x) -> x"""
    (x,) = node.operands
    return x.operands[0] if x.op is node.op and node.dtype is not dtypes.F8E8M0FNU else None


@rewrite(ops.COMPARE)
def decide_comparison(node: Node) -> Node | None:
    """An integer comparison -> its answer, where the operands are the same or their ranges do not meet."""
    x, y = node.operands
    if not _is_whole(x.dtype):
        return None
    ranges = ((0, 0), (0, 0)) if x is y else (value_range(x), value_range(y))
    answer = compare_ranges(node.attrs["direction"], *ranges)
    return None if answer is None else build.full_like(node, answer)


@rewrite(ops.COMPARE, last=SPLATS)
def compare_with_truth(node: Node) -> Node | None:
    """p != false -> p, p == false -> ~p, and likewise for true"""
    (p, truth), direction = node.operands, node.attrs["direction"]
    if p.dtype is not dtypes.PRED or number(truth) is None or direction not in ("EQ", "NE"):
        return None
    return p if bool(number(truth)) == (direction == "EQ") else build.make(ops.NOT, p)


@rewrite(ops.SELECT)
def decide_select(node: Node) -> Node | None:
    """select(true, x, y) -> x, select(p, x, x) -> x, and select(~p, x, y) -> select(p, y, x)"""
    condition, x, y = node.operands
    known = number(condition)
    if known is not None or x is y:
        return x if known else y
    if condition.op is ops.NOT:
        return build.select(condition.operands[0], y, x)
    if node.dtype is dtypes.PRED and (number(x), number(y)) == (1, 0):
        return condition
    return None


@rewrite(ops.CONVERT, ops.BITCAST_CONVERT)
def convert_and_back(node: Node) -> Node | None:
    """A conversion to the same type, or to one that holds every value and back -> x"""
    (middle,) = node.operands
    if middle.shape == node.shape:
        return middle
    if middle.op is not node.op or middle.operands[0].shape != node.shape:
        return None
    narrow, wide = node.dtype, middle.dtype
    if node.op is ops.BITCAST_CONVERT:
        exact = narrow.bits == wide.bits
    elif narrow.is_float:
        exact = wide in (dtypes.F32, dtypes.F64) and wide.bits > narrow.bits
    else:
        exact = _is_whole(narrow) and wide.is_integer and wide.bits >= narrow.bits
    return middle.operands[0] if exact else None


@rewrite(ops.CONVERT)
def narrow_index_arithmetic(node: Node) -> Node | None:
    """truncate(x + y) -> truncate(x) + truncate(y) on arithmetic of iotas, and convert(iota) -> iota"""
    (x,) = node.operands
    if not (node.dtype.is_integer and x.dtype.is_integer):
        return None
    if x.op is ops.IOTA:
        axis = x.attrs["dimension"]
        fits = x.dims[axis] - 1 <= min(x.dtype.bounds[1], node.dtype.bounds[1])
        return build.iota(x.dims, axis, node.dtype) if fits else None
    if x.op not in (ops.ADD, ops.MULTIPLY) or not 8 <= node.dtype.bits < x.dtype.bits:
        return None
    if not all(operand.op in (ops.IOTA, ops.BROADCAST) for operand in x.operands):
        return None
    return build.make(x.op, *(applied_to(node, [operand]) for operand in x.operands))


@rewrite(ops.REAL, ops.IMAG)
def part_of_complex(node: Node) -> Node | None:
    """real(complex(x, y)) -> x and imag(complex(x, y)) -> y. A real number is its own real part."""
    (z,) = node.operands
    if z.op is ops.COMPLEX:
        return z.operands[node.op is ops.IMAG]
    return z if node.op is ops.REAL and z.dtype.is_float else None
