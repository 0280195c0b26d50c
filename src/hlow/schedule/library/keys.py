"""Turns comparators into keys: unsigned integers whose order is the one that is wanted."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import ml_dtypes

from hlow.hlo import ops
from hlow.hlo.dtypes import PRED, DType
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import ArrayShape
from hlow.passes.cse import cse_key

# Finding the order of the keys takes time cubic in their number.
_MOST_KEYS = 24

# For each direction, its answer when the left side is less than, equal to and greater than the right.
_ANSWERS = {
    "LT": (True, False, False),
    "LE": (True, True, False),
    "EQ": (False, True, False),
    "NE": (True, False, True),
    "GE": (False, True, True),
    "GT": (False, False, True),
}
_LESS, _EQUAL, _GREATER = range(3)


class KeyOrder(NamedTuple):
    """How values of one real type are ordered."""

    dtype: DType
    descending: bool
    total: bool  # otherwise the two zeros are equal, and every NaN is the greatest value

    @property
    def bits(self) -> int:
        """The key's width. The smallest floats go by their value as an f32, whose low bits are zero."""
        if self.dtype.is_float and self.dtype.bits < 16:
            return 9 + max(int(ml_dtypes.finfo(self.dtype.numpy).nmant), 1)
        return self.dtype.bits

    @property
    def key_bytes(self) -> int:
        return 4 if self.bits <= 32 else 8

    def __str__(self) -> str:
        return f"{self.dtype} {'descending' if self.descending else 'ascending'}"


class Key(NamedTuple):
    value: Node  # of the comparator, computed from its even parameters
    order: KeyOrder


class _Comparison(NamedTuple):
    """A node that compares one function of the left element with the same function of the right."""

    function: tuple[int, bool]  # its number, and whether floats are in total order
    answers: tuple[bool, ...]


def _comparisons(comparator: Computation) -> tuple[dict[Node, _Comparison], dict[tuple[int, bool], Node]]:
    """The comparisons, and for each function the node that applies it to the left element."""
    left, right = 1, 2
    sides: dict[Node, int] = {}
    numbers: dict[Node, int] = {}  # equal for nodes that differ only in their side
    known: dict[Hashable, int] = {}
    comparisons: dict[Node, _Comparison] = {}
    functions: dict[tuple[int, bool], Node] = {}
    for node in comparator.nodes:
        identity: Hashable
        if node.op is ops.PARAMETER:
            identity, is_right = divmod(node.attrs["number"], 2)
            sides[node] = right if is_right else left
        else:
            identity = cse_key(node, tuple(numbers[operand] for operand in node.operands))
            sides[node] = 0
            for operand in node.operands:
                sides[node] |= sides[operand]
        numbers[node] = known.setdefault(identity, len(known))
        if node.op is ops.COMPARE:
            x, y = node.operands
            if numbers[x] == numbers[y] and {sides[x], sides[y]} == {left, right} and not x.dtype.is_complex:
                function = numbers[x], x.dtype.is_float and node.attrs["total_order"]
                answers = _ANSWERS[node.attrs["direction"]]
                comparisons[node] = _Comparison(function, answers if sides[x] == left else answers[::-1])
                functions[function] = x if sides[x] == left else y
    return comparisons, functions


def _verdict(
    comparator: Computation, comparisons: dict[Node, _Comparison], relations: dict[tuple[int, bool], int]
) -> bool | None:
    """What the comparator answers, if these relations between its keys are enough to tell."""
    truth: dict[Node, bool | None] = {}
    for node in comparator.nodes:
        inputs = [truth[operand] for operand in node.operands]
        result = None
        if node in comparisons:
            function, answers = comparisons[node]
            result = answers[relations[function]] if function in relations else None
        elif node.op is ops.CONSTANT and node.dtype is PRED:
            result = bool(node.attrs["value"])
        elif node.op in (ops.AND, ops.OR):
            decisive = node.op is ops.OR
            if decisive in inputs or None not in inputs:
                result = decisive if decisive in inputs else not decisive
        elif node.op is ops.SELECT and inputs[0] is not None:
            result = inputs[1] if inputs[0] else inputs[2]
        elif node.op is ops.NOT and inputs[0] is not None:
            result = not inputs[0]
        elif node.op is ops.XOR and None not in inputs:
            result = inputs[0] != inputs[1]
        truth[node] = result
    return truth[comparator.root]


def find_keys(comparator: Computation) -> list[Key] | None:
    """The keys, most significant first, if the comparator is a strict lexicographic order of some."""
    if any(not isinstance(node.shape, ArrayShape) or node.rank for node in comparator.nodes):
        return None
    comparisons, functions = _comparisons(comparator)
    if len(functions) > _MOST_KEYS:
        return None
    keys: list[Key] = []
    ties: dict[tuple[int, bool], int] = {}
    while _verdict(comparator, comparisons, ties) is not False:
        for function, value in functions.items():
            less = _verdict(comparator, comparisons, {**ties, function: _LESS})
            greater = _verdict(comparator, comparisons, {**ties, function: _GREATER})
            if {less, greater} == {True, False}:
                keys.append(Key(value, KeyOrder(value.dtype, bool(greater), total=function[1])))
                ties[function] = _EQUAL
                del functions[function]
                break
        else:
            return None
    return keys or None
