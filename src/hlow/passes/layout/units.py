"""Looks up the matrix unit that computes a contraction."""

from __future__ import annotations

from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node
from hlow.hlo.iteration import Matmul, iteration
from hlow.passes.layout.matmuls import as_matmul
from hlow.target.machine import Machine
from hlow.target.matrix_units import MATRIX_UNITS, MULTIPLY_ADD, MatrixUnit, has_few_rows


def _holds(name: str, factor: DType) -> bool:
    """Whether the named type has every value of the factor's."""
    wide = dtypes.BY_NAME[name]
    if wide.kind == "signed" and factor.kind == "unsigned":
        return wide.bits > factor.bits
    return wide is factor or wide.is_integer and wide.kind == factor.kind and wide.bits >= factor.bits


def _suits(unit: MatrixUnit, node: Node, matmul: Matmul, machine: Machine) -> bool:
    if unit.parts == 1:
        return True
    # The parts of a word come from the last axis of the sum. So short a one would leave words half empty,
    # and a sum of one word would leave no loop.
    fills_words = iteration(node).sizes[-1] > max(2, unit.parts // 2) and matmul.depth > unit.parts
    # A GEMV may run its vectors along the depth, which a unit of several rows cannot.
    is_thin = has_few_rows(matmul.rows, matmul.depth) or matmul.columns < unit.lanes(machine)
    return fills_words and not (unit.rows > 1 and is_thin)


def unit_of(node: Node, machine: Machine) -> MatrixUnit:
    """For a dot or a convolution whose result is of the type that it sums in."""
    left, right = (x.dtype for x in node.operands)
    if matmul := as_matmul(node):
        for unit in MATRIX_UNITS:
            takes_types = (
                unit.total == node.dtype.name and _holds(unit.left, left) and _holds(unit.right, right)
            )
            if takes_types and unit.is_on(machine) and _suits(unit, node, matmul, machine):
                return unit
    return MULTIPLY_ADD[node.dtype.name]
