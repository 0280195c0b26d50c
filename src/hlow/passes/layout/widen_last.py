"""Moves the widening of a matmul's operands after their views and padding, where they can then be packed."""

from __future__ import annotations

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.iteration import VIEWS, as_matmul
from hlow.hlo.rewrite import rewrite_module
from hlow.hlo.shapes import ArrayShape
from hlow.passes.layout.units import unit_of
from hlow.target.machine import Machine

_MOST_MOVES = 8


def _pads_with_zero(node: Node) -> bool:
    fill = node.operands[1] if node.op is ops.PAD else None
    value = fill.attrs["value"] if fill and fill.op is ops.CONSTANT else None
    return value is not None and not any(np.asarray(value).tobytes())


def _narrow(x: Node, moves: int = _MOST_MOVES) -> Node | None:
    """x as it would be without the conversion that it starts from."""
    if x.op is ops.CONVERT:
        (source,) = x.operands
        return source if source.dtype.is_integer or source.dtype in (dtypes.BF16, dtypes.F16) else None
    is_move = x.op in VIEWS or _pads_with_zero(x)
    if not is_move or not moves or not (inner := _narrow(x.operands[0], moves - 1)):
        return None
    others = [build.constant(0, inner.dtype)] if x.op is ops.PAD else x.operands[1:]
    return Node(x.op, ArrayShape(inner.dtype, x.dims), (inner, *others), x.attrs, x.name, x.metadata)


def widen_last(module: Module, machine: Machine) -> Module:
    def rule(node: Node) -> Node | None:
        if not as_matmul(node):
            return None
        left, right = map(_narrow, node.operands)
        if not left or not right:
            return None
        moved = node.with_operands([left, right])
        return moved if unit_of(moved, machine).instruction != "multiply-add" else None

    return rewrite_module(module, rule)
