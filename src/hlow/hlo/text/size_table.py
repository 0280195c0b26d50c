"""Symbolic sizes in HLO text. The body says `$0`, `$1`..., and the module's first line what they are:

    HloModule m, symbols={batch:1..64,length:0..}, sizes={"batch","2*length+1"}

This is hlow's own notation, which XLA does not read.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hlow.hlo import sizes
from hlow.hlo.sizes import MAX_SIZE, Symbol

_SYMBOL = re.compile(r"(\w+):(\d{1,10})\.\.(\d{0,10})")
_LONGEST_FORMULA = 2000
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: sizes.floor_divide,
}


def show_table(table: Sequence[int]) -> list[str]:
    ranges = (f"{x.name}:{x.low}..{x.high if x.high < MAX_SIZE else ''}" for x in sizes.symbols_in(table))
    return ["symbols={" + ",".join(ranges) + "}", "sizes={" + ",".join(f'"{x}"' for x in table) + "}"]


def read_size(text: str) -> int:
    """A number, or a placeholder for what `read_table` has under it."""
    return sizes.of(Symbol(f"${int(text.strip()[1:])}")) if "$" in text else int(text)


def read_table(header: Mapping[str, str]) -> dict[int, int]:
    """Placeholder -> size. Raises ValueError on anything else."""
    ranges = _SYMBOL.findall(header.get("symbols", ""))
    named = {name: sizes.symbol(name, int(low), int(high or MAX_SIZE)) for name, low, high in ranges}
    table = {}
    for number, formula in enumerate(re.findall(r'"([^"]*)"', header.get("sizes", ""))):
        try:
            tree = ast.parse(formula if len(formula) <= _LONGEST_FORMULA else "", mode="eval")
            table[read_size(f"${number}")] = _value(tree.body, named)
        except (SyntaxError, RecursionError, KeyError):
            raise ValueError(f"the size {formula[:100]!r} is no formula of the symbols") from None
    return table


def _value(tree: Any, named: Mapping[str, int]) -> int:
    match tree:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return named[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, named)
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_value(left, named), _value(right, named))
        case ast.Call(func=ast.Name(id=name), args=[left, right]):
            return sizes.FUNCTIONS[name](_value(left, named), _value(right, named))
    raise SyntaxError
