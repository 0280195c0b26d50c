"""Multiplies f32 factors on a bf16 unit. The sums stay in f32.

    dot(x, y) -> dot(bf16(x), bf16(y))

At `high` precision, each factor is split as head + tail, both bf16, and only tail * tail is left out.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Node
from hlow.passes.fold import rearranged_constant
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.relaxed.constants import Array, transformed_constant
from hlow.passes.relaxed.offers import Offer, map_cycles, product_cycles, stand_in
from hlow.passes.widening import widens_exactly
from hlow.target.machine import Machine

_BF16, _F32 = dtypes.BF16, dtypes.F32
_ROUNDING = 12  # instructions: a load, rounding to even in integers, making words, and a store
_ADDING = 4  # for each further product: its sums are stored, loaded and added


def _is_exact(x: Node) -> bool:
    return x.dtype is _BF16 or widens_exactly(x.dtype, _BF16)


def head(x: Node) -> Node:
    """x, rounded to bf16."""
    if not _is_exact(x) and rearranged_constant(x):
        return transformed_constant(x, lambda value: value.astype(_BF16.numpy))
    return build.convert(x, _BF16)


def _tail(x: Node, rounded: Node) -> Node:
    """What rounding lost."""

    def lost(value: Array) -> Array:
        wide = value.astype(np.float32)
        return (wide - wide.astype(_BF16.numpy).astype(np.float32)).astype(_BF16.numpy)

    if rearranged_constant(x):
        return transformed_constant(x, lost)
    return build.convert(build.make(ops.SUBTRACT, *(build.convert(y, _F32) for y in (x, rounded))), _BF16)


def _products(node: Node, are_split: list[bool]) -> Node:
    heads = list(map(head, node.operands))
    main = node.with_operands(heads)
    corrections = []
    for side in (side for side, is_split in enumerate(are_split) if is_split):
        factors = heads.copy()
        factors[side] = _tail(node.operands[side], heads[side])
        corrections.append(build.contraction_like(node, *factors))
    if not corrections:
        return main
    correction = build.make(ops.ADD, *corrections) if len(corrections) > 1 else corrections[0]
    # The tail of an infinity is NaN, and must not spoil the infinity that the heads give.
    return build.select(build.make(ops.IS_FINITE, main), build.make(ops.ADD, main, correction), main)


def offer(node: Node, machine: Machine) -> Offer | None:
    narrow = node.with_operands([stand_in(x, _BF16) for x in node.operands])
    if unit_of(narrow, machine).left != _BF16.name or all(map(_is_exact, node.operands)):
        return None
    is_high = "high" in node.attrs["precision"]
    are_split = [is_high and not _is_exact(x) for x in node.operands]
    count = 1 + sum(are_split)
    rounded = sum(
        x.array.size * (1 + is_split)
        for x, is_split in zip(node.operands, are_split)
        if x.dtype is not _BF16 and not rearranged_constant(x)
    )
    cycles = count * product_cycles(narrow, machine)
    cycles += map_cycles(rounded, _ROUNDING, machine)
    cycles += map_cycles((count - 1) * node.array.size, _ADDING, machine)
    words = f"{count} products of bf16 parts" if count > 1 else "factors rounded to bf16"
    return Offer(words, cycles, partial(_products, node, are_split))
