"""Finds the integers behind a factor, by what it computes: factor = codes * scale + offset."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Node, Op
from hlow.hlo.shapes import ArrayShape
from hlow.passes.fold import splat_value
from hlow.passes.simplify.ranges import Range, value_range

_DEPTH = 10  # of ops that are looked through; this bounds the search
_MOVES = (ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.DYNAMIC_SLICE)


class Dequantisation(NamedTuple):
    """All three have the factor's dimensions. The codes have at most 8 bits, and the others are f32."""

    codes: Node
    scale: Node | None = None
    offset: Node | None = None

    def run(self, axis: int) -> int:
        """How many neighbours along this axis share a scale and an offset."""
        return math.gcd(self.codes.dims[axis], *(_run(x, axis, 2 * _DEPTH) for x in self[1:] if x))


def _run(x: Node, axis: int, depth: int) -> int:
    """The length of equal runs into which the axis is known to divide."""
    if not depth or x.dims[axis] == 1:
        return 1
    if x.op is ops.BROADCAST:
        axes = x.attrs["dimensions"]
        return _run(x.operands[0], axes.index(axis), depth - 1) if axis in axes else x.dims[axis]
    if x.op is ops.TRANSPOSE:
        return _run(x.operands[0], x.attrs["dimensions"][axis], depth - 1)
    if x.op is ops.RESHAPE:
        return _reshaped_run(x, axis, depth - 1)
    if x.op in (ops.SLICE, ops.DYNAMIC_SLICE):
        run = _run(x.operands[0], axis, depth - 1)
        if run == x.operands[0].dims[axis]:
            return x.dims[axis]
        if x.op is ops.SLICE and x.attrs["strides"][axis] == 1:
            return math.gcd(run, x.attrs["starts"][axis], x.dims[axis])
        return run if x.dims[axis] == x.operands[0].dims[axis] else 1
    if x.op is ops.CONCATENATE or ops.is_elementwise(x):
        run = x.dims[axis]
        for operand in x.operands:
            if run > 1 and operand.rank:
                run = math.gcd(run, _run(operand, axis, depth - 1))
        return run
    return 1


def _reshaped_run(x: Node, axis: int, depth: int) -> int:
    """Goes outwards through the source's axes, from the one that a step along this axis lands in."""
    (source,), step = x.operands, math.prod(x.dims[axis + 1 :])
    span = 1  # in elements of memory
    for inner in reversed(range(source.rank)):
        size = source.dims[inner]
        if span * size <= step:
            span *= size
            continue
        if span < step and step % span:
            return 1
        run = _run(source, inner, depth)
        span *= run
        if run < size:
            break
    return math.gcd(x.dims[axis], span // step) if span % step == 0 else 1


def _bounds(x: Node, depth: int = _DEPTH) -> Range:
    """`value_range`, with the masks and shifts that unpack codes."""
    if not depth:
        return x.dtype.bounds
    known = {operand: _bounds(operand, depth - 1) for operand in x.operands if operand.dtype.is_integer}
    if x.op is ops.AND and (masks := [high for low, high in known.values() if low >= 0]):
        return 0, min(masks)
    if x.op is ops.CONCATENATE:
        return min(low for low, _ in known.values()), max(high for _, high in known.values())
    if x.op in (ops.SHIFT_RIGHT_LOGICAL, ops.SHIFT_RIGHT_ARITHMETIC):
        (low, high), bits = known[x.operands[0]], splat_value(x.operands[1])
        if bits is not None and 0 < int(bits) < x.dtype.bits:
            if x.op is ops.SHIFT_RIGHT_LOGICAL:
                return 0, (high if low >= 0 else (1 << x.dtype.bits) - 1) >> int(bits)
            if x.dtype.kind == "signed":
                return low >> int(bits), high >> int(bits)
    return value_range(x, known)


def _fits(bounds: Range, within: Range) -> bool:
    return within[0] <= bounds[0] and bounds[1] <= within[1]


def _is_unpacking(x: Node) -> bool:
    return x.op in (*_MOVES, ops.CONCATENATE, ops.CONVERT, ops.BROADCAST) or ops.is_elementwise(x)


def _of_integers(x: Node, depth: int) -> Dequantisation | None:
    if x.dtype.bits <= 8:
        return Dequantisation(x)
    if not _is_unpacking(x):
        return None
    bounds = _bounds(x)
    for byte in (dtypes.S8, dtypes.U8):
        if _fits(bounds, byte.bounds):
            return Dequantisation(build.convert(x, byte))
    # Unless its bounds are known, it may have wrapped round, which real numbers do not.
    return _of_arithmetic(x, depth) if bounds != x.dtype.bounds else None


def _combined(op: Op, term: Node | None, absent: float, other: Node) -> Node:
    if term is None and op in (ops.ADD, ops.MULTIPLY):
        return other
    return build.make(op, term or build.full_like(other, absent), other)


def _applied(op: Op, found: Dequantisation, other: Node) -> Dequantisation:
    """op(found, other)"""
    codes, scale, offset = found
    other = build.convert(other, dtypes.F32)
    if op in (ops.ADD, ops.SUBTRACT):
        return Dequantisation(codes, scale, _combined(op, offset, 0, other))
    return Dequantisation(codes, _combined(op, scale, 1, other), offset and build.make(op, offset, other))


def _negated(found: Dequantisation) -> Dequantisation:
    return _applied(ops.MULTIPLY, found, build.full(found.codes.dims, -1, dtypes.F32))


def _each(found: Dequantisation, change: Callable[[Node], Node]) -> Dequantisation:
    codes, scale, offset = found
    return Dequantisation(change(codes), scale and change(scale), offset and change(offset))


def _concatenated(parts: list[Dequantisation], axis: int) -> Dequantisation | None:
    def joined(terms: list[Node | None], absent: float) -> Node | None:
        whole = [x or build.full(part.codes.dims, absent, dtypes.F32) for x, part in zip(terms, parts)]
        return build.concatenate(whole, axis) if any(terms) else None

    if len({part.codes.dtype for part in parts}) > 1:
        return None
    codes = build.concatenate([part.codes for part in parts], axis)
    return Dequantisation(codes, joined([x.scale for x in parts], 1), joined([x.offset for x in parts], 0))


def _of_arithmetic(x: Node, depth: int) -> Dequantisation | None:
    """A broadcast is not looked through. That tells codes from the integers in a scale or a zero point."""
    op, operands = x.op, x.operands
    if op is ops.CONCATENATE:
        parts = [part for each in operands if (part := dequantisation_of(each, depth - 3))]  # It branches.
        return _concatenated(parts, x.attrs["dimension"]) if len(parts) == len(operands) else None
    if op is ops.CONVERT:
        is_rounding = x.dtype.is_integer and not operands[0].dtype.is_integer
        return None if is_rounding else dequantisation_of(operands[0], depth - 1)
    if op not in (*_MOVES, ops.NEGATE, ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE):
        return None
    if found := dequantisation_of(operands[0], depth - 1):
        if op in _MOVES:
            return _each(found, lambda y: Node(op, ArrayShape(y.dtype, x.dims), (y, *operands[1:]), x.attrs))
        return _negated(found) if op is ops.NEGATE else _applied(op, found, operands[1])
    if op in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY) and (found := dequantisation_of(operands[1], depth - 1)):
        if op is ops.SUBTRACT:
            return _applied(ops.ADD, _negated(found), operands[0])
        return _applied(op, found, operands[0])
    return None


def dequantisation_of(x: Node, depth: int = _DEPTH) -> Dequantisation | None:
    """It ignores the rounding of floats of 16 bits or more."""
    if depth <= 0:
        return None
    if x.dtype.is_integer:
        return _of_integers(x, depth)
    return _of_arithmetic(x, depth) if x.dtype.is_float and x.dtype.bits >= 16 else None
