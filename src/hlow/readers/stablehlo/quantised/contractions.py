"""A dot or a convolution of quantised operands, summed in integers.

With codes l and r, and zero points a and b:

    sum((l - a) * (r - b)) = sum(l * r) - a * sum(r - b) - b * sum(l)

So the codes reach the contraction in their own width, and the scales are applied once, after it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlow.hlo import build, dtypes, ops, sizes
from hlow.hlo.attributes import Padding
from hlow.hlo.formulas.block_scales import over_blocks
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, argsort
from hlow.readers.stablehlo.quantised.conversions import centred, nearest_codes, spread_table
from hlow.readers.stablehlo.quantised.types import Quantisation

_SUM = dtypes.S32

Places = dict[int, int]  # from each axis of an operand that is not summed, to the result's


def in_integers(model: Node, codes: Sequence[Node], types: Sequence[Quantisation]) -> Node | None:
    """The codes of `model`, a contraction of dequantised operands. None if integers would not give them.

    `types` are those of the two operands and the result.
    """
    (lhs, rhs), (left, right, result) = codes, types
    places = _right_places(model)
    summed = [axis for axis in range(rhs.rank) if axis not in places]
    scales_leave_sum = left.is_per_tensor and all(right.scales.shape[axis] == 1 for axis in summed)
    # A narrow float visibly rounds each dequantised operand, which integers would leave out.
    is_wide = all(each.expressed is model.dtype for each in types) and not model.dtype.is_narrow_float
    depth = math.prod(sizes.greatest(rhs.dims[axis]) for axis in summed)
    if not scales_leave_sum or not is_wide or depth * _reach(left) * _reach(right) > _SUM.bounds[1]:
        return None
    ratios = _ratios(model, left.scales, _placed(right.scales, places, model.rank), result.scales)
    if ratios is None:
        return None
    left_zero = int(left.zero_points.item())
    product = _product(model, lhs, rhs, left_zero)
    total = Term(product)
    if left_zero:
        columns = centred(Term(rhs).to(_SUM), right.zero_points)
        total -= _spread_sums(columns.node, places, model.dims) * left_zero
    if right.zero_points.any():
        total -= _left_sums(product) * spread_table(_placed(right.zero_points, places, model.rank), total)
    steps = total.to(model.dtype)
    return nearest_codes(steps * spread_table(ratios, steps), result)


def _reach(operand: Quantisation) -> int:
    """How far a code can lie from its zero point. Only the final sum must fit: the terms may wrap."""
    least, greatest = operand.storage.bounds
    return int(max(greatest - operand.zero_points.min(), operand.zero_points.max() - least))


def _ratios(model: Node, left: np.ndarray, right: np.ndarray, result: np.ndarray) -> np.ndarray | None:
    """What one unit of the sum is in the result's codes, if one table of normal floats can say."""
    if any(a != b and 1 not in (a, b) for a, b in zip(right.shape, result.shape)):
        return None
    with np.errstate(all="ignore"):
        ratios = float(left.item()) * right.astype(np.float64) / result.astype(np.float64)
    limits = np.finfo(model.dtype.numpy)
    return ratios if ((ratios >= limits.smallest_normal) & (ratios <= limits.max)).all() else None


def _right_places(model: Node) -> Places:
    if model.op is ops.CONVOLUTION:
        return {model.conv_dims.kernel_output: model.conv_dims.output_feature}
    free = model.dot_dims.rhs_free(model.operands[1].rank)
    batch = {axis: place for place, axis in enumerate(model.dot_dims.rhs_batch)}
    return batch | {axis: place for place, axis in enumerate(free, model.rank - len(free))}


def _placed(table: np.ndarray, places: Places, rank: int) -> np.ndarray:
    """An operand's table, as one for the result."""
    counts = {place: table.shape[axis] for axis, place in places.items()}
    order = sorted(range(table.ndim), key=lambda axis: places.get(axis, -1))
    return table.transpose(order).reshape([counts.get(place, 1) for place in range(rank)])


def _spread_sums(x: Node, places: Places, dims: tuple[int, ...]) -> Term:
    sums = build.reduce(ops.ADD, x, 0, [axis for axis in range(x.rank) if axis not in places])
    targets = [places[axis] for axis in sorted(places)]
    return Term(build.broadcast(build.transpose(sums, argsort(targets)), dims, sorted(targets)))


def _product(model: Node, lhs: Node, rhs: Node, left_zero: int) -> Node:
    """An image is padded and dilated with the code of zero, which a window can do only if that is 0."""
    attrs = model.attrs.copy()
    if model.op is ops.CONVOLUTION and left_zero:
        sides = dict(zip(model.conv_dims.input_spatial, attrs["window"]))
        padding = [sides[axis].padding if axis in sides else Padding() for axis in range(lhs.rank)]
        padding = [_at_least_empty(each, size) for each, size in zip(padding, lhs.dims)]
        lhs = build.pad(lhs, build.constant(left_zero, lhs.dtype), padding)
        attrs["window"] = tuple(side._replace(low=0, high=0, base_dilation=1) for side in attrs["window"])
    return build.make(model.op, lhs, rhs, shape=ArrayShape(_SUM), **attrs)


def _at_least_empty(padding: Padding, size: int) -> Padding:
    """A window may cut off more than there is, but a `pad` may not."""
    return Padding(0, -size) if sizes.greatest(padding.apply(size)) < 0 else padding


def _left_sums(product: Node) -> Term:
    """For each element of the product, the sum of the left codes that went into it."""
    lhs, rhs = product.operands
    if product.op is ops.DOT:
        kept = product.dot_dims.lhs_batch + product.dot_dims.lhs_free(lhs.rank)
        places = {axis: place for place, axis in enumerate(kept)}
        return _spread_sums(build.convert(lhs, _SUM), places, product.dims)
    # The features of one group all read the same windows.
    groups = product.attrs["feature_group_count"] * product.attrs["batch_group_count"]
    dims = [groups if axis == product.conv_dims.kernel_output else size for axis, size in enumerate(rhs.dims)]
    sums = build.contraction_like(product, lhs, build.full(dims, 1, rhs.dtype))
    return Term(over_blocks(sums, product.dims))
