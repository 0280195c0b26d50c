"""Copies an array between hlow's form and a handler's, where those differ.

hlow's arrays are row-major, with at least a byte for an element, and may be aligned only to one. A handler's
have the layout that the call names, are aligned to 64 bytes, and pack types of 2 or 4 bits, low bits first.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, Function, Type, Unit, Value
from hlow.runtime.ffi.records import Passage

# Rows are copied this many elements at a time, so that a transpose reuses its cache lines on the next row.
_STRIP = 64
_WORDS = {8: I8, 16: Type("int", 16), 32: I32, 64: I64, 128: I64.times(2)}


@contextmanager
def _each_element(b: Builder, passage: Passage) -> Iterator[tuple[Value, Value]]:
    """Yields its place in hlow's array and in the handler's."""
    rows, length, stride = passage.rows, passage.length, passage.stride
    axes, rank = passage.row_axes, passage.row_rank
    with b.loop(0, length, _STRIP) as first, b.loop(0, rows) as row:
        rest, offset = b.variable(row), b.variable(0)
        with b.loop(0, rank) as axis:
            size, left = b.load(I64, axes, axis * 2), rest.get()
            offset.set(offset.get() + b.op("urem", left, size) * b.load(I64, axes, axis * 2 + 1))
            rest.set(b.op("udiv", left, size))
        start = offset.get()
        with b.loop(first, b.op("smin", first + _STRIP, length)) as column:
            yield start + column * stride, row * length + column


def copier(unit: Unit, is_inward: bool) -> Function:
    """void f(passage, hlow's array, the handler's). Inward is to the handler."""
    b = Builder(unit, "copy_in" if is_inward else "copy_out", [POINTER] * 3)
    record, own, staged = b.parameters
    passage = Passage(b, record)
    source, target = (own, staged) if is_inward else (staged, own)
    with b.if_(passage.is_rearranged.eq(0)):
        b.copy(target, source, passage.nbytes)
        b.return_()
    bits = passage.bits
    for width, word in _WORDS.items():
        with b.if_(bits.eq(width)), _each_element(b, passage) as places:
            read, written = places if is_inward else places[::-1]
            b.store(b.load(word, source, read * word.lanes), target, written * word.lanes)
    with b.if_(bits < 8):
        if is_inward:
            b.call_c("memset", POINTER, staged, b.constant(0, I32), passage.nbytes)
        mask = b.cast("trunc", b.op("shl", b.constant(1), bits) - 1, I8)
        with _each_element(b, passage) as (own_place, staged_place):
            byte, shift = (
                b.offset(staged, staged_place * bits >> 3),
                b.cast("trunc", staged_place * bits & 7, I8),
            )
            if is_inward:
                b.store(b.load(I8, byte) | (b.load(I8, own, own_place) & mask) << shift, byte)
            else:
                b.store(b.load(I8, byte) >> shift & mask, own, own_place)
    return b.function
