"""Computes sort keys, and packs them into words."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.kernel.builder import Builder
from hlow.kernel.formats import encode
from hlow.kernel.ir import I32, I64, Type, Value
from hlow.schedule.library.keys import KeyOrder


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
