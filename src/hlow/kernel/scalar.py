"""Inlines a computation on scalars, such as a combiner or a comparator, lane by lane."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.scalars import evaluate_scalar
from hlow.kernel import elementwise, formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import Value


def call_computation(b: Builder, computation: Computation, args: Sequence[Value]) -> list[Value]:
    def apply(node: Node, operands: Sequence[Value]) -> Value:
        if node.op is ops.CONSTANT:
            return formats.constant(b, node.value.reshape(())[()], node.dtype)
        return elementwise.apply(b, node.op, node.attrs, node.operands[-1].dtype, node.dtype, operands)

    return evaluate_scalar(computation, args, apply)


def multiply_add(b: Builder, x: Value, y: Value, total: Value) -> Value:
    """One step of a sum of products."""
    return b.op("muladd", x, y, total) if total.type.is_float else total + x * y
