"""Python's arithmetic on numbers that only a run tells, such as `x.item()` or `len(x) ** -0.5`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hlow.hlo import dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, apply, where
from hlow.hlo.sizes import NeedsFixedSize
from hlow.readers.aten.arrays import Number, Operand, example_of, filled, is_run_time, literal
from hlow.readers.aten.table import OpCall, rule


def type_of(*numbers: Any) -> DType:
    """The one that Python would compute in."""
    examples = list(map(example_of, numbers))
    if any(isinstance(x, float | torch.SymFloat) for x in examples):
        return dtypes.F64
    return dtypes.PRED if all(isinstance(x, bool | torch.SymBool) for x in examples) else dtypes.S64


def as_array(value: Any) -> Term:
    """A tensor, or a number as a scalar."""
    return value if isinstance(value, Term) else literal(value, type_of(value))


def _modulo(x: Term, y: Term) -> Term:
    rest = x % y
    return where(rest.differs(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _rounded(op: Any, x: Term) -> Term:
    return (apply(op, x) if x.dtype.is_float else x).to(dtypes.S64)


def _floor_quotient(x: Term, y: Term) -> Term:
    quotient = (x - _modulo(x, y)) / y
    return apply(ops.ROUND_NEAREST_EVEN, quotient) if x.dtype.is_float else quotient


def _as_in_python(names: str) -> dict[Any, Any]:
    return {getattr(operator, name): getattr(operator, name) for name in names.split()}


_ON_ANY: dict[Any, Callable[..., Term]] = {
    **_as_in_python("lt le gt ge and_ or_ xor"),
    operator.eq: Term.equals,
    operator.ne: Term.differs,
    torch.sym_not: lambda x: x.equals(0),
    torch.sym_ite: lambda condition, x, y: where(condition.differs(0), x, y),
}
# These take a bool for an int.
_ON_NUMBERS: dict[Any, Callable[..., Term]] = {
    **_as_in_python("add sub mul neg abs lshift"),
    operator.pos: lambda x: x,
    operator.rshift: partial(apply, ops.SHIFT_RIGHT_ARITHMETIC),
    operator.mod: _modulo,
    operator.floordiv: _floor_quotient,
    operator.pow: partial(apply, ops.POWER),
    torch.sym_max: partial(apply, ops.MAXIMUM),
    torch.sym_min: partial(apply, ops.MINIMUM),
    torch.sym_sum: lambda *terms: functools.reduce(operator.add, terms),
    torch.sym_int: lambda x: x.to(dtypes.S64),
    math.trunc: lambda x: x.to(dtypes.S64),
    math.floor: partial(_rounded, ops.FLOOR),
    math.ceil: partial(_rounded, ops.CEIL),
    round: partial(_rounded, ops.ROUND_NEAREST_EVEN),
}
_ON_FLOATS: dict[Any, Callable[..., Term]] = {
    torch.sym_float: lambda x: x,
    operator.truediv: operator.truediv,
    math.pow: partial(apply, ops.POWER),
    **{
        getattr(torch, f"_sym_{name}"): partial(apply, op)
        for name, op in {"sqrt": ops.SQRT, "cos": ops.COSINE, "sin": ops.SINE, "tanh": ops.TANH}.items()
    },
}
_DIVISIONS = (operator.mod, operator.floordiv, operator.truediv)


def calculate(function: Any, *arguments: Any, require: Callable[[Term, str], None] | None = None) -> Any:
    """A `Number`, or Python's own answer if it has all the arguments."""
    takes_a_list = function is torch.sym_sum and isinstance(arguments[0], list | tuple)
    numbers = arguments[0] if takes_a_list else arguments
    if not any(map(is_run_time, numbers)):
        return function(*arguments)
    formula = _ON_ANY.get(function) or _ON_NUMBERS.get(function) or _ON_FLOATS.get(function)
    if formula is None or function is round and len(numbers) > 1:
        raise NeedsFixedSize(f"hlow lacks {function.__name__} of a number that is known only at run time")
    narrowest = 0.0 if function in _ON_FLOATS else 0 if function in _ON_NUMBERS else False
    dtype = type_of(narrowest, *numbers)
    terms = [literal(x, dtype) for x in numbers]
    if require and function in _DIVISIONS and is_run_time(numbers[1]):
        require(terms[1].differs(0), "division by zero")
    return Number(formula(*terms))


# torch rewrites arithmetic on a float argument with this op, after it has applied its decompositions.
@rule("true_divide.Tensor")
def _quotient(call: OpCall, x: Operand, y: Operand) -> Term:
    return filled(x, call.dims, call.wide) / filled(y, call.dims, call.wide)


@rule("_assert_async _assert_async.msg _assert_scalar")
def _assert(call: OpCall, holds: Any, complaint: str = "") -> None:
    holds = holds.to(dtypes.PRED) if isinstance(holds, Term) else literal(holds, dtypes.PRED)
    call.require(holds, complaint or "an assertion failed")


@rule("sym_constrain_range sym_constrain_range_for_size")
def _constrain(call: OpCall, number: Any, low: int | None, high: int | None) -> None:
    for bound, holds, words in (low, operator.ge, "at least"), (high, operator.le, "at most"):
        if bound is not None:
            call.require(holds(literal(number, dtypes.S64), bound), f"a number must be {words} {bound}")


rule("_assert_tensor_metadata")(lambda *_: None)  # Tracing has settled it.
rule("_local_scalar_dense item")(lambda call, x: x.reshaped([]))
