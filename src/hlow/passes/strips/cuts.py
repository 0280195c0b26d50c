"""Chooses the loops over a region: which axes to cut, and into how long strips."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from hlow.passes.strips.limits import Limits
from hlow.passes.strips.region import Region


class Cut(NamedTuple):
    label: int
    extent: int


def choose_cuts(region: Region, sizes: Mapping[int, int], limits: Limits) -> list[Cut]:
    """Outermost first. Batch and heads cost nothing to cut, so they go before rows."""
    extents = dict(sizes)
    cuts = []

    def cost(label: int) -> tuple[int, bool]:
        return region.repeated(label, sizes), sizes[label] < limits.rows

    for label in sorted(region.cuttable, key=cost):
        size, widest, repeated = extents[label], region.widest(extents), region.repeated(label, extents)
        # What every strip handles anew must not outweigh the strip. That bound is still linear.
        extent = max(size * max(limits.strip, repeated) // widest, 1)
        if repeated:
            short = [x for x in region.cuttable if x != label and extents[x] < limits.rows]
            shares_factors = [x for x in short if region.repeated(x, extents) == repeated]
            rows_in_each = max((extents[x] for x in shares_factors), default=1)  # as grouped heads do
            extent = max(extent, limits.rows // rows_in_each)
        if 2 * extent > size:
            continue
        extent = extents[label] = _even(size, extent, may_leave_rest=size > limits.rows)
        is_summed = any(sink.reduces(label) for sink in region.sinks)
        blocks = [extent]
        while is_summed and size > blocks[0] * limits.chain:
            blocks.insert(0, blocks[0] * limits.chain)
        cuts += [Cut(label, block) for block in blocks]
        if region.widest(extents) <= 2 * max(limits.strip, repeated):
            break
    return cuts


def _even(size: int, extent: int, may_leave_rest: bool) -> int:
    """An extent near this one that divides the size, since a rest needs its own copy of the code."""
    near = range(extent // 2 + 1, 3 * extent // 2 + 1) if may_leave_rest else range(1, extent + 1)
    divisors = (each for each in near if size % each == 0)
    return min(divisors, key=lambda each: abs(each - extent), default=extent)
