"""Every elementwise HLO op, on values of the compute types that `formats` describes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from hlow.hlo import dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Attrs, Op
from hlow.kernel import conversions, formats, integers
from hlow.kernel.builder import Builder
from hlow.kernel.ir import F64, Value
from hlow.kernel.math import exact, exponential, inverse, logarithm, powers, sigmoid, trigonometric
from hlow.kernel.math.calls import inlined_or_called
from hlow.kernel.math.floats import bits_of, two_sum

Rule = Callable[..., Value]


def apply(b: Builder, op: Op, attrs: Attrs, source: DType, result: DType, args: Sequence[Value]) -> Value:
    """`source` is the type of the last operand. Scalars among vectors stand for every lane."""
    lanes = max(x.type.lanes for x in args)
    if op is ops.SELECT:
        return b.splat(_select(b, result, *args), lanes)
    args = [b.splat(x, lanes) for x in args]
    if op in _ANY_TYPE:
        return _ANY_TYPE[op](b, attrs, source, result, *args)
    if source is dtypes.PRED:
        return _LOGIC[op](*args)
    if source.is_integer:
        return formats.wrap(b, _INTEGER[op](b, source, *args), result)
    if op in _ARITHMETIC and result is dtypes.F8E8M0FNU:
        # It has no zero, so a result that underflowed in f32 would become NaN.
        return conversions.from_float(b, _ARITHMETIC[op](b, *(b.cast("fpext", x, F64) for x in args)), result)
    if op in _ARITHMETIC:
        return formats.round_result(b, _ARITHMETIC[op](b, *args), result)
    value = _UNROUNDED[op](b, *args) if op in _UNROUNDED else inlined_or_called(b, _FUNCTIONS[op], args)
    # Types of 8 bits and fewer may lack -0, or the next integer up.
    return value if op in _UNROUNDED and result.bits >= 16 else formats.round_to(b, value, result)


def _select(b: Builder, dtype: DType, condition: Value, *choices: Value) -> Value:
    """Narrow floats fresh from memory are chosen before they are decoded, which may then be needless."""
    if dtype.is_narrow_float and all((x, dtype) in b.encodings for x in choices):
        return formats.decode(b, b.select(condition, *(b.encodings[x, dtype] for x in choices)), dtype)
    return b.select(condition, *choices)


def _total_order_key(b: Builder, x: Value) -> Value:
    bits = bits_of(b, x)
    return bits ^ b.op("ashr", bits, x.type.bits - 1) >> 1


def _compare(b: Builder, attrs: Attrs, source: DType, result: DType, x: Value, y: Value) -> Value:
    relation = attrs["direction"].lower()
    if source.is_float and attrs["total_order"]:
        x, y = _total_order_key(b, x), _total_order_key(b, y)
    elif source.kind in ("unsigned", "pred") and relation not in ("eq", "ne"):
        relation = "u" + relation
    return b.compare(relation, x, y)


def _fma(b: Builder, attrs: Attrs, source: DType, result: DType, x: Value, y: Value, z: Value) -> Value:
    if not result.is_narrow_float:
        return b.op("fma", x, y, z)
    x, y, z = (b.cast("fpext", operand, F64) for operand in (x, y, z))
    total, error = two_sum(x * y, z)
    odd = conversions.round_to_odd(b, total, b.op("fabs", error) > 0, total * error < 0)
    return conversions.from_float(b, odd, result)


def _complex(b: Builder, attrs: Attrs, source: DType, result: DType, real: Value, imag: Value) -> Value:
    lanes = real.type.lanes
    pairs = b.shuffle(real, imag, [lane + part for lane in range(lanes) for part in (0, lanes)])
    return b.reinterpret(pairs, formats.compute_type(result).times(lanes))


def _part(which: int) -> Rule:
    def rule(b: Builder, attrs: Attrs, source: DType, result: DType, x: Value) -> Value:
        if not source.is_complex:
            return b.splat(formats.constant(b, 0, result), x.type.lanes) if which else x
        pairs = b.reinterpret(x, formats.compute_type(result).times(2 * x.type.lanes))
        return b.shuffle(pairs, pairs, range(which, pairs.type.lanes, 2))

    return rule


def _instruction(name: str) -> Rule:
    return lambda b, *args: b.op(name, *args)


def _wrapping(function: Rule) -> Rule:
    return lambda b, dtype, *args: function(*args)


# rule(b, attrs, source, result, *args)
_ANY_TYPE: dict[Op, Rule] = {
    ops.COMPARE: _compare,
    ops.CONVERT: lambda b, attrs, source, result, x: conversions.convert(b, x, source, result),
    ops.BITCAST_CONVERT: lambda b, attrs, source, result, x: conversions.bitcast(b, x, source, result),
    ops.REDUCE_PRECISION: lambda b, attrs, source, result, x: conversions.reduce_precision(
        b, x, source, attrs["exponent_bits"], attrs["mantissa_bits"]
    ),
    ops.IS_FINITE: lambda b, attrs, source, result, x: b.op("fabs", x) < math.inf,
    ops.FMA: _fma,
    ops.COMPLEX: _complex,
    ops.REAL: _part(0),
    ops.IMAG: _part(1),
}

_BITWISE: dict[Op, Rule] = {
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.XOR: operator.xor,
    ops.NOT: operator.invert,
}

# rule(*args)
_LOGIC: dict[Op, Rule] = {
    **_BITWISE,
    ops.ADD: operator.or_,
    ops.MULTIPLY: operator.and_,
    ops.MAXIMUM: operator.or_,
    ops.MINIMUM: operator.and_,
    ops.CLAMP: lambda low, x, high: (x | low) & high,
}

# rule(b, dtype, *args)
_INTEGER: dict[Op, Rule] = {
    **{op: _wrapping(function) for op, function in _BITWISE.items()},
    ops.ADD: _wrapping(operator.add),
    ops.SUBTRACT: _wrapping(operator.sub),
    ops.MULTIPLY: _wrapping(operator.mul),
    ops.NEGATE: _wrapping(operator.neg),
    ops.DIVIDE: integers.divide,
    ops.REMAINDER: integers.remainder,
    ops.MULHI: integers.multiply_high,
    ops.POWER: integers.power,
    ops.MAXIMUM: integers.maximum,
    ops.MINIMUM: integers.minimum,
    ops.CLAMP: lambda b, dtype, low, x, high: integers.minimum(
        b, dtype, integers.maximum(b, dtype, x, low), high
    ),
    ops.ABS: integers.absolute,
    ops.SIGN: integers.sign,
    ops.SHIFT_LEFT: integers.shift_left,
    ops.SHIFT_RIGHT_LOGICAL: integers.shift_right_logical,
    ops.SHIFT_RIGHT_ARITHMETIC: integers.shift_right_arithmetic,
    ops.POPCNT: integers.count_ones,
    ops.COUNT_LEADING_ZEROS: integers.count_leading_zeros,
}

# The float rules are rule(b, *args), in f32 or f64. An f32 has over twice the digits of any narrow float,
# so for these five, rounding its result again equals rounding once.
_ARITHMETIC: dict[Op, Rule] = {
    ops.ADD: _instruction("add"),
    ops.SUBTRACT: _instruction("sub"),
    ops.MULTIPLY: _instruction("mul"),
    ops.DIVIDE: _instruction("fdiv"),
    ops.SQRT: _instruction("sqrt"),
}

_UNROUNDED: dict[Op, Rule] = {
    ops.NEGATE: _instruction("fneg"),
    ops.ABS: _instruction("fabs"),
    ops.FLOOR: _instruction("floor"),
    ops.CEIL: _instruction("ceil"),
    ops.ROUND_NEAREST_EVEN: _instruction("roundeven"),
    ops.ROUND_NEAREST_AFZ: exact.round_away,
    ops.SIGN: exact.sign,
    ops.MAXIMUM: exact.maximum,
    ops.MINIMUM: exact.minimum,
    ops.CLAMP: lambda b, low, x, high: exact.minimum(b, exact.maximum(b, x, low), high),
    ops.REMAINDER: exact.remainder,
}

_FUNCTIONS: dict[Op, Rule] = {
    ops.EXPONENTIAL: exponential.exp,
    ops.EXPONENTIAL_MINUS_ONE: exponential.expm1,
    ops.SINH: exponential.sinh,
    ops.COSH: exponential.cosh,
    ops.LOGISTIC: sigmoid.logistic,
    ops.TANH: sigmoid.tanh,
    ops.ERF: sigmoid.erf,
    ops.LOG: logarithm.log,
    ops.LOG_PLUS_ONE: logarithm.log1p,
    ops.POWER: powers.power,
    ops.RSQRT: powers.rsqrt,
    ops.CBRT: powers.cbrt,
    ops.SINE: trigonometric.sin,
    ops.COSINE: trigonometric.cos,
    ops.TAN: trigonometric.tan,
    ops.ATAN2: inverse.atan2,
    ops.ASIN: inverse.asin,
    ops.ACOS: inverse.acos,
    ops.ASINH: inverse.asinh,
    ops.ACOSH: inverse.acosh,
    ops.ATANH: inverse.atanh,
}
