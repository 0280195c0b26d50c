"""Arithmetic on a panel: a line of complex numbers in each lane, stored as slots of two vectors, real first.

The functions take their sizes at run time, so all transforms share them.
"""

from __future__ import annotations

from hlow.codegen.library.dft import ComplexValue, small_transform
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Type, Unit, Value


def _load(b: Builder, type: Type, pointer: Value, slot: Value | int = 0) -> ComplexValue:
    address = b.offset(pointer, slot * (2 * type.lanes), type)
    return ComplexValue(b.load(type, address), b.load(type, address, type.lanes))


def _store(b: Builder, x: ComplexValue, pointer: Value, slot: Value | int = 0) -> None:
    type = x.real.type
    address = b.offset(pointer, slot * (2 * type.lanes), type)
    b.store(x.real, address)
    b.store(x.imag, address, type.lanes)


def _slot(b: Builder, order: Value, index: Value) -> Value:
    return b.resize(b.load(I32, order, index), I64, True)


def butterfly_pass(unit: Unit, vector: Type, radix: int, is_last: bool) -> Function:
    """One decimation in frequency, in place, of slots that are `span` apart. The last has no twiddles."""
    b = Builder(unit, f"fft_radix{radix}", [POINTER, I64, I64, POINTER])
    panel, length, given_span, twiddles = b.parameters
    span: Value | int = 1 if is_last else given_span
    with b.loop(0, length, span * radix) as block, b.loop(0, span) as step:
        first = b.offset(panel, (block + step) * (2 * vector.lanes), vector)
        ys = small_transform([_load(b, vector, first, span * n) for n in range(radix)])
        own_twiddles = b.offset(twiddles, step * (2 * (radix - 1)), vector)
        for n, y in enumerate(ys):
            if n and not is_last:
                y = y.times(_load(b, vector.scalar, own_twiddles, n - 1))
            _store(b, y, first, span * n)
    return b.function


def weigh(unit: Unit, vector: Type) -> Function:
    """target[k] = source[order[k]] * weights[k]"""
    b = Builder(unit, "fft_weigh", [POINTER, POINTER, POINTER, POINTER, I64])
    target, source, order, weights, count = b.parameters
    with b.loop(0, count) as k:
        x = _load(b, vector, source, _slot(b, order, k))
        _store(b, x.times(_load(b, vector.scalar, weights, k)), target, k)
    return b.function


def twist(unit: Unit, vector: Type) -> Function:
    """panel[order[k]] *= common[k] * by_lane[k]"""
    b = Builder(unit, "fft_twist", [POINTER, POINTER, POINTER, POINTER, I64])
    panel, order, common, by_lane, count = b.parameters
    with b.loop(0, count) as k:
        slot = _slot(b, order, k)
        factor = _load(b, vector, by_lane, k).times(_load(b, vector.scalar, common, k))
        _store(b, _load(b, vector, panel, slot).times(factor), panel, slot)
    return b.function


def clear(unit: Unit, vector: Type) -> Function:
    """Zeroes a range of the panel's vectors."""
    b = Builder(unit, "fft_clear", [POINTER, I64, I64, I64])
    panel, first, stop, step = b.parameters
    with b.loop(first, stop, step) as place:
        b.store(b.constant(0, vector), panel, place * vector.lanes)
    return b.function


def mirror(unit: Unit, vector: Type) -> Function:
    """Completes the spectrum of an odd number of reals: panel[length - k] = conjugate(panel[k])"""
    b = Builder(unit, "fft_mirror", [POINTER, I64])
    panel, length = b.parameters
    with b.loop(1, (length >> 1) + 1) as k:
        x = _load(b, vector, panel, k)
        _store(b, ComplexValue(x.real, -x.imag), panel, length - k)
    return b.function


def fold(unit: Unit, vector: Type) -> Function:
    """Goes between the spectrum of 2 * half reals and that of their pairs as complex numbers, times two."""
    b = Builder(unit, "fft_fold", [POINTER, POINTER, POINTER, I64])
    panel, order, twiddles, half = b.parameters
    with b.loop(0, (half >> 1) + 1) as k:
        slots = _slot(b, order, k), _slot(b, order, half - k)
        x, y = (_load(b, vector, panel, slot) for slot in slots)
        even = ComplexValue(x.real + y.real, x.imag - y.imag)
        odd = ComplexValue(x.real - y.real, x.imag + y.imag).times(_load(b, vector.scalar, twiddles, k))
        _store(b, even.plus(odd), panel, slots[0])
        _store(b, ComplexValue(even.real - odd.real, odd.imag - even.imag), panel, slots[1])
    return b.function
