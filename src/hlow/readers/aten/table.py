"""The table of rules. A rule takes a `OpCall`, then the op's arguments in the order of its schema.

Tensors arrive as `Term`. A rule's results are converted and reshaped to what torch says they are, so it may
return them in a wider type and without dimensions of size 1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, widened
from hlow.readers.aten.types import FROM_TORCH

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class OpCall:
    """What a rule may know beyond its arguments."""

    source: Any  # torch's example of the first argument
    result: torch.Tensor  # and of the first result, if there is one
    require: Callable[[Term, str], None]  # fails the run with this complaint, unless all elements are true
    fresh_seed: Callable[[], Term]  # a u64[] that no other op has, in this call or another

    @property
    def dtype(self) -> DType:
        return FROM_TORCH[self.result.dtype]

    @property
    def wide(self) -> DType:
        """The type that torch computes in."""
        return widened(self.dtype)

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.result.shape)


class Rule(NamedTuple):
    lower: Callable[..., Any]
    # Given the op's arguments as graph nodes, whether this is a form that the rule does not cover.
    unless: Callable[..., Any] | None


RULES: dict[str, Rule] = {}


def rule(names: str, unless: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Registers ops by names such as `mm`, `add.Tensor` and `prims::iota`."""

    def register(lower: Function) -> Function:
        for name in names.split():
            RULES[name if "::" in name else f"aten::{name}"] = Rule(lower, unless)
        return lower

    return register
