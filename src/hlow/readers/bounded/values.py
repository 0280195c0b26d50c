"""Follows arithmetic on sizes, so that a size computed from others is a formula and not a new symbol."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from hlow.hlo import dtypes, ops, sizes
from hlow.hlo.ir import Node
from hlow.hlo.sizes import NeedsFixedSize
from hlow.readers.size_arrays import ON_INTEGERS, is_short, moved, nesting, only_moves, range_of

Known = tuple[int | None, ...]  # an array's elements in row-major order; None for one that the data decides

_MAX_NESTING, _MAX_FORMULA_LENGTH = 12, 1000


def _quotient(a: int, b: int) -> int | None:
    """HLO rounds towards zero, and a formula down."""
    return a // b if sizes.least(a) >= 0 and sizes.least(b) > 0 else None


def _is_equal(a: int, b: int) -> bool:
    return a == b or (a <= b and a >= b)


_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **ON_INTEGERS,
    ops.DIVIDE: _quotient,
    ops.REMAINDER: lambda a, b: None if _quotient(a, b) is None else a % b,
}
_LOGIC: dict[Any, Callable[..., Any]] = {
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.NOT: operator.not_,
    ops.CONVERT: bool,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "EQ": _is_equal,
    "NE": lambda a, b: not _is_equal(a, b),
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}


def known_elements(node: Node, known: Mapping[Node, Known]) -> Known | None:
    """What is known of a short array of integers, given what is known of its operands."""
    if not is_short(node):
        return None
    if node.op is ops.CONSTANT:
        return None if node.attrs["value"] is None else tuple(map(int, node.value.flat))
    if node.op is ops.SIZE:
        return (node.attrs["size"],)
    if not any(x in known for x in node.operands) or not all(map(is_short, node.operands)):
        return None
    operands = [known.get(x, (None,) * x.array.size) for x in node.operands]
    if only_moves(node):
        return moved(node, operands)
    if node.op in (ops.GATHER, ops.DYNAMIC_SLICE) and node.attrs["sizes"] == (1,):
        return _picked(node, *operands)
    if node.op is ops.SELECT:
        return tuple(None if flag is None else a if flag else b for flag, a, b in zip(*operands))
    if node.op is ops.REDUCE and not node.rank:
        combiner = node.attrs["to_apply"]
        if set(combiner.root.operands) != set(combiner.parameters):
            return None
        combine = functools.partial(_element, combiner.root)
        return (functools.reduce(combine, operands[0], operands[1][0]),)
    return tuple(_element(node, *row) for row in zip(*operands)) if ops.is_elementwise(node) else None


def _picked(node: Node, vector: Known, indices: Known) -> Known | None:
    numbers = [index for index in indices if type(index) is int]
    if not len(numbers) == len(indices) == node.array.size:
        return None
    return tuple(vector[min(max(index, 0), len(vector) - 1)] for index in numbers)


def _element(node: Node, *operands: int | None) -> int | None:
    function = (_LOGIC if node.dtype is dtypes.PRED else _ARITHMETIC).get(node.op)
    if node.op is ops.COMPARE:
        function = _COMPARISONS[node.attrs["direction"]]
    if function is None or None in operands:
        return None
    try:
        value = function(*operands)
    except NeedsFixedSize:
        return None
    if value is None or isinstance(value, bool):
        return None if value is None else int(value)
    if len(repr(value)) > _MAX_FORMULA_LENGTH or nesting(value) > _MAX_NESTING:
        return None
    cannot_wrap = sizes.least(value) in range_of(node) and sizes.greatest(value) in range_of(node)
    return value if cannot_wrap else None
