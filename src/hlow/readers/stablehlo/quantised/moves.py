"""Checks that an op which only moves codes leaves each with its own scale and zero point."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hlow.hlo.inference.arrays import check_axes, require
from hlow.hlo.shapes import Shape, argsort, leaves
from hlow.readers.stablehlo.quantised.types import Quantisation, QuantisedShape, quantisation_of
from hlow.readers.stablehlo.tree import Form

ALL = slice(None)
_FIRST, _FIRST_TWO = slice(1), slice(2)

# The operands whose elements reach the result. Any others are indices or sizes.
MOVES = {
    **dict.fromkeys(("transpose", "broadcast_in_dim", "dynamic_broadcast_in_dim", "broadcast"), _FIRST),
    **dict.fromkeys(("reshape", "dynamic_reshape", "reverse", "set_dimension_size"), _FIRST),
    **dict.fromkeys(("slice", "dynamic_slice", "real_dynamic_slice"), _FIRST),
    **dict.fromkeys(("gather", "dynamic_gather", "torch_index_select"), _FIRST),
    **dict.fromkeys(("pad", "dynamic_pad", "dynamic_update_slice"), _FIRST_TWO),
    "concatenate": ALL,
}


def require_alike(given: Sequence[Shape], wanted: Sequence[Shape], what: str) -> None:
    """Anything else that differs is left for the op's handler to report."""
    first, second = ([leaf for shape in each for leaf in leaves(shape)] for each in (given, wanted))
    is_alike = all(quantisation_of(a) == quantisation_of(b) for a, b in zip(first, second))
    require(is_alike, f"{what} must be quantised alike")


def check_move(form: Form, operands: Sequence[Shape]) -> None:
    moved = operands[MOVES[form.name]]
    require(moved and len(form.result_types) == 1, "it must have operands, and one result")
    others = operands[len(moved) :]
    require(not any(map(quantisation_of, others)), "its indices and sizes cannot be quantised")
    source, (result,) = moved[0], form.result_types
    if (
        isinstance(source, QuantisedShape)
        and isinstance(result, QuantisedShape)
        and not (source.quantisation.is_per_tensor and result.quantisation.is_per_tensor)
    ):
        require(_tables_follow(form, source, result), "its result must keep each element's quantisation")
    else:
        require_alike(moved, [result] * len(moved), "its operands and its result")


def _tables_follow(form: Form, source: QuantisedShape, result: QuantisedShape) -> bool:
    before, after = source.quantisation, result.quantisation
    if form.name.endswith("reshape"):
        same_runs = _runs(source) == _runs(result)
        return same_runs and _flattened(before) == _flattened(after)
    if form.name == "transpose":
        places = argsort(form.attrs.integers("permutation", "dims"))
    else:
        require(form.name.endswith("broadcast_in_dim"), "it takes only tensors that are quantised as a whole")
        places = form.attrs.integers("broadcast_dimensions", "dims")
    check_axes(places, result.rank)
    counts = dict(zip(places, before.scales.shape))
    shape = [counts.get(axis, 1) for axis in range(result.rank)]
    if len(places) != source.rank or any(a not in (1, b) for a, b in zip(shape, after.scales.shape)):
        return False
    scales, zero_points = (
        np.broadcast_to(table.transpose(argsort(places)).reshape(shape), after.scales.shape)
        for table in (before.scales, before.zero_points)
    )
    return replace(before, scales=scales, zero_points=zero_points) == after


def _flattened(quantisation: Quantisation) -> Quantisation:
    return replace(quantisation, scales=quantisation.scales.ravel())


def _runs(shape: QuantisedShape) -> list[tuple[int, int]]:
    """For each axis along which scales change: their number, and the elements in a row that share one."""
    counts = enumerate(shape.quantisation.scales.shape)
    return [(n, shape.dims[d] // n * math.prod(shape.dims[d + 1 :])) for d, n in counts if n > 1]
