"""Between codes and the values that they stand for, by the specification's formulas."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.block_scales import over_blocks
from hlow.hlo.formulas.expression import Term, apply
from hlow.hlo.ir import Node
from hlow.readers.stablehlo.quantised.types import Quantisation


def _rounded(numbers: np.ndarray, dtype: DType) -> np.ndarray:
    with np.errstate(all="ignore"):
        return numbers.astype(dtype.numpy)


def spread_table(table: np.ndarray, like: Term) -> Term:
    """Each element's entry, in the type of `like`."""
    if (table == table.flat[0]).all():
        table = table.ravel()[:1].reshape(())
    return Term(over_blocks(build.constant(_rounded(table, like.dtype), like.dtype), like.dims))


def centred(codes: Term, zero_points: np.ndarray) -> Term:
    return codes - spread_table(zero_points, codes) if zero_points.any() else codes


def dequantise(codes: Node, source: Quantisation) -> Node:
    """The zero point is subtracted in a type that holds every code, so the difference is rounded once."""
    expressed = source.expressed
    holds_codes = expressed.bits >= 16 and source.bits <= ml_dtypes.finfo(expressed.numpy).nmant + 1
    if holds_codes or not source.zero_points.any():
        exact = expressed
    else:
        exact = dtypes.S32 if source.bits < 32 else dtypes.S64
    steps = centred(Term(codes).to(exact), source.zero_points).to(expressed)
    return (steps * spread_table(source.scales, steps)).node


def quantise(values: Node, target: Quantisation) -> Node:
    return nearest_codes(Term(values) / spread_table(target.scales, Term(values)), target)


def nearest_codes(steps: Term, target: Quantisation) -> Node:
    """For values that are already divided by their scales."""
    if target.zero_points.any():
        steps += spread_table(target.zero_points, steps)
    low, high = map(float, _rounded(np.array([target.low, target.high]), steps.dtype))
    codes = apply(ops.ROUND_NEAREST_EVEN, apply(ops.CLAMP, low, steps, high)).to(target.storage)
    # A bound may have rounded outwards, and the conversion saturates only at the storage type's own.
    least, greatest = target.storage.bounds
    if max(low, least) < target.low or min(high, greatest) > target.high:
        codes = apply(ops.CLAMP, target.low, codes, target.high)
    return codes.node
