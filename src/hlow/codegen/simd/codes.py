"""Decodes narrow codes with one permute: whatever is computed from a few bits has only a few values.

    (convert(byte >> 4) - 8) * scale   ->   permute(([0, 1, ..., 15] - 8) * scale, byte >> 4)

The ops are applied to a register of all the codes, so the bits are the same. That table depends only on what
all lanes share, so it is made once for a group of weights, or once for all. The plain values are built too,
and those that go unused are dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.dtypes import DType
from hlow.kernel import elementwise, formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import F32, I8, I32, Value
from hlow.kernel.lookup import permuted, table_lanes
from hlow.nests.ir import Apply


class _Field(NamedTuple):
    """An integer that is some adjacent bits of a word, extended."""

    word: Value
    start: int
    bits: int
    is_signed: bool
    zeros: int = 0  # of its low bits, that a left shift has cleared

    def without_low(self, count: int) -> _Field | None:
        rest = self._replace(start=self.start + count, bits=self.bits - count)
        return rest._replace(zeros=max(self.zeros - count, 0)) if 0 <= count < self.bits else None

    def low(self, count: int, is_signed: bool = False) -> _Field | None:
        if count > self.bits:
            return self if is_signed or not self.is_signed else None
        return self._replace(bits=count, is_signed=is_signed) if count > self.zeros else None


class Coded(NamedTuple):
    """Each lane has the entry of the table that the low bits of its place pick."""

    places: Value
    table: Value


def _field_after(expr: Apply, field: _Field, operand: int | None) -> _Field | None:
    """Of the op's result, given that of its first operand, and the constant that is its second."""
    op, width, is_signed = expr.op, expr.dtype.bits, expr.dtype.kind == "signed"
    if op is ops.CONVERT:
        return field.low(width, is_signed)
    if operand is None or operand <= 0:
        return None
    if op is ops.AND and (operand + 1).bit_count() == 1:
        return field.low(operand.bit_length())
    if op is ops.SHIFT_LEFT and field.zeros + operand < width <= field.bits + operand:
        return _Field(field.word, field.start - operand, width, is_signed, field.zeros + operand)
    if op is ops.SHIFT_RIGHT_ARITHMETIC and is_signed:
        return field.without_low(operand)
    if op is ops.SHIFT_RIGHT_LOGICAL and (unsigned := field.low(width)):
        return unsigned.without_low(operand)
    return None


class Codes:
    """Follows the values at one point of a nest."""

    def __init__(self, b: Builder) -> None:
        self.b, self.lanes = b, table_lanes(b.machine)
        self._fields: dict[tuple[Value, DType], _Field] = {}
        self._coded: dict[tuple[Value, DType], Coded] = {}

    def applied(self, expr: Apply, args: Sequence[Value], plain: Value) -> Value:
        """The value to use for an op, which gives `plain` when it is computed lane by lane."""
        if not self.lanes or plain.type.lanes == 1:
            return plain
        if expr.dtype.is_integer and expr.dtype.bits <= 32:
            source = self._field(args[0], expr.args[0].dtype) if args[0].type.lanes > 1 else None
            if source and (field := _field_after(expr, source, args[-1].constant)):
                self._fields[plain, expr.dtype] = field
        index, tables = None, []
        for x, arg in zip(args, expr.args):
            if x.type.lanes == 1:
                tables.append(x)
            elif (coded := self.coded(x, arg.dtype)) and (index is None or index is coded.places):
                index = coded.places
                tables.append(coded.table)
            else:
                return plain
        assert index is not None
        table = elementwise.apply(self.b, expr.op, expr.attrs, expr.args[-1].dtype, expr.dtype, tables)
        return self.picked(Coded(index, table), expr.dtype, plain)

    def picked(self, coded: Coded, dtype: DType, plain: Value) -> Value:
        """Integers are as quick to compute as to pick, and are mostly on their way to becoming floats."""
        value = permuted(self.b, coded.table, coded.places) if plain.type.scalar == F32 else plain
        self._coded[value, dtype] = coded
        return value

    def coded(self, x: Value, dtype: DType) -> Coded | None:
        if (x, dtype) in self._coded:
            return self._coded[x, dtype]
        b = self.b
        if dtype.is_float and 1 << dtype.bits <= self.lanes and (x, dtype) in b.encodings:
            every = b.vector([code % (1 << dtype.bits) for code in range(self.lanes)], I8)
            return Coded(b.resize(b.encodings[x, dtype], I32, False), formats.decode(b, every, dtype))
        field = self._field(x, dtype)
        if not field or field.zeros or 1 << field.bits > self.lanes:
            return None
        count = 1 << field.bits
        least = -count // 2 if field.is_signed else 0
        values = [(code - least) % count + least for code in range(self.lanes)]
        return Coded(b.resize(field.word, I32, False) >> field.start, b.vector(values, x.type.scalar))

    def _field(self, x: Value, dtype: DType) -> _Field | None:
        if not dtype.is_integer or dtype.bits > 32:
            return None
        whole = _Field(self.b.encodings.get((x, dtype), x), 0, dtype.bits, dtype.kind == "signed")
        return self._fields.get((x, dtype), whole)
