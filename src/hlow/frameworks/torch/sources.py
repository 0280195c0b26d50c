"""Where a call's values tell the symbols that torch has given to sizes, strides and integer arguments."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx


class SymbolSource(NamedTuple):
    node: fx.Node
    measure: str = ""  # "size" or "stride" of a tensor, or else the number itself
    axis: int = 0

    def read(self, value: Any) -> int:
        return int(getattr(value, self.measure)(self.axis) if self.measure else value)


def _candidates(node: fx.Node) -> Iterator[tuple[Any, SymbolSource]]:
    value = node.meta.get("val")
    yield value, SymbolSource(node)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        for measure in "size", "stride":
            for axis, number in enumerate(getattr(value, measure)()):
                yield number, SymbolSource(node, measure, axis)


def symbol_sources(nodes: Iterable[fx.Node]) -> dict[sympy.Symbol, SymbolSource]:
    """The first of these nodes that has each symbol by itself."""
    found: dict[sympy.Symbol, SymbolSource] = {}
    for node in nodes:
        for number, source in _candidates(node):
            if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol:
                found.setdefault(number.node.expr, source)
    return found


def roles(nodes: Iterable[fx.Node]) -> dict[sympy.Symbol, Hashable]:
    """Equal for symbols that size the same axis of like tensors, as the lengths in a model's cache do."""
    tensors = (node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor))
    found: dict[sympy.Symbol, Hashable] = {}
    for symbol, (node, measure, axis) in symbol_sources(tensors).items():
        if measure == "size":
            x = node.meta["val"]
            others = tuple(str(size) for d, size in enumerate(x.shape) if d != axis)
            found[symbol] = x.dtype, axis, others, x.shape[axis].node.shape_env.var_to_range[symbol]
    return found
