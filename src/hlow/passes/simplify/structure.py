"""Tuples, constants and ops that only pass a value on."""

from __future__ import annotations

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.ir import Node
from hlow.hlo.weights import is_splat
from hlow.passes.simplify.registry import rewrite


@rewrite(ops.GET_TUPLE_ELEMENT)
def element_of_tuple(node: Node) -> Node | None:
    """get-tuple-element(tuple(..., x, ...)) -> x"""
    (source,) = node.operands
    return source.operands[node.attrs["index"]] if source.op is ops.TUPLE else None


@rewrite(ops.COPY, ops.ADD_DEPENDENCY)
def drop_identity(node: Node) -> Node | None:
    """copy(x) -> x. Effects run in program order, so they need no token to hold them."""
    return node.operands[0]


@rewrite(ops.CONSTANT)
def splat_to_broadcast(node: Node) -> Node | None:
    """constant({c, c, ...}) -> broadcast(c), where the elements are equal in every bit."""
    value = node.attrs["value"]
    if not isinstance(value, np.ndarray) or value.size == 1 or not is_splat(value):
        return None
    return build.full(node.dims, value.flat[:1].reshape(()), node.dtype)
