"""Elementwise ops. Operands broadcast, and take the type that torch computes in."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hlow.errors import HlowError
from hlow.hlo import dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas import special
from hlow.hlo.formulas.expression import Term, apply, copy_sign, where
from hlow.hlo.ir import Node, Op
from hlow.readers.aten.arrays import Operand, cast, example_of, filled, is_run_time, wide
from hlow.readers.aten.complex_numbers import by_parts, parts
from hlow.readers.aten.table import OpCall, rule
from hlow.readers.aten.types import FROM_TORCH, TO_TORCH


def promoted(call: OpCall, *operands: Operand) -> list[Term]:
    """Arrays round to the result's type first. Scalars go straight to the wider one."""
    rounded = [cast(x, call.dtype) if isinstance(x, Term) and x.dims else x for x in operands]
    return [filled(x, call.dims, call.wide) for x in rounded]


def _formula(names: str, arity: int, formula: Callable[..., Term]) -> None:
    """The first `arity` arguments are promoted; the others are passed as they are."""
    rule(names)(lambda call, *args: formula(*promoted(call, *args[:arity]), *args[arity:]))


def _exact(names: str, formula: Callable[..., Term]) -> None:
    """As `_formula`, for one whose result needs no rounding. So a narrow float stays in its type."""
    rule(names)(lambda call, *args: formula(*(filled(x, call.dims, call.dtype) for x in args)))


def _plain(op: Op) -> Callable[..., Term]:
    return lambda *args: apply(op, *args[: op.arity])


def _special(function: Callable[..., Node]) -> Callable[..., Term]:
    return lambda *operands: Term(function(*(x.node for x in operands)))


def _rounding(op: Op) -> Callable[[Term], Term]:
    return lambda x: apply(op, x) if x.dtype.is_float else x


def _truncate(x: Term) -> Term:
    return where(x < 0, apply(ops.CEIL, x), apply(ops.FLOOR, x)) if x.dtype.is_float else x


def _scaled(x: Term, factor: Any) -> Term:
    return x if factor == 1 else x * filled(factor, x.dims, x.dtype)


def _relu(x: Term) -> Term:
    return apply(ops.MAXIMUM, x, 0)


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return x * 0.5 * (1 + apply(ops.TANH, math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + apply(ops.ERF, x * math.sqrt(0.5)))


def _elu(x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    return where(x > 0, x * scale, apply(ops.EXPONENTIAL_MINUS_ONE, x * input_scale) * (alpha * scale))


def sign(x: Term) -> Term:
    if x.dtype.is_complex:
        return apply(ops.SIGN, x)
    return x if x.dtype is dtypes.PRED else where(x > 0, x.like(1), where(x < 0, -x.like(1), 0))


def _digamma(x: Term) -> Term:
    """At zero torch takes the limit from that zero's side."""
    return where(x.equals(0), -1 / x, Term(special.digamma(x.node)))


def _zeta(s: Term, q: Term) -> Term:
    """torch's is +inf at every pole, and NaN for q = +inf."""
    is_pole = s.equals(1) | (q <= 0) & q.equals(apply(ops.FLOOR, q)) & ~(s < 1)
    return where(is_pole, math.inf, where(q.equals(math.inf), math.nan, Term(special.zeta(s.node, q.node))))


def _trigamma(x: Term) -> Term:
    """By reflection below 1/2, as in torch, where a pole is only as high as the rounding of pi lets it be."""
    is_reflected, sine = x < 0.5, apply(ops.SINE, x * math.pi)
    direct = Term(special.zeta(x.like(2).node, where(is_reflected, 1 - x, x).node))
    return where(is_reflected, math.pi**2 / (sine * sine) - direct, direct)


def _power(x: Term, y: Term) -> Term:
    result = apply(ops.POWER, x, y)
    if x.dtype.kind != "signed":
        return result
    reciprocal = where(abs(x).equals(1), where((y & 1).equals(1), x, 1), 0)
    return where(y < 0, reciprocal, result)


_UNARY = {
    "acos": ops.ACOS, "acosh": ops.ACOSH, "asin": ops.ASIN, "asinh": ops.ASINH, "atanh": ops.ATANH,
    "cos": ops.COSINE, "cosh": ops.COSH, "sin": ops.SINE, "sinh": ops.SINH, "tan": ops.TAN, "tanh": ops.TANH,
    "exp": ops.EXPONENTIAL, "expm1": ops.EXPONENTIAL_MINUS_ONE, "log": ops.LOG, "log1p": ops.LOG_PLUS_ONE,
    "erf": ops.ERF, "sigmoid": ops.LOGISTIC, "sqrt": ops.SQRT, "rsqrt": ops.RSQRT, "neg": ops.NEGATE,
    "bitwise_not": ops.NOT,
}  # fmt: skip
_BINARY = {
    "mul.Tensor mul.Scalar": ops.MULTIPLY,
    "div.Tensor div.Scalar": ops.DIVIDE,
    "atan2": ops.ATAN2,
    "bitwise_and.Tensor bitwise_and.Scalar": ops.AND,
    "bitwise_or.Tensor bitwise_or.Scalar": ops.OR,
    "bitwise_xor.Tensor bitwise_xor.Scalar": ops.XOR,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor": (
        ops.SHIFT_LEFT
    ),
    "__lshift__.Tensor __lshift__.Scalar": ops.SHIFT_LEFT,
}
_SPECIAL = {
    "atan": special.atan, "exp2": special.exp2, "log2": special.log2, "erfc": special.erfc,
    "erfinv": special.erf_inv, "lgamma": special.lgamma,
}  # fmt: skip

for _names, _op in (_UNARY | _BINARY).items():
    _formula(_names, _op.arity or 0, _plain(_op))
for _names, _function in _SPECIAL.items():
    _formula(_names, 1, _special(_function))
_formula("floor", 1, _rounding(ops.FLOOR))
_formula("ceil", 1, _rounding(ops.CEIL))
_formula("round", 1, _rounding(ops.ROUND_NEAREST_EVEN))
_formula("trunc", 1, _truncate)
_formula("digamma", 1, _digamma)
_formula("sign", 1, sign)
_formula("reciprocal", 1, lambda x: 1 / x)
_formula("log10", 1, lambda x: by_parts(lambda part: part / math.log(10), apply(ops.LOG, x)))
_formula("hypot", 2, lambda x, y: abs(apply(ops.COMPLEX, x, y)))
_formula("special_zeta special_zeta.self_scalar special_zeta.other_scalar", 2, _zeta)
rule("abs")(lambda call, x: abs(wide(x)))
_formula("add.Tensor add.Scalar", 2, lambda x, y, alpha: x + _scaled(y, alpha))
_formula("sub.Tensor sub.Scalar", 2, lambda x, y, alpha: x - _scaled(y, alpha))
_formula("copysign.Tensor copysign.Scalar", 2, lambda x, y: copy_sign(abs(x), y))
_formula("pow.Tensor_Tensor pow.Scalar", 2, _power)
_exact("relu", _relu)
_exact("maximum", _plain(ops.MAXIMUM))
_exact("minimum", _plain(ops.MINIMUM))
_formula("leaky_relu", 1, lambda x, slope: where(x > 0, x, x * slope))
_formula("fmax", 2, lambda x, y: where(x.differs(x) | (y > x), y, x))
_formula("fmin", 2, lambda x, y: where(x.differs(x) | (y < x), y, x))
_formula("prims::fma", 3, lambda x, y, z: apply(ops.FMA, x, y, z) if x.dtype.is_float else x * y + z)
_formula("gelu", 1, _gelu)
_formula("elu", 1, _elu)
_formula(
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar",
    2,
    lambda x, y: apply(ops.SHIFT_RIGHT_ARITHMETIC, x, y) if x.dtype.kind == "signed" else x >> y,
)

# torch's own special cases, which differ from pow at -0 and -inf.
_POWERS: dict[float, Callable[[Term], Term]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: partial(apply, ops.SQRT),
    -0.5: partial(apply, ops.RSQRT),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule("pow.Tensor_Scalar")
def _power_of_constant(call: OpCall, x: Term, exponent: float) -> Term:
    x, y = promoted(call, x, exponent)
    complaint = "an integer cannot be raised to a negative integer power"
    if is_run_time(exponent):
        if call.dtype.is_integer:
            call.require(cast(exponent, dtypes.S64) >= 0, complaint)
        return _power(x, y)
    if call.dtype.is_integer and exponent < 0:
        raise HlowError(complaint)
    return _POWERS[exponent](x) if exponent in _POWERS else _power(x, y)


@rule("polygamma")
def _polygamma(call: OpCall, order: int, x: Term) -> Term:
    if order < 0:
        raise HlowError("the order cannot be negative")
    (x,) = promoted(call, x)
    if order < 2:
        return _trigamma(x) if order else _digamma(x)
    x = x.to(dtypes.F64)  # as torch does, since for negative x two sums cancel
    factorial = math.prod(map(float, range(1, order + 1)))
    return _zeta(x.like(order + 1), x) * (factorial if order % 2 else -factorial)


@rule("clamp clamp.Tensor hardtanh")
def _clamp(call: OpCall, x: Term, low: Operand | None, high: Operand | None) -> Term:
    """Rounding keeps order, so it may as well be the bounds that are rounded."""
    x = filled(x, call.dims, call.dtype)
    for op, bound in (ops.MAXIMUM, low), (ops.MINIMUM, high):
        if bound is not None:
            x = apply(op, x, filled(cast(bound, call.wide), call.dims, call.dtype))
    return x


def _dividing(call: OpCall, dividend: Operand, divisor: Operand) -> list[Term]:
    x, y = promoted(call, dividend, divisor)
    if y.dtype.is_integer and (
        isinstance(divisor, Term) or is_run_time(divisor) or divisor % 2**y.dtype.bits == 0
    ):
        call.require(y.differs(0), "integer division by zero")
    return [x, y]


def _remainder_operands(call: OpCall, *operands: Operand) -> list[Term]:
    """Here torch rounds scalars to a narrow float too."""
    return _dividing(call, *(cast(x, call.dtype) if call.dtype.is_narrow_float else x for x in operands))


def _rounds_up(remainder: Term, divisor: Term) -> Term:
    """Whether truncating this division gave more than its floor."""
    return remainder.differs(0) & ((remainder < 0) ^ (divisor < 0))


@rule("fmod.Tensor fmod.Scalar")
def _fmod(call: OpCall, *operands: Operand) -> Term:
    x, y = _remainder_operands(call, *operands)
    return x % y


@rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def _remainder(call: OpCall, *operands: Operand) -> Term:
    x, y = _remainder_operands(call, *operands)
    rest = x % y
    return where(_rounds_up(rest, y), rest + y, rest)


@rule("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(call: OpCall, dividend: Operand, divisor: Operand, mode: str | None) -> Term:
    x, y = _dividing(call, dividend, divisor)
    if mode != "floor":
        return _truncate(x / y) if mode else x / y
    rest = x % y
    quotient = (x - rest) / y - _rounds_up(rest, y).to(x.dtype)
    if x.dtype.is_integer:
        return quotient
    floor = apply(ops.FLOOR, quotient)
    whole = where(quotient.equals(0), copy_sign(0.0, x / y), where(quotient - floor > 0.5, floor + 1, floor))
    return where(y.equals(0), x / y, whole)


def common_type(*operands: Any) -> DType:
    examples = [
        torch.empty([1] if x.dims else [], dtype=TO_TORCH[x.dtype], device="meta")
        if isinstance(x, Term)
        else example_of(x)
        for x in operands
    ]
    return FROM_TORCH[torch.result_type(*examples)]


def _compare(test: Callable[[Term, Term], Term], call: OpCall, x: Term, y: Operand) -> Term:
    dtype = common_type(x, y)
    return test(filled(x, call.dims, dtype), filled(y, call.dims, dtype))


for _name in ("lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, getattr(Term, f"__{_name}__")))
rule("eq.Tensor eq.Scalar")(partial(_compare, Term.equals))
rule("ne.Tensor ne.Scalar")(partial(_compare, Term.differs))

# Their results are booleans, so promotion tests the operands against zero.
for _names, _op in {"not": ops.NOT, "and": ops.AND, "or": ops.OR, "xor": ops.XOR}.items():
    _formula(f"logical_{_names}", _op.arity or 0, _plain(_op))

rule("isnan")(lambda call, x: x.differs(x))
rule("signbit")(lambda call, x: (x.viewed_as(dtypes.signed(x.dtype.bits)) if x.dtype.is_float else x) < 0)


@rule("isinf")
def _is_infinite(call: OpCall, x: Term) -> Term:
    if x.dtype.is_complex:
        re, im = parts(x)
        return _is_infinite(call, re) | _is_infinite(call, im)
    return Term(special.is_infinite(x.node)) if x.dtype.is_float else x.differs(x)


@rule("where.self")
def _where(call: OpCall, condition: Term, x: Term, y: Term) -> Term:
    choices = (filled(choice, call.dims, call.dtype) for choice in (x, y))
    return where(filled(condition, call.dims, dtypes.PRED), *choices)
