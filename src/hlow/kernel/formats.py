"""How each element type is held in memory and in registers.

In registers a narrow float is an f32 that its type can represent, and a sub-byte integer is an extended i8.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.kernel.builder import Builder
from hlow.kernel.ir import BOOL, F16, F32, I8, I16, I32, Type, Value
from hlow.kernel.math.floats import bits_of, float_from

_SIGN, _EXPONENT, _QUIET_NAN = 0x80000000, 0x7F800000, 0x7FC00000


@functools.cache
def storage_type(dtype: DType) -> Type:
    return Type("float" if dtype.is_float and dtype.bits >= 32 else "int", 8 * dtype.itemsize)


@functools.cache
def compute_type(dtype: DType) -> Type:
    return BOOL if dtype is dtypes.PRED else F32 if dtype.is_narrow_float else storage_type(dtype)


def decode(b: Builder, stored: Value, dtype: DType) -> Value:
    """From the storage type to the compute type."""
    if dtype is dtypes.PRED:
        value = stored.ne(0)
    elif dtype.is_narrow_float:
        value = _format(b, dtype).decode(b, stored)
    elif dtype.bits < 8:
        value = wrap(b, stored, dtype)
    else:
        return stored
    b.encodings[value, dtype] = stored
    return value


def encode(b: Builder, value: Value, dtype: DType) -> Value:
    """From the compute type to the storage type. A narrow float must have been rounded."""
    if (value, dtype) in b.encodings:
        return b.encodings[value, dtype]
    if dtype is dtypes.PRED:
        return b.cast("zext", value, I8)
    if dtype.is_narrow_float:
        return _format(b, dtype).encode(b, value)
    return value & (1 << dtype.bits) - 1 if dtype.bits < 8 else value


def constant(b: Builder, number: Any, dtype: DType) -> Value:
    array = np.asarray(number, dtype.numpy)
    if dtype.is_float and not math.isnan(exact := float(array)):
        return b.constant(exact, compute_type(dtype))
    if not dtype.is_float and not dtype.is_complex:
        return b.constant(int(array), compute_type(dtype))
    storage = storage_type(dtype)
    bits = b.constant(int.from_bytes(array.tobytes(), "little"), storage.as_int)
    return decode(b, b.reinterpret(bits, storage), dtype)


def wrap(b: Builder, x: Value, dtype: DType) -> Value:
    """An integer of the compute type, brought into the range of `dtype`."""
    if dtype.bits >= 8:
        return x
    spare = 8 - dtype.bits
    return b.op("ashr", x << spare, spare) if dtype.kind == "signed" else x & 0xFF >> spare


def round_to(b: Builder, x: Value, dtype: DType) -> Value:
    """Any f32, rounded to the nearest value of a narrow float type. Other types pass through."""
    return _format(b, dtype).round(b, x) if dtype.is_narrow_float else x


def round_result(b: Builder, x: Value, dtype: DType) -> Value:
    """Like `round_to`, for the result of one arithmetic instruction on operands of that type."""
    if dtype is dtypes.BF16 and b.machine.triple.startswith(("x86", "aarch64", "arm64")):
        # These chips give an operand's NaN or one with an empty payload, so rounding cannot carry out of it.
        return float_from(b, round_off(bits_of(b, x), 16))
    return round_to(b, x, dtype)


def round_off(bits: Value, count: int) -> Value:
    """Clears the low `count` bits, rounding to nearest with ties to even."""
    return bits + _rounding_bias(bits, count) & -1 << count


def _rounding_bias(bits: Value, count: int) -> Value:
    return (bits >> count & 1) + ((1 << count - 1) - 1)


class _BFloat:
    """The upper half of an f32."""

    def decode(self, b: Builder, stored: Value) -> Value:
        return float_from(b, b.cast("zext", stored, I32) << 16)

    def encode(self, b: Builder, x: Value) -> Value:
        return b.cast("trunc", bits_of(b, x) >> 16, I16)

    def round(self, b: Builder, x: Value) -> Value:
        bits = bits_of(b, x)
        return float_from(b, b.select(x.ne(x), bits | _QUIET_NAN, bits + _rounding_bias(bits, 16)) & -1 << 16)


class _NativeHalf:
    """f16, where the machine converts it."""

    def decode(self, b: Builder, stored: Value) -> Value:
        return b.cast("fpext", b.cast("bitcast", stored, F16), F32)

    def encode(self, b: Builder, x: Value) -> Value:
        return b.cast("bitcast", b.cast("fptrunc", x, F16), I16)

    def round(self, b: Builder, x: Value) -> Value:
        return decode(b, self.encode(b, x), dtypes.F16)


class _PowerOfTwo:
    """f8e8m0fnu: an f32's exponent field. It has no zero, so the lowest code is a subnormal f32."""

    _LOWEST = 0x00400000

    def decode(self, b: Builder, stored: Value) -> Value:
        bits = b.op("umax", b.cast("zext", stored, I32) << 23, self._LOWEST)
        return float_from(b, b.select(bits.eq(_EXPONENT), _QUIET_NAN, bits))

    def encode(self, b: Builder, x: Value) -> Value:
        return b.cast("trunc", bits_of(b, x) >> 23, I8)

    def round(self, b: Builder, x: Value) -> Value:
        bits = bits_of(b, x)
        nearest = b.select(x < 1.5 * 2.0**-127, self._LOWEST, bits + self._LOWEST & _EXPONENT)
        return float_from(b, b.select((x > 0) & (x < 1.5 * 2.0**127), nearest, _QUIET_NAN))


class _SmallFloat:
    """Any format of sign, exponent and mantissa whose values are all normal in f32."""

    def __init__(self, dtype: DType) -> None:
        info = ml_dtypes.finfo(dtype.numpy)
        self.bits = dtype.bits
        self.mantissa_bits = info.nmant
        self.smallest_normal = float(info.smallest_normal)
        self.largest = float(info.max)
        self.has_infinity = "fn" not in dtype.name
        self._sign = sign = 1 << dtype.bits - 1
        # For a format with no infinity. It is the sign bit alone, if the format has no -0 either.
        self.nan_code = None if dtype.bits < 8 else sign if dtype.name.endswith("fnuz") else sign - 1
        self._dropped = 23 - self.mantissa_bits
        self._rebias = int(math.log2(self.smallest_normal)) + 126 << 23

    def decode(self, b: Builder, stored: Value) -> Value:
        code = b.cast("zext", stored, I32)
        size = code & self._sign - 1
        subnormal = b.cast("sitofp", size, F32) * (self.smallest_normal / 2**self.mantissa_bits)
        aligned = size << self._dropped
        bits = b.select(size < 1 << self.mantissa_bits, bits_of(b, subnormal), aligned + self._rebias)
        if self.has_infinity:
            bits = b.select(size >= self._sign - (1 << self.mantissa_bits), aligned | _EXPONENT, bits)
        elif self.nan_code is not None:
            bits = b.select(
                (code if self.nan_code == self._sign else size).eq(self.nan_code), _QUIET_NAN, bits
            )
        return float_from(b, bits | code << 32 - self.bits & _SIGN)

    def encode(self, b: Builder, x: Value) -> Value:
        size = b.op("fabs", x)
        bits = bits_of(b, size)
        subnormal = b.cast("fptosi", size * (2**self.mantissa_bits / self.smallest_normal), I32)
        code = b.select(size < self.smallest_normal, subnormal, bits - self._rebias >> self._dropped)
        if self.has_infinity:
            code = b.select(bits >= _EXPONENT, bits_of(b, x) >> self._dropped & self._sign - 1, code)
        elif self.nan_code is not None:
            code = b.select(x.ne(x), self.nan_code, code)
        return b.cast(
            "trunc", code | bits_of(b, x) >> 32 - self.bits & self._sign, I16 if self.bits > 8 else I8
        )

    def round(self, b: Builder, x: Value) -> Value:
        size = b.op("fmin", 2 * self.largest, b.op("fabs", x))
        binade = b.op("fmax", float_from(b, bits_of(b, size) & _EXPONENT), self.smallest_normal)
        # Adding this pushes the unwanted bits off the end, so the hardware rounds them.
        pusher = binade * 2.0**self._dropped
        size = (size + pusher) - pusher
        if self.has_infinity:
            size = b.select(x.ne(x), math.nan, b.select(size > self.largest, math.inf, size))
        elif self.nan_code is not None:
            size = b.select(size <= self.largest, size, math.nan)
        else:
            # Without infinity or NaN: saturate, and as ml_dtypes does, make NaN a zero of the other sign.
            saturated = b.op("copysign", b.op("fmin", size, self.largest), x)
            return b.select(x.ne(x), b.op("copysign", 0, -x), saturated)
        rounded = b.op("copysign", size, x)
        return rounded + 0.0 if self.nan_code == self._sign else rounded


_small_float = functools.cache(_SmallFloat)


def _format(b: Builder, dtype: DType) -> _BFloat | _NativeHalf | _PowerOfTwo | _SmallFloat:
    if dtype is dtypes.BF16:
        return _BFloat()
    is_gpu = b.machine.triple.startswith(("nvptx", "amdgcn"))
    converts_f16 = is_gpu or b.machine.has("f16c") or b.machine.has("fp-armv8")
    # NVIDIA's conversions may give one NaN for all, and a CPU's make a signalling NaN quiet.
    if dtype is dtypes.F16 and converts_f16 and not b.needs_nan_bits:
        return _NativeHalf()
    return _PowerOfTwo() if dtype is dtypes.F8E8M0FNU else _small_float(dtype)
