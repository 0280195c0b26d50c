"""How long chains of rounding steps are cut into blocks, and those into blocks, to keep their error down.

The error of a sum grows with its longest chain of additions: in one chain, a million 0.1s make 100958.
"""

from __future__ import annotations

import math

from hlow.hlo import ops
from hlow.hlo.choices import is_orderless_choice
from hlow.hlo.combiners import plain_ops
from hlow.nests.ir import Nest, Reduction

LONGEST_CHAIN = 128
_SHORTEST_BLOCK = 32  # Combining the totals of shorter ones would take a noticeable part of the time.


def needs_blocks(nest: Nest) -> bool:
    """Whether its totals round, and may be grouped. A running total's combiner is associative."""
    can_group = all(each.can_reorder or each.is_running for each in nest.reductions)
    return can_group and any(map(_rounds, nest.reductions))


def _rounds(reduction: Reduction) -> bool:
    found = plain_ops(reduction.combiner)
    if found is None:
        is_float = any(value.dtype.is_float for value in reduction.initial)
        return is_float and not is_orderless_choice(reduction.combiner)
    # Not products: a block's could overflow where the running one, after a zero, never does.
    return any(op is ops.ADD and x.dtype.is_float for op, x in zip(found, reduction.initial))


def block_steps(steps: int) -> int:
    """The power of two to cut a long chain by, so that every level of blocks has a chain of like length."""
    levels = max(math.ceil(math.log(steps, LONGEST_CHAIN)), 2)
    return max(_SHORTEST_BLOCK, 1 << int(math.log2(steps) * (levels - 1) / levels))
