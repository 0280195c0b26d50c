"""Hides from XLA the arithmetic that it would change while it imports StableHLO, before any pass.

Each disguise is an elementwise op, so shardings pass through it as they would have.

- XLA folds floats. It would drop the `+ 0` that turns -0 into +0, and work out `sin(3)` with bits of its own.
  So arithmetic reads a constant through `real`, which changes nothing. Other ops must still see it: Shardy
  zeroes an unreduced constant on all devices but one, and would not do that for a `real`.
- It folds a division of integers with the processor's instruction, which traps on some. So a constant divisor
  that may not be positive goes behind a barrier.
- It expands `sinh` and the like into formulas that are less accurate than hlow's. So each travels as an
  `exponential` with an absurd tolerance, which says what it was.
- It drops a dot's algorithm. So the factors are rounded first, as `readers/dot_algorithms.py` would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

_NAMES = """add subtract multiply divide remainder power maximum minimum clamp atan2 sine cosine tan tanh
    exponential exponential_minus_one log log_plus_one logistic sqrt rsqrt cbrt sign"""
_ARITHMETIC = {f"stablehlo.{name}" for name in _NAMES.split()}
_DIVISIONS = ("stablehlo.divide", "stablehlo.remainder")
_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh", "erf")
_ULPS = {f"chlo.{name}": 1 << 40 | number for number, name in enumerate(_FUNCTIONS)}
_OPCODES = dict(zip(_ULPS.values(), _FUNCTIONS))
_TF32_BITS = 8, 10  # of the exponent and the mantissa


def put_on(module: ir.Module) -> None:
    foldable: set[Any] = set()  # the values that XLA may turn into constants
    changes: list[tuple[Any, Callable[[Any], None]]] = []

    def note(operation: Any) -> ir.WalkResult:
        name, operands = operation.name, list(operation.operands)
        if name == "stablehlo.composite":
            name = operation.attributes["name"].value
        if name in _ULPS or name in _ARITHMETIC and _is_float(operation.result):
            changes.append((operation, partial(_hide_constants, foldable)))
            if name in _ULPS:
                changes.append((operation, partial(_as_exponential, _ULPS[name])))
        elif name == "stablehlo.while":
            foldable.update(_constants_carried(operation, foldable))
        elif name == "stablehlo.dot_general" and "algorithm" in operation.attributes:
            changes.append((operation, _spell_out_algorithm))
        elif name.startswith("stablehlo.") and foldable.issuperset(operands):
            if name in _DIVISIONS and _is_integer(operation.result) and not _is_positive(operands[1]):
                changes.append((operation, _hide_divisor))
            foldable.update(operation.results)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note, ir.WalkOrder.PRE_ORDER)
    for operation, change in changes:
        with operation.location, ir.InsertionPoint(operation):
            change(operation)


def take_off(module: Any) -> None:
    """In an HloModuleProto. hlow's own passes drop each `real`."""
    for computation in module.computations:
        for instruction in computation.instructions:
            if opcode := _OPCODES.get(instruction.result_accuracy.tolerance.ulps):
                instruction.opcode = opcode
                instruction.ClearField("result_accuracy")


def _constants_carried(loop: Any, foldable: set[Any]) -> Iterator[Any]:
    """Its regions' arguments that start as constants, and that no trip changes."""
    condition, body = (region.blocks[0] for region in loop.regions)
    ends = body.operations[len(body.operations) - 1].operands
    for start, tested, argument, end in zip(loop.operands, condition.arguments, body.arguments, ends):
        if start in foldable and end == argument:
            yield from (tested, argument)


def _hide_constants(foldable: set[Any], operation: Any) -> None:
    for number, operand in enumerate(operation.operands):
        if operand in foldable and _is_float(operand):
            operation.operands[number] = stablehlo.real(operand)


def _hide_divisor(division: Any) -> None:
    division.operands[1] = stablehlo.optimization_barrier([division.operands[1]])


def _as_exponential(ulps: int, function: Any) -> None:
    accuracy = stablehlo.ResultAccuracyAttr.get(atol=0.0, rtol=0.0, ulps=ulps, mode="TOLERANCE")
    function.result.replace_all_uses_with(
        stablehlo.exponential(function.operands[0], result_accuracy=accuracy)
    )
    function.erase()


def _spell_out_algorithm(dot: Any) -> None:
    algorithm = stablehlo.DotAlgorithm(dot.attributes["algorithm"])
    parts = algorithm.lhs_component_count * algorithm.rhs_component_count * algorithm.num_primitive_operations
    for number, element in enumerate([algorithm.lhs_precision_type, algorithm.rhs_precision_type]):
        if parts > 1 or not _is_float(x := dot.operands[number]):
            continue
        if str(element) == "tf32":
            dot.operands[number] = stablehlo.reduce_precision(x, *_TF32_BITS)
        else:
            rounded = stablehlo.convert(ir.RankedTensorType.get(x.type.shape, element), x)
            dot.operands[number] = stablehlo.convert(x.type, rounded)
    del dot.attributes["algorithm"]
    dot.attributes["precision_config"] = ir.ArrayAttr.get([stablehlo.PrecisionAttr.get("HIGHEST")] * 2)


def _is_positive(value: Any) -> bool:
    """Whether it is plainly one positive integer, repeated."""
    if isinstance(maker := value.owner, ir.Block):
        return False
    name = maker.operation.name
    if name == "stablehlo.broadcast_in_dim":
        return _is_positive(maker.operands[0])
    if name != "stablehlo.constant" or not getattr(literal := maker.attributes["value"], "is_splat", False):
        return False
    return bool(literal.get_splat_value().value > 0)


def _is_float(value: Any) -> bool:
    return isinstance(getattr(value.type, "element_type", None), ir.FloatType)


def _is_integer(value: Any) -> bool:
    return isinstance(value.type.element_type, ir.IntegerType)
