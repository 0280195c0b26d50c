"""Products of floats with weights of 8 or 4 bits. The weights are decoded by plain arithmetic on views."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.dtypes import F32, U8
from hlow.hlo.formulas.expression import Term, apply, concatenate, iota
from hlow.readers.aten.arrays import along, contract, move_axis, permute, reshape
from hlow.readers.aten.table import OpCall, rule

_GROUP_SIZES = (32, 64, 128, 256)
_MIDDLE_CODE = 8


def _require_finite(call: OpCall, scales: Term) -> None:
    """Some formats give a group a negative scale, or 0 if it is all zeros."""
    call.scope.require(apply(ops.IS_FINITE, scales), "the scales and zero points of weights must be finite")


@rule("_weight_int8pack_mm")
def _int8_product(call: OpCall, x: Term, codes: Term, scales: Term) -> Term:
    _require_finite(call, scales)
    sums = contract(x, codes.to(x.dtype), 1, 1)
    return sums * along(scales.to(sums.dtype), sums.dims, [1])


class _Panels(NamedTuple):
    """Panels of `width` columns, each stored as bytes [depth][width / 2]."""

    start: int  # the first column
    number: int  # of panels
    width: int
    # Whether a byte's two codes are half a panel apart. If not they are neighbours. The first is the low one.
    in_halves: bool

    @property
    def end(self) -> int:
        return self.start + self.number * self.width

    @property
    def columns(self) -> tuple[int, int]:
        """A panel's columns as two axes, of which one picks the half of a byte."""
        return (2, self.width // 2) if self.in_halves else (self.width // 2, 2)


@functools.cache
def _full_panel() -> tuple[int, bool]:
    """Its `width` and `in_halves`, which follow the instruction set that torch chose. So ask torch."""
    codes = np.random.default_rng(0).integers(0, 16, (256, 2), np.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.from_numpy(codes), 1).numpy()
    for width in 16, 32, 64, 128:
        panels = codes.reshape(-1, width, 2).transpose(0, 2, 1)
        pairs = {True: np.split(panels, 2, axis=2), False: (panels[..., ::2], panels[..., 1::2])}
        for in_halves, (low, high) in pairs.items():
            if np.array_equal((low | high << 4).ravel(), packed.ravel()):
                return width, in_halves
    raise HlowError("this build of torch packs 4-bit weights in an order that hlow does not know")


def _panels(columns: int) -> list[_Panels]:
    """The full ones, then a narrower one of the columns that are left."""
    width, in_halves = _full_panel()
    count, rest = divmod(columns, width)
    kinds = _Panels(0, count, width, in_halves), _Panels(count * width, 1, rest, False)
    return [each for each in kinds if each.end > each.start]


@rule("_convert_weight_to_int4pack_for_cpu")
def _pack(call: OpCall, codes: Term, _inner_tiles: int) -> Term:
    columns, depth = codes.dims
    if columns % 16 or depth % 2:
        raise HlowError(f"weights of {columns} x {depth} are not a multiple of 16 x 2")
    parts = []
    for panels in _panels(columns):
        part = reshape(
            codes.to(U8).sliced(0, panels.start, panels.end), [panels.number, *panels.columns, depth]
        )
        low, high = (part.at(1 if panels.in_halves else 2, half) for half in (0, 1))
        parts.append(reshape(permute(low | high << 4, [0, 2, 1]), [panels.end - panels.start, depth // 2]))
    return concatenate(parts, 0)


def _decoded(packed: Term, scales_and_offsets: Term, panels: _Panels) -> Term:
    """The weights of these panels, as [depth, columns]. They are decoded in the order that they lie in."""
    groups, depth = scales_and_offsets.dims[0], 2 * packed.dims[1]
    dims = (panels.number, groups, depth // groups, *panels.columns)
    half, byte = (3, 4) if panels.in_halves else (4, 3)
    stored = reshape(packed.sliced(0, panels.start, panels.end), [*dims[:3], dims[byte]])
    codes = (along(stored, dims, [0, 1, 2, byte]) >> (iota(dims, half, U8) * 4)) & 15

    own = reshape(scales_and_offsets.sliced(1, panels.start, panels.end), [groups, dims[0], *dims[3:], 2])
    scale, offset = (along(move_axis(own.at(4, n), 1, 0), dims, [0, 1, 3, 4]).to(F32) for n in (0, 1))
    weights = (codes.to(F32) - _MIDDLE_CODE) * scale + offset
    return reshape(move_axis(weights, 0, 2), [depth, panels.end - panels.start])


@rule("_weight_int4pack_mm_for_cpu")
def _int4_product(call: OpCall, x: Term, packed: Term, group_size: int, scales_and_offsets: Term) -> Term:
    columns, depth = packed.dims[0], 2 * packed.dims[1]
    if columns % 16 or x.dims[1] != depth:
        raise HlowError(f"packed weights of {list(packed.dims)} do not fit an input of {list(x.dims)}")
    if group_size not in _GROUP_SIZES or depth % group_size:
        raise HlowError(f"the group size must be one of {_GROUP_SIZES} and divide {depth}, not {group_size}")
    wanted = (depth // group_size, columns, 2)
    if scales_and_offsets.dims != wanted or scales_and_offsets.dtype is not x.dtype:
        found = scales_and_offsets.node.shape
        raise HlowError(f"the scales and zero points must be {x.dtype}{list(wanted)}, not {found}")
    _require_finite(call, scales_and_offsets)
    weights = (_decoded(packed, scales_and_offsets, panels) for panels in _panels(columns))
    return concatenate((contract(x.to(F32), each, 1, 0) for each in weights), 1)
