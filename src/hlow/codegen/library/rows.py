"""Reads the elements and keys of the rows that a sort or a top-k orders, and writes its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hlow.codegen.indices import divide
from hlow.codegen.kernels import LaunchBuilder
from hlow.codegen.library.keys import key_of
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.kernel.formats import decode, storage_type
from hlow.kernel.ir import I32, I64, Type, Value
from hlow.kernel.scalar import call_computation
from hlow.schedule.library.rows import Rows


@dataclass(frozen=True)
class RowAccess(Rows):
    """Rows, in the arrays of one node."""

    node: Node

    @property
    def _types(self) -> list[Type]:
        return [storage_type(operand.dtype) for operand in self.node.operands]

    def _start(self, row: Value, length: int) -> Value:
        outer, inner = divide(row, self.stride)
        return outer * (length * self.stride) + inner

    def _operands(self, b: LaunchBuilder, row: Value) -> list[tuple[Type, Value]]:
        start = self._start(row, self.length)
        return [(type, b.offset(b.operand(number), start, type)) for number, type in enumerate(self._types)]

    def _decode(self, b: LaunchBuilder, stored: list[Value]) -> list[Value]:
        return [decode(b, x, operand.dtype) for x, operand in zip(stored, self.node.operands)]

    def at(self, b: LaunchBuilder, row: Value, positions: Value) -> list[Value]:
        """Each operand's value at one position or a vector of them."""
        offsets = positions * self.stride
        return self._decode(b, [b.gather(type, start, offsets) for type, start in self._operands(b, row)])

    def along(self, b: LaunchBuilder, row: Value, first: Value, lanes: int) -> list[Value]:
        """Each operand's values at successive positions."""
        if self.stride > 1:
            return self.at(b, row, first + b.vector(range(lanes), I64))
        return self._decode(b, [b.load(t.times(lanes), start, first) for t, start in self._operands(b, row)])

    def across(self, b: LaunchBuilder, rows: Sequence[Value], position: Value) -> list[Value]:
        """Each operand's values in an aligned group of successive rows, of which the last may repeat."""
        lanes, offset = len(rows), position * self.stride
        if self.stride % lanes == 0:
            return self._decode(b, [b.load(t.times(lanes), x, offset) for t, x in self._operands(b, rows[0])])
        vectors = [b.constant(0, type.times(lanes)) for type in self._types]
        for lane, row in enumerate(rows):
            scalars = [b.load(type, start, offset) for type, start in self._operands(b, row)]
            vectors = [b.insert(vector, x, lane) for vector, x in zip(vectors, scalars)]
        return self._decode(b, vectors)

    def keys(self, b: LaunchBuilder, elements: list[Value]) -> list[tuple[Value, int]]:
        """The keys with their widths, least significant first."""
        arguments = _interleave(elements, elements)
        values = [call_computation(b, function, arguments)[0] for function in self.key_functions] or elements
        keys = [(key_of(b, order, x), order.bits) for order, x in zip(self.orders, values, strict=True)]
        return keys[::-1]

    def precedes(self, b: LaunchBuilder, row: Value, one: Value, other: Value) -> Value:
        """What a sort's comparator says of the elements at two positions."""
        arguments = _interleave(self.at(b, row, one), self.at(b, row, other))
        return call_computation(b, self.node.attrs["to_apply"], arguments)[0]

    def write(self, b: LaunchBuilder, row: Value, rank: Value, position: Value) -> None:
        """Makes the element at `position` number `rank` of the results."""
        values = [b.load(type, start, position * self.stride) for type, start in self._operands(b, row)]
        wants_positions = len(leaves(self.node.shape)) > len(values)
        if wants_positions:
            values.append(b.resize(position, I32, False))
        for number, x in enumerate(values):
            b.store(x, b.offset(b.result(number), self._start(row, self.kept), x.type), rank * self.stride)


def _interleave(lefts: list[Value], rights: list[Value]) -> list[Value]:
    return [x for pair in zip(lefts, rights) for x in pair]
