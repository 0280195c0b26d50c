"""Runs a computation on scalars, such as a reduction's combiner, on values of any kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.ir import Computation, Node

T = TypeVar("T")


def evaluate_scalar(
    computation: Computation, args: Sequence[T], apply: Callable[[Node, list[T]], T]
) -> list[T]:
    """The results of a computation on scalars. `apply` gives the value of a constant or elementwise op."""
    values: dict[Node, Any] = dict(zip(computation.parameters, args, strict=True))
    for node in computation.nodes[len(args) :]:
        operands = [values[operand] for operand in node.operands]
        if node.op is ops.TUPLE:
            values[node] = operands
        elif node.op is ops.GET_TUPLE_ELEMENT:
            values[node] = operands[0][node.attrs["index"]]
        elif node.is_tuple or node.array.size != 1:
            raise HlowError(f"{computation.name} must work on scalars, but holds {node!r}")
        elif node.op in (ops.RESHAPE, ops.BROADCAST):
            values[node] = operands[0]
        elif ops.is_elementwise(node) or node.op is ops.CONSTANT:
            values[node] = apply(node, operands)
        else:
            raise HlowError(f"{computation.name} must be elementwise, but holds {node!r}")
    result = values[computation.root]
    return result if computation.root.is_tuple else [result]
