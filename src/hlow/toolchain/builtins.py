"""What a C toolchain would supply: memcpy and its kin, and compiler-rt's arithmetic.

It is linked in only where hlow does the linking and has no C library: under an emulator, and for Hexagon and
WebAssembly. An object file or archive leaves these to the user's toolchain, whose own are faster.
"""

from __future__ import annotations

import functools

from hlow.kernel.builder import Builder
from hlow.kernel.ir import F32, F64, I8, I32, I64, I128, POINTER, Function, Unit, Value
from hlow.kernel.render import llvm
from hlow.target.machine import Machine
from hlow.toolchain import native, soft_float
from hlow.toolchain.libm import define


def _move(b: Builder, target: Value, source: Value, size: Value) -> Value:
    count, is_down = b.cast("ptrtoint", size, I64), b.compare("ule", target, source)
    with b.loop(0, count) as n:
        place = b.select(is_down, n, count - 1 - n)
        b.store(b.load(I8, source, place), target, place)
    return target


def _fill(b: Builder, target: Value, byte: Value, size: Value) -> Value:
    with b.loop(0, b.cast("ptrtoint", size, I64)) as n:
        b.store(b.resize(byte, I8, False), target, n)
    return target


def _divide(b: Builder, x: Value, y: Value, signed: bool, wants_remainder: bool) -> Value:
    top, bottom = (b.op("smax", v, -v) if signed else v for v in (x, y))
    quotient, rest = b.variable(0, x.type), b.variable(top)
    first = b.resize(b.op("ctlz", bottom) - b.op("ctlz", top), I64, True)
    with b.loop(0, first + 1) as n:
        left, step = rest.get(), bottom << b.resize(first - n, x.type, False)
        fits = b.compare("uge", left, step)
        quotient.set(quotient.get() << 1 | b.resize(fits, x.type, False))
        rest.set(b.select(fits, left - step, left))
    size, sign = (rest.get(), x) if wants_remainder else (quotient.get(), x ^ y)
    return b.select(sign < 0, -size, size) if signed else size


def _halves(b: Builder, x: Value) -> tuple[Value, Value]:
    return b.resize(x, I64, False), b.resize(x >> 64, I64, False)


def _joined(b: Builder, low: Value, high: Value) -> Value:
    return b.resize(low, I128, False) | b.resize(high, I128, False) << 64


def _multiply_wide(b: Builder, x: Value, y: Value) -> Value:
    (x_low, x_high), (y_low, y_high), mask = _halves(b, x), _halves(b, y), 0xFFFFFFFF
    inner = (x_low >> 32) * (y_low & mask) + ((x_low & mask) * (y_low & mask) >> 32)
    outer = (x_low & mask) * (y_low >> 32) + (inner & mask)
    carry = (x_low >> 32) * (y_low >> 32) + (inner >> 32) + (outer >> 32)
    return _joined(b, x_low * y_low, carry + x_low * y_high + x_high * y_low)


def _shift_wide(b: Builder, x: Value, count: Value, left: bool) -> Value:
    forth, back = ("shl", "lshr") if left else ("lshr", "shl")
    (source, target), within = _halves(b, x)[:: 1 if left else -1], b.resize(count & 63, I64, False)
    moved, spilled = b.op(forth, source, within), b.op(back, b.op(back, source, 1), 63 - within)
    halves = (
        b.select(count < 64, moved, 0),
        b.select(count < 64, b.op(forth, target, within) | spilled, moved),
    )
    return _joined(b, *halves[:: 1 if left else -1])


def _square_root(b: Builder, x: Value) -> Value:
    wide = define(b.unit, "wide_square_root", [F64], F64, soft_float.square_root)
    return b.cast("fptrunc", b.call(wide, b.cast("fpext", x, F64)), F32)


def _for_hexagon(unit: Unit) -> list[Function]:
    divisions = [
        define(
            unit,
            f"__hexagon_{'u' * (not signed)}{verb}{letter}i3",
            [type] * 2,
            type,
            functools.partial(_divide, signed=signed, wants_remainder=verb == "mod"),
        )
        for signed in (True, False)
        for verb in ("div", "mod")
        for letter, type in (("s", I32), ("d", I64))
    ]
    return [
        *divisions,
        define(unit, "__hexagon_memcpy_likely_aligned_min32bytes_mult8bytes", [POINTER] * 3, POINTER, _move),
        define(unit, "__hexagon_muldf3", [F64] * 2, F64, soft_float.multiply),
        define(unit, "__hexagon_divdf3", [F64] * 2, F64, soft_float.divide),
        define(unit, "__hexagon_sqrtf", [F32], F32, _square_root),
    ]


def _for_wasm(unit: Unit) -> list[Function]:
    return [
        define(unit, "__multi3", [I128] * 2, I128, _multiply_wide),
        define(unit, "__ashlti3", [I128, I32], I128, functools.partial(_shift_wide, left=True)),
        define(unit, "__lshrti3", [I128, I32], I128, functools.partial(_shift_wide, left=False)),
    ]


@functools.cache
def object_file(machine: Machine) -> bytes:
    unit = Unit(machine)
    # A size has the width of a pointer, and travels like one.
    functions = [define(unit, name, [POINTER] * 3, POINTER, _move) for name in ("memcpy", "memmove")]
    functions.append(define(unit, "memset", [POINTER, I32, POINTER], POINTER, _fill))
    if machine.triple.startswith("hexagon"):
        functions += _for_hexagon(unit)
    if machine.triple.startswith("wasm"):
        functions += _for_wasm(unit)
    return native.to_object(llvm.render(functions, machine), machine)
