"""Keeps XLA from folding floating-point constants, as it does while it imports StableHLO.

It would drop the `+ 0` that turns -0 into +0, and work out `sin(3)` with other bits than one device gives. So
each use of such a constant reads it through `real`. That changes nothing and is elementwise, so shardings
pass through it, but no folder looks behind it.
"""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

# These fold only exactly, and the partitioner may look at their initial values.
_LEFT_ALONE = {f"stablehlo.{name}" for name in ("reduce", "reduce_window", "select_and_scatter", "pad")}


def hide_constants(module: ir.Module) -> None:
    values = []

    def note(operation: Any) -> ir.WalkResult:
        # A constant integer would become a constant float.
        is_source = operation.name == "stablehlo.constant" or (
            operation.name == "stablehlo.convert" and not _is_float(operation.operands[0])
        )
        if is_source and _is_float(operation.result):
            values.append(operation.result)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for value in values:
        # A region may capture a constant but nothing else, so `real` stands beside the user.
        for user, number in [(use.owner.operation, use.operand_number) for use in value.uses]:
            if user.name not in _LEFT_ALONE:
                user.operands[number] = stablehlo.real(value, loc=user.location, ip=ir.InsertionPoint(user))


def _is_float(value: Any) -> bool:
    return isinstance(getattr(value.type, "element_type", None), ir.FloatType)
