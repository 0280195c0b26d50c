"""Hides from XLA the arithmetic that it would change while it imports StableHLO, before any pass.

Each disguise is an elementwise op, so shardings pass through it as they would have.

- XLA folds floats. It would drop the `+ 0` that turns -0 into +0, and work out `sin(3)` with bits of its own.
  So a constant is read through `real`, which changes nothing.
- It expands `sinh` and the like into formulas that are less accurate than hlow's. So each travels as a
  `reduce-precision` to an impossible number of bits, which says what it was.
"""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

# These fold only exactly, and the partitioner may look at their initial values.
_SEE_CONSTANTS = {f"stablehlo.{name}" for name in ("reduce", "reduce_window", "select_and_scatter", "pad")}
_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh", "erf")
_MANTISSAS = {f"chlo.{name}": 1 << 20 | number for number, name in enumerate(_FUNCTIONS)}
_OPCODES = dict(zip(_MANTISSAS.values(), _FUNCTIONS))


def put_on(module: ir.Module) -> None:
    constants, functions = [], []

    def note(operation: Any) -> ir.WalkResult:
        name = operation.name
        if name == "stablehlo.composite":
            name = operation.attributes["name"].value
        if name in _MANTISSAS and _is_float(operation.result):
            functions.append((operation, _MANTISSAS[name]))
        elif _may_be_constant(operation, name) and _is_float(operation.result):
            constants.append(operation.result)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for operation, mantissa in functions:
        with operation.location, ir.InsertionPoint(operation):
            disguised = stablehlo.reduce_precision(operation.operands[0], 1, mantissa)
        operation.result.replace_all_uses_with(disguised)
        operation.erase()
    for value in constants:
        # A region may capture a constant but nothing else, so `real` stands beside the user.
        for user, number in [(use.owner.operation, use.operand_number) for use in value.uses]:
            if user.name not in _SEE_CONSTANTS:
                with user.location, ir.InsertionPoint(user):
                    user.operands[number] = stablehlo.real(value)


def take_off(module: Any) -> None:
    """In an HloModuleProto. hlow's own passes drop each `real`."""
    for computation in module.computations:
        for instruction in computation.instructions:
            if opcode := _OPCODES.get(instruction.mantissa_bits):
                instruction.opcode = opcode
                instruction.exponent_bits = instruction.mantissa_bits = 0


def _may_be_constant(operation: Any, name: str) -> bool:
    is_from_integer = name == "stablehlo.convert" and not _is_float(operation.operands[0])
    return name == "stablehlo.constant" or is_from_integer


def _is_float(value: Any) -> bool:
    return isinstance(getattr(value.type, "element_type", None), ir.FloatType)
