"""Follows arithmetic on sizes, so that a size computed from others is a formula and not a new symbol."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hlow.hlo import dtypes, ops, sizes
from hlow.hlo.ir import Node
from hlow.hlo.limits import MAX_RANK
from hlow.hlo.sizes import NeedsFixedSize, Size

Known = tuple[int | None, ...]  # an array's elements in row-major order; None for one that the data decides

_MOST_ELEMENTS = 2 * MAX_RANK  # a table of padding
# Finding a formula's range takes time that doubles with each min or max in it, and brackets count those.
_MOST_BRACKETS, _LONGEST_FORMULA = 12, 1000


def _quotient(a: int, b: int) -> int | None:
    """HLO rounds towards zero, and a formula down."""
    return a // b if sizes.least(a) >= 0 and sizes.least(b) > 0 else None


def _is_equal(a: int, b: int) -> bool:
    return a == b or (a <= b and a >= b)


_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.NEGATE: operator.neg,
    ops.ABS: abs,
    ops.DIVIDE: _quotient,
    ops.REMAINDER: lambda a, b: None if _quotient(a, b) is None else a % b,
    ops.MAXIMUM: sizes.maximum,
    ops.MINIMUM: sizes.minimum,
    ops.CLAMP: lambda low, x, high: sizes.minimum(sizes.maximum(x, low), high),
    ops.CONVERT: lambda x: x,
    ops.COPY: lambda x: x,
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
    if not _is_short(node):
        return None
    if node.op is ops.CONSTANT:
        return None if node.attrs["value"] is None else tuple(map(int, node.value.flat))
    if node.op is ops.SIZE:
        return (node.attrs["size"],)
    if not any(x in known for x in node.operands) or not all(map(_is_short, node.operands)):
        return None
    operands = [known.get(x, (None,) * x.array.size) for x in node.operands]
    if (places := _places_read(node, operands)) is not None:
        pool = [element for operand in operands for element in operand]
        return tuple(pool[place] for place in places.flat)
    if node.op is ops.SELECT:
        return tuple(None if flag is None else a if flag else b for flag, a, b in zip(*operands))
    if node.op is ops.REDUCE and not node.rank:
        combiner = node.attrs["to_apply"]
        if set(combiner.root.operands) != set(combiner.parameters):
            return None
        combine = functools.partial(_element, combiner.root)
        return (functools.reduce(combine, operands[0], operands[1][0]),)
    return tuple(_element(node, *row) for row in zip(*operands)) if ops.is_elementwise(node) else None


def _is_short(node: Node) -> bool:
    if node.is_tuple or not (node.dtype.is_integer or node.dtype is dtypes.PRED):
        return False
    return not any(isinstance(size, Size) for size in node.dims) and node.array.size <= _MOST_ELEMENTS


def _places_read(node: Node, operands: list[Known]) -> Any:
    """For an op that only moves elements, where each one lies among all the operands' elements."""
    ends = np.cumsum([len(operand) for operand in operands])
    places = [np.arange(end - x.array.size, end).reshape(x.dims) for x, end in zip(node.operands, ends)]
    attrs = node.attrs
    if node.op in (ops.RESHAPE, ops.COPY):
        return places[0]
    if node.op is ops.CONCATENATE:
        return np.concatenate(places, attrs["dimension"])
    if node.op is ops.BROADCAST and places[0].size == 1:
        return np.zeros(node.dims, int)
    if node.op is ops.SLICE:
        ranges: Any = (..., *map(slice, attrs["starts"], attrs["limits"], attrs["strides"]))
        return places[0][ranges]
    picks_elements = node.op in (ops.GATHER, ops.DYNAMIC_SLICE) and attrs["sizes"] == (1,)
    if picks_elements and len(operands[1]) == node.array.size and all(type(x) is int for x in operands[1]):
        return np.clip(np.array(operands[1], int), 0, places[0].size - 1)
    return None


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
    if len(formula := repr(value)) > _LONGEST_FORMULA or formula.count("(") > _MOST_BRACKETS:
        return None
    is_signed = node.dtype.kind == "signed"
    span = 2 ** (node.dtype.bits - is_signed)
    may_wrap = sizes.least(value) < -span * is_signed or sizes.greatest(value) >= span
    return None if may_wrap else value
