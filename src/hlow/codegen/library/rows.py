"""Reads the elements and keys of the rows that a sort or a top-k orders, and writes its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hlow.codegen.indices import divide
from hlow.codegen.kernels import LaunchBuilder
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.kernel.builder import Builder
from hlow.kernel.formats import decode, encode, storage_type
from hlow.kernel.ir import I32, I64, Type, Value
from hlow.kernel.scalar import call_computation
from hlow.schedule.library.keys import KeyOrder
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


def key_type(order: KeyOrder) -> Type:
    return I32 if order.key_bytes == 4 else I64


def key_of(b: Builder, order: KeyOrder, x: Value) -> Value:
    """The key of a value in its compute type."""
    dtype, bits = order.dtype, order.bits
    if not dtype.is_float:
        ones = (1 << bits) - 1
        sign = 1 << (bits - 1) if dtype.kind == "signed" else 0
        key = b.resize(x, key_type(order), False) ^ (sign ^ ones if order.descending else sign)
        return key & ones if bits < x.type.bits else key
    word = encode(b, x, dtype) if dtype.bits == 16 else b.reinterpret(x, x.type.as_int)
    width = word.type.bits
    sign = 1 << (width - 1)
    if not order.total:
        word = b.select(x.ne(x), sign - 1, b.select(x.eq(0), 0, word))
    # A float's bits grow with its magnitude, so those of one sign are flipped.
    negative = b.op("ashr", word, width - 1)
    flipped = ~negative & (sign - 1) if order.descending else negative | sign
    return b.resize((word ^ flipped) >> (width - bits), key_type(order), False)


def pack(b: Builder, fields: Sequence[tuple[Value, int]], word_bits: int, word: Type) -> list[Value]:
    """Joins unsigned (value, bits) fields and cuts the result into words, both least significant first."""
    words: list[Value] = []
    used = word_bits
    for value, bits in fields:
        taken = 0
        while taken < bits:
            count = min(bits - taken, word_bits - used % word_bits)
            piece = b.resize(value >> taken, word, False)
            if taken + count < bits and used % word_bits + count < word.bits:
                piece &= (1 << count) - 1
            if used == word_bits:
                words.append(piece)
                used = count
            else:
                words[-1] |= piece << used
                used += count
            taken += count
    return words


def _interleave(lefts: list[Value], rights: list[Value]) -> list[Value]:
    return [x for pair in zip(lefts, rights) for x in pair]
