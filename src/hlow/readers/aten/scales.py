"""Checks of quantisation scales, of which each format rules out different values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from hlow.hlo import ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.iteration import VIEWS
from hlow.readers.aten.arrays import literal
from hlow.readers.aten.corrections import require
from hlow.readers.aten.table import OpCall, rule


def require_positive(scale: Any) -> None:
    """For a number or a tensor that must be positive and finite."""
    complaint = "a quantisation's scale must be positive and finite"
    if isinstance(scale, Tensor):
        torch._check(scale.is_floating_point(), lambda: f"a scale must be a float, not {scale.dtype}")
        require((scale > 0) & (scale < math.inf), complaint)
    else:
        torch._check(0 < scale < math.inf, lambda: f"{complaint}, not {scale}")


def require_finite_if_given(scale: Tensor) -> None:
    """A scale that the graph computes may carry a NaN or an infinity of its data on to the result."""
    require(scale.isfinite() | ~_is_given(scale.detach()), "a quantisation's scale must be finite")


def require_of_floats(scale: Tensor) -> None:
    """For 8-bit floats. A block of zeros has a scale of 0."""
    require(~(scale < 0), "the scale of 8-bit floats must not be negative")
    require_finite_if_given(scale)


def _no(x: Tensor) -> Tensor:
    return x.new_zeros([], dtype=torch.bool)


_is_given = torch.library.custom_op("hlow::is_given", _no, mutates_args=())
_is_given.register_fake(_no)


@rule("hlow::is_given")
def _lower_is_given(call: OpCall, x: Term) -> Term:
    """Whether it is an input or a weight."""
    node = x.node
    while node.op in VIEWS or node.op is ops.CONVERT:
        node = node.operands[0]
    return literal(node.op in (ops.PARAMETER, ops.CONSTANT), call.dtype)
