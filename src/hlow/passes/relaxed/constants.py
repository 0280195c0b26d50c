"""Works on constant weights at compile time, whatever their size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.hlo import build, ops
from hlow.hlo.ir import Node
from hlow.hlo.rewrite import weight_of
from hlow.hlo.weights import snapshot
from hlow.passes.fold import rearranged_constant
from hlow.reference import evaluate_node

Array = NDArray[Any]


def _value(x: Node) -> Array:
    return x.value if x.op is ops.CONSTANT else np.asarray(evaluate_node(x, [_value(x.operands[0])]))


def transformed_constant(x: Node, transform: Callable[[Array], Array]) -> Node:
    """transform(x) as a constant, where x is a `rearranged_constant`."""
    source = rearranged_constant(x)
    assert source, x
    weight = weight_of(source)
    with np.errstate(all="ignore"):
        value = np.ascontiguousarray(transform(_value(x)))
    return build.constant(snapshot(value, bool(weight and weight.is_shared)))
