"""Arrays whose elements share a scale in equal blocks, and XLA's `scaled-dot` of two of them."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import DotDims
from hlow.hlo.dtypes import DType
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Node


def over_blocks(table: Node, dims: Sequence[int]) -> Node:
    """Repeats each entry over its block of an array of these dimensions: [a, b] over [4] is [a, a, b, b]."""
    split: list[int] = []
    kept: list[int] = []
    for count, size in zip(table.dims or (1,) * len(dims), dims):
        if count == 1:
            split.append(size)
        else:
            kept.append(len(split))
            split += [count] if count == size else [count, size // count]
    squeezed = build.reshape(table, [split[axis] for axis in kept])
    return build.reshape(build.broadcast(squeezed, split, kept), dims)


def _product_type(first: DType, second: DType) -> DType:
    """As XLA chooses it: the wider of the two, and at least bf16."""
    if max(first.bits, second.bits) < 16:
        return dtypes.BF16
    if first is not second and first.bits == second.bits:
        return dtypes.F32
    return first if first.bits > second.bits else second


def _scaled(x: Node, scales: Node, side: str) -> Node:
    if not scales.dims:  # XLA's way to say that an operand has no scales.
        return x
    fits = scales.rank == x.rank and all(
        count == size or (count != 0 and size % count == 0) for count, size in zip(scales.dims, x.dims)
    )
    require(fits, f"each dimension of the {side} scales, {scales.shape}, must divide that of {x.shape}")
    dtype = _product_type(x.dtype, scales.dtype)
    require(dtype.is_float, f"the {side} operand, {x.shape}, cannot have scales of type {scales.dtype}")
    return build.make(
        ops.MULTIPLY, build.convert(x, dtype), over_blocks(build.convert(scales, dtype), x.dims)
    )


def scaled_dot(operands: Sequence[Node], dims: DotDims, dtype: DType) -> Node:
    lhs, rhs, lhs_scales, rhs_scales = operands
    lhs, rhs = _scaled(lhs, lhs_scales, "left"), _scaled(rhs, rhs_scales, "right")
    return build.dot(lhs, rhs, dims, dtype)
