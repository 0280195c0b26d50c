"""Dequantised tensors remember their codes, so that a product of two of them can run in integers.

    sum((a - za) * sa * (b - zb) * sb)  =  (sum(a * b) - za * sum(b) - zb * sum(a - za)) * sa * sb

That holds where scales and zero points do not vary along the sum. A product with only one such factor reads
the dequantisation as it is written here.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Node
from hlow.hlo.sizes import greatest
from hlow.readers.aten.arrays import along, expand, permute, reshape

# A code and its zero point are at most 255 apart, so a sum of this many products fits an s32.
_LONGEST_SUM = (2**31 - 1) // 255**2


class Dequantised(NamedTuple):
    """(codes - zero) * scale. The last two have the codes' rank, and size 1 where they do not vary."""

    codes: Term  # of 8 bits
    scale: Term
    zero: Term  # s32

    def viewed(self, of_codes: Callable[[Term], Term], of_others: Callable[[Term], Term]) -> Dequantised:
        return Dequantised(of_codes(self.codes), of_others(self.scale), of_others(self.zero))

    def reshaped(self, dims: Sequence[int]) -> Dequantised:
        return self.viewed(lambda x: reshape(x, dims), lambda x: _following_reshape(x, self.codes.dims, dims))

    def can_sum_along(self, axes: Iterable[int]) -> bool:
        length = 1
        for axis in axes:
            if self.scale.dims[axis] != 1 or self.zero.dims[axis] != 1:
                return False
            length *= greatest(self.codes.dims[axis])
        return length <= _LONGEST_SUM


def _following_reshape(x: Term, old: Sequence[int], new: Sequence[int]) -> Term:
    """x broadcasts to `old`; this does to `new`. Axes that the reshape mixes vary together or not at all."""
    old_cuts, new_cuts = (
        {size: place for place, size in enumerate(itertools.accumulate(dims, operator.mul, initial=1))}
        for dims in (old, new)
    )
    cuts = [(0, 0), *((place, new_cuts[size]) for size, place in old_cuts.items() if size in new_cuts)]
    before: list[int] = []
    after: list[int] = []
    for (start, new_start), (end, new_end) in itertools.pairwise([*cuts, (len(old), len(new))]):
        varies = any(size != 1 for size in x.dims[start:end])
        before += old[start:end] if varies else [1] * (end - start)
        after += new[new_start:new_end] if varies else [1] * (new_end - new_start)
    return reshape(expand(x, before), after)


def as_dequantised(x: Term, known: Mapping[Node, Dequantised]) -> Dequantised | None:
    """What x is, if it is one of the known tensors or a view of one."""
    node = x.node
    if node in known:
        return known[node]
    if not known or node.op not in (ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST):
        return None
    if not (source := as_dequantised(Term(node.operands[0]), known)):
        return None
    if node.op is ops.RESHAPE:
        return source.reshaped(node.dims)
    axes = node.attrs["dimensions"]
    if node.op is ops.TRANSPOSE:
        return Dequantised(*(permute(each, axes) for each in source))

    def with_new_axes(each: Term) -> Term:
        sizes = dict(zip(axes, each.dims))
        return along(each, [sizes.get(axis, 1) for axis in range(node.rank)], axes)

    return source.viewed(lambda codes: along(codes, node.dims, axes), with_new_axes)


def scaled(sums: Term, left_scale: Term, right_scale: Term) -> Term:
    """Integer sums as the floats that they stand for. The scales broadcast to them."""
    dtype = dtypes.F32
    return sums.to(dtype) * (
        expand(left_scale.to(dtype), sums.dims) * expand(right_scale.to(dtype), sums.dims)
    )
