"""Adds up the lanes of as many rows as a vector has lanes, so that each shuffle serves several totals.

Shuffles are what LLVM is slowest at, so this is compiled once for each combiner, and not in each kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlow.codegen.simd.transpose import exchange
from hlow.hlo.ir import Computation
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, POINTER, Function, Type, Unit, Value
from hlow.kernel.scalar import call_computation
from hlow.passes.cse import structure


def _slot(b: Builder, memory: Value, lanes: int, value: int, row: Value | int) -> Value:
    return b.offset(b.offset(memory, value * lanes * _pitch(b)), row * _pitch(b))


def _pitch(b: Builder) -> int:
    return max(b.machine.vector_bytes, b.machine.integer_vector_bytes)


class RowTotals:
    """Memory for a vector of partial totals from each row, for each value of one reduction."""

    def __init__(self, b: Builder, combiner: Computation, types: Sequence[Type]) -> None:
        self.b, self.combiner, self.types, self.lanes = b, combiner, tuple(types), types[0].lanes
        self.memory = b.local(I8, len(types) * self.lanes * _pitch(b))

    def put(self, row: Value, values: Sequence[Value]) -> None:
        for number, value in enumerate(values):
            self.b.store(value, _slot(self.b, self.memory, self.lanes, number, row))

    def combined(self) -> list[Value]:
        """Lane n of each has the total of row n."""
        b, key = self.b, (RowTotals, structure(self.combiner), self.types)
        b.call(b.unit.shared(key, lambda: _combining(b.unit, self.combiner, self.types)), self.memory)
        return _row(b, self.memory, self.types, 0)


def _row(b: Builder, memory: Value, types: Sequence[Type], row: int) -> list[Value]:
    return [b.load(type, _slot(b, memory, type.lanes, number, row)) for number, type in enumerate(types)]


def _combining(unit: Unit, combiner: Computation, types: Sequence[Type]) -> Function:
    """It leaves the totals in the place of the first row."""
    b, lanes = Builder(unit, "row_totals", [POINTER]), types[0].lanes
    (memory,) = b.parameters
    level = [_row(b, memory, types, row) for row in range(lanes)]
    while len(level) > 1:
        distance, pairs = lanes // len(level), zip(level[::2], level[1::2])
        halves = [zip(*(exchange(b, x, y, distance) for x, y in zip(*pair))) for pair in pairs]
        level = [call_computation(b, combiner, [*first, *second]) for first, second in halves]
    for number, total in enumerate(level[0]):
        b.store(total, _slot(b, memory, lanes, number, 0))
    return b.function
