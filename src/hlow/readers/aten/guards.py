"""The guards of an exported program, which torch keeps as Python's text."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hlow.readers.aten.numbers import calculate

_SYNTAX: dict[Any, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: operator.and_, ast.Or: operator.or_,
    ast.Not: torch.sym_not, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    "max": torch.sym_max, "min": torch.sym_min, "abs": operator.abs, "round": round, "float": torch.sym_float,
    "math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc, "math.sqrt": torch._sym_sqrt,
    **{f"torch.{name}": getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "_sym_sqrt")},
}  # fmt: skip


def evaluate(tree: ast.expr, given: Callable[[str], Any]) -> Any:
    """The value of a guard. `given` has that of any part which is not arithmetic."""
    match tree:
        case ast.Constant(value):
            return value
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            function, operands = _SYNTAX.get(type(op)), [left, right]
        case ast.UnaryOp(op, operand):
            function, operands = _SYNTAX.get(type(op)), [operand]
        case ast.BoolOp(op, operands):
            function = _SYNTAX[type(op)]
        case ast.IfExp(test, body, orelse):
            function, operands = torch.sym_ite, [test, body, orelse]
        case ast.Call(name, operands):
            function = _SYNTAX.get(ast.unparse(name))
        case _:
            function = None
    if function is None:
        return given(ast.unparse(tree))
    values = [evaluate(operand, given) for operand in operands]
    if len(values) > 2 and function is not torch.sym_ite:
        return functools.reduce(partial(calculate, function), values)
    return calculate(function, *values)


def is_about_size_one(guard: str) -> bool:
    """Tracing asks this of every size, to settle strides and broadcasts."""
    match ast.parse(guard, mode="eval").body:
        case ast.Compare(ops=[ast.NotEq()], comparators=[ast.Constant(1)]):
            return True
    return False
