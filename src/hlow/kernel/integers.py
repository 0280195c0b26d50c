"""Integer operations that LLVM leaves undefined at their edges, with XLA's results there."""

from __future__ import annotations

from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.kernel import formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import F32, F64, I32, Type, Value


def _prefix(dtype: DType) -> str:
    return "s" if dtype.kind == "signed" else "u"


def _as_unsigned(b: Builder, x: Value, dtype: DType) -> Value:
    return formats.wrap(b, x, dtypes.unsigned(dtype.bits))


def maximum(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    return b.op(_prefix(dtype) + "max", x, y)


def minimum(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    return b.op(_prefix(dtype) + "min", x, y)


def absolute(b: Builder, dtype: DType, x: Value) -> Value:
    return b.op("smax", x, -x) if dtype.kind == "signed" else x


def sign(b: Builder, dtype: DType, x: Value) -> Value:
    return minimum(b, dtype, b.op("smax", x, -1) if dtype.kind == "signed" else x, b.constant(1, x.type))


def _is_plain_divisor(y: Value) -> bool:
    return y.constant not in (None, 0, -1)


def divide(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    """x / 0 has every bit set, and the lowest number divided by -1 is itself."""
    signed = dtype.kind == "signed"
    if _is_plain_divisor(y):
        return b.op(_prefix(dtype) + "div", x, y)
    safe = b.select(b.compare("ule", y + 1, 1) if signed else y.eq(0), 1, y)
    if x.type.lanes > 1 and x.type.bits <= 32:
        # Few machines divide integer vectors, and a float with enough digits gives the same quotient.
        real, how = (F64, _prefix(dtype)) if x.type.bits == 32 else (F32, "s")
        top, bottom = (b.cast(how + "itofp", b.resize(v, I32, signed), real) for v in (x, safe))
        quotient = b.resize(b.cast(f"fpto{how}i", top / bottom, I32), x.type, signed)
    else:
        quotient = b.op(_prefix(dtype) + "div", x, safe)
    return b.select(y.eq(0), -1, b.select(y.eq(-1), -x, quotient) if signed else quotient)


def remainder(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    return b.op(_prefix(dtype) + "rem", x, y) if _is_plain_divisor(y) else x - divide(b, dtype, x, y) * y


def multiply_high(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    wide, signed = Type("int", 2 * x.type.bits), dtype.kind == "signed"
    return b.cast("trunc", b.resize(x, wide, signed) * b.resize(y, wide, signed) >> dtype.bits, x.type)


def _shift(b: Builder, name: str, dtype: DType, x: Value, amount: Value) -> Value:
    if amount.constant is not None:
        return b.op(name, x, amount) if 0 <= amount.constant < dtype.bits else b.constant(0, x.type)
    return b.select(b.compare("ult", amount, dtype.bits), b.op(name, x, amount), 0)


def shift_left(b: Builder, dtype: DType, x: Value, amount: Value) -> Value:
    return _shift(b, "shl", dtype, x, amount)


def shift_right_logical(b: Builder, dtype: DType, x: Value, amount: Value) -> Value:
    return _shift(b, "lshr", dtype, _as_unsigned(b, x, dtype), amount)


def shift_right_arithmetic(b: Builder, dtype: DType, x: Value, amount: Value) -> Value:
    if amount.constant is None or not 0 <= amount.constant < dtype.bits:
        amount = b.op("umin", amount, dtype.bits - 1)
    return b.op("ashr", formats.wrap(b, x, dtypes.signed(dtype.bits)), amount)


def count_ones(b: Builder, dtype: DType, x: Value) -> Value:
    return b.op("ctpop", _as_unsigned(b, x, dtype))


def count_leading_zeros(b: Builder, dtype: DType, x: Value) -> Value:
    return b.op("ctlz", _as_unsigned(b, x, dtype)) - (x.type.bits - dtype.bits)


def power(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    """By repeated squaring. A negative power is zero unless the base is 1 or -1."""
    if y.constant is not None and y.constant >= 0:
        product = b.constant(1, x.type)
        for digit in bin(y.constant)[2:]:
            product = x * (product * product) if digit == "1" else product * product
        return product
    signed = dtype.kind == "signed"
    total, square = b.variable(1, x.type), b.variable(x)
    digits = b.variable(b.select(y < 0, y & 1, y) if signed else y)
    with b.forever():
        left, so_far, factor = digits.get(), total.get(), square.get()
        b.leave_if(~b.any(left.ne(0)))
        total.set(b.select((left & 1).ne(0), so_far * factor, so_far))
        square.set(factor * factor)
        digits.set(left >> 1)
    return b.select((y < 0) & x.ne(1) & x.ne(-1), 0, total.get()) if signed else total.get()
