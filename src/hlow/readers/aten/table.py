"""The table of rules. A rule takes a `OpCall`, then the op's arguments in the order of its schema.

Tensors arrive as `Term`. A rule's results are converted and reshaped to what torch says they are, so it may
return them in a wider type and without dimensions of size 1.

A dimension or an integer argument may be a `Size`, and any other number a `Number`. What cannot do without
their values raises `NeedsFixedSize`. Only `==` is silent: two spellings of one size differ.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import fx

from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, widened
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.readers.aten.dequantised import Dequantised
from hlow.readers.aten.precision import Precision

Function = TypeVar("Function", bound=Callable[..., Any])


class Scope(Protocol):
    """The computation that an op is lowered into."""

    precision: Precision
    dequantised: dict[Node, Dequantised]

    def require(self, holds: Term, complaint: str) -> None: ...
    def assume(self, size: int) -> None: ...
    def keep(self, node: Node) -> None: ...
    def fresh_seed(self) -> Term: ...
    def strides(self, example: Any) -> tuple[int, ...]: ...
    def is_unset(self, size: int) -> bool: ...
    def cut(self, x: Term, axis: int, count: Term, size: int) -> Term: ...
    def inner(
        self, graph: fx.GraphModule, values: Sequence[Any], seed: Term | None
    ) -> tuple[list[Any], list[Node]]: ...


@dataclass
class OpCall:
    """What a rule may know beyond its arguments."""

    source: Any  # torch's example of the first argument. Its sizes are torch's, and must not be compared.
    shapes: Sequence[ArrayShape | None]  # of the results
    scope: Scope

    def require(self, holds: Term, complaint: str) -> None:
        """Fails the run with this complaint, unless all elements are true."""
        self.scope.require(holds, complaint)

    def assume_equal(self, a: int, b: int) -> None:
        """torch takes them to be, which may not hold for an exported program's sizes of 0 and 1."""
        self.scope.assume(a - b)
        self.scope.assume(b - a)

    def fresh_seed(self) -> Term:
        """A u64[] that no other op has, in this call or another."""
        return self.scope.fresh_seed()

    def strides(self) -> tuple[int, ...]:
        """Of the first argument."""
        return self.scope.strides(self.source)

    @property
    def _first(self) -> ArrayShape:
        return next(filter(None, self.shapes))

    @property
    def dtype(self) -> DType:
        return self._first.dtype

    @property
    def wide(self) -> DType:
        """The type that torch computes in."""
        return widened(self.dtype)

    @property
    def dims(self) -> tuple[int, ...]:
        return self._first.dims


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
