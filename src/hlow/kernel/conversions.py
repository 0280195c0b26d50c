"""Conversions between element types. Each rounds once."""

from __future__ import annotations

import math

import ml_dtypes

from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.kernel import formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import BOOL, F32, F64, I32, Value
from hlow.kernel.math.floats import bits_of, float_from


def convert(b: Builder, x: Value, source: DType, result: DType) -> Value:
    if source is result:
        return x
    if result is dtypes.PRED:
        return x.ne(0)
    if source.is_float:
        return from_float(b, x, result) if result.is_float else _saturate(b, x, result)
    if result.is_float:
        return _integer_to_float(b, x, source, result)
    return formats.wrap(b, b.resize(x, formats.compute_type(result), source.kind == "signed"), result)


def bitcast(b: Builder, x: Value, source: DType, result: DType) -> Value:
    stored = formats.encode(b, x, source)
    return formats.decode(b, b.reinterpret(stored, formats.storage_type(result).times(x.type.lanes)), result)


def from_float(b: Builder, x: Value, result: DType) -> Value:
    if result is dtypes.F64:
        return b.cast("fpext", x, F64)
    single = b.cast("fptrunc", x, F32)
    if x.type.bits == 64 and result.is_narrow_float:
        back = b.cast("fpext", single, F64)
        single = round_to_odd(b, single, back.ne(x), b.op("fabs", back) > b.op("fabs", x))
    return formats.round_to(b, single, result)


def round_to_odd(b: Builder, nearest: Value, inexact: Value, too_large: Value) -> Value:
    """Truncates and sets the last bit if any was lost, after which a coarser rounding is still right."""
    bits = bits_of(b, nearest)
    return float_from(b, bits + b.cast("sext", too_large, bits.type) | b.cast("zext", inexact, bits.type))


def _integer_to_float(b: Builder, x: Value, source: DType, result: DType) -> Value:
    signed = source.kind == "signed"
    if x.type.scalar == BOOL:
        return formats.round_to(b, b.select(x, b.constant(1, formats.compute_type(result)), 0), result)
    if x.type.bits < 32:
        x, signed = b.resize(x, I32, signed), True
    how = "sitofp" if signed else "uitofp"
    if not result.is_narrow_float or source.bits <= 8 and result.bits == 16:  # Those hold every byte.
        return b.cast(how, x, formats.compute_type(result))
    wide = F64 if source.bits == 64 else F32
    if source.bits >= 32:
        # Round a long integer to odd first, so that it fits the wide float exactly.
        digits = 53 if source.bits == 64 else 24
        lost = (1 << source.bits - digits) - 1
        size = b.op("smax", x, -x) if signed else x
        x = b.select(b.compare("ult", size, 1 << digits), x, (x | (x & lost) + lost) & ~lost)
    return from_float(b, b.cast(how, x, wide), result)


def _saturate(b: Builder, x: Value, result: DType) -> Value:
    """Truncates a float to the nearest integer in range. NaN gives zero."""
    info, integer = ml_dtypes.iinfo(result.numpy), formats.compute_type(result)
    signed = result.kind == "signed"
    bounded = b.op("fmax", b.select(x.eq(x), x, 0) if signed else x, info.min)
    if result.bits < 32:
        return b.cast("trunc", b.cast("fptosi", b.op("fmin", bounded, info.max), I32), integer)
    return b.select(x >= info.max + 1, info.max, b.cast("fptosi" if signed else "fptoui", bounded, integer))


def reduce_precision(b: Builder, x: Value, dtype: DType, exponent_bits: int, mantissa_bits: int) -> Value:
    """Rounds the mantissa, then sends what the exponent cannot hold to zero or infinity."""
    held = dtype if dtype.bits >= 16 else dtypes.F32
    info, rounded = ml_dtypes.finfo(held.numpy), x
    if mantissa_bits < info.nmant:
        # On the type's own encoding, so that its subnormals round at the same place as in XLA.
        stored = formats.encode(b, x, held)
        bits = formats.round_off(b.reinterpret(stored, stored.type.as_int), info.nmant - mantissa_bits)
        rounded = formats.decode(b, b.reinterpret(bits, stored.type), held)
    if exponent_bits < info.nexp:
        bias, size = (1 << exponent_bits - 1) - 1, b.op("fabs", rounded)
        size = b.select(size >= 2.0 ** (bias + 1), math.inf, b.select(size < 2.0 ** (1 - bias), 0, size))
        rounded = b.op("copysign", size, rounded)
    # Without a mantissa there is no encoding of NaN.
    rounded = b.select(x.ne(x), x if mantissa_bits else math.inf, rounded)
    return rounded if held is dtype else formats.round_to(b, rounded, dtype)
