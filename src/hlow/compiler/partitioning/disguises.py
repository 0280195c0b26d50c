"""Hides from XLA the arithmetic that it would change while it imports StableHLO, before any pass.

Each disguise is an elementwise op, so shardings pass through it as they would have.

- XLA folds floats. It would drop the `+ 0` that turns -0 into +0, and work out `sin(3)` with bits of its own.
  So arithmetic reads a constant through `real`, which changes nothing. Other ops must still see it: Shardy
  zeroes an unreduced constant on all devices but one, and would not do that for a `real`.
- It expands `sinh` and the like into formulas that are less accurate than hlow's. So each travels as a
  `reduce-precision` to an impossible number of bits, which says what it was.
"""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

_NAMES = """add subtract multiply divide remainder power maximum minimum clamp atan2 sine cosine tan tanh
    exponential exponential_minus_one log log_plus_one logistic sqrt rsqrt cbrt"""
_ARITHMETIC = {f"stablehlo.{name}" for name in _NAMES.split()}
_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh", "erf")
_MANTISSAS = {f"chlo.{name}": 1 << 20 | number for number, name in enumerate(_FUNCTIONS)}
_OPCODES = dict(zip(_MANTISSAS.values(), _FUNCTIONS))


def put_on(module: ir.Module) -> None:
    foldable: set[Any] = set()  # the values that XLA may turn into constants
    arithmetic, functions = [], []

    def note(operation: Any) -> ir.WalkResult:
        name = operation.name
        if name == "stablehlo.composite":
            name = operation.attributes["name"].value
        if name in _MANTISSAS and _is_float(operation.result):
            functions.append((operation, _MANTISSAS[name]))
        elif name in _ARITHMETIC and _is_float(operation.result):
            arithmetic.append(operation)
        elif name.startswith("stablehlo.") and foldable.issuperset(operation.operands):
            foldable.update(operation.results)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for operation in arithmetic:
        for number, operand in enumerate(operation.operands):
            if operand in foldable:
                with operation.location, ir.InsertionPoint(operation):
                    operation.operands[number] = stablehlo.real(operand)
    for operation, mantissa in functions:
        with operation.location, ir.InsertionPoint(operation):
            disguised = stablehlo.reduce_precision(operation.operands[0], 1, mantissa)
        operation.result.replace_all_uses_with(disguised)
        operation.erase()


def take_off(module: Any) -> None:
    """In an HloModuleProto. hlow's own passes drop each `real`."""
    for computation in module.computations:
        for instruction in computation.instructions:
            if opcode := _OPCODES.get(instruction.mantissa_bits):
                instruction.opcode = opcode
                instruction.exponent_bits = instruction.mantissa_bits = 0


def _is_float(value: Any) -> bool:
    return isinstance(getattr(value.type, "element_type", None), ir.FloatType)
