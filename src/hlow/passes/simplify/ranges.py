"""Bounds on integer values, from a short look at how they are made."""

from __future__ import annotations

from collections.abc import Mapping

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.passes.fold import GROWTH_LIMIT

Range = tuple[int, int]  # both ends included

_DEPTH = 6
_ACCEPTED = {"LT": "LT", "EQ": "EQ", "GT": "GT", "NE": "LT GT", "LE": "LT EQ", "GE": "GT EQ"}
_SUBSETS = {ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.REVERSE, ops.SLICE, ops.DYNAMIC_SLICE}


def compare_ranges(direction: str, left: Range, right: Range) -> bool | None:
    """The answer of a comparison, if it is the same for all numbers in the two ranges."""
    (least, most), (low, high) = left, right
    if least < high and most > low:
        return None
    orders = {"LT": least < high, "EQ": least <= high and low <= most, "GT": most > low}
    answers = {order in _ACCEPTED[direction] for order, possible in orders.items() if possible}
    return answers.pop() if len(answers) == 1 else None


def value_range(node: Node, given: Mapping[Node, Range] | None = None, depth: int = _DEPTH) -> Range:
    """Bounds on every element of an integer or pred array. `given` holds bounds known from elsewhere."""
    if given and node in given:
        return given[node]
    lowest, highest = node.dtype.bounds
    found = _unwrapped_range(node, given, depth - 1) if depth else None
    return found if found and lowest <= found[0] and found[1] <= highest else (lowest, highest)


def _unwrapped_range(node: Node, given: Mapping[Node, Range] | None, depth: int) -> Range | None:
    op = node.op
    if op is ops.CONSTANT:
        value = node.attrs["value"]
        if value is None or not 0 < value.size <= GROWTH_LIMIT:
            return None
        numbers = node.value.ravel().tolist()
        return int(min(numbers)), int(max(numbers))
    if op is ops.IOTA:
        return 0, node.dims[node.attrs["dimension"]] - 1
    if op in _SUBSETS or (op is ops.CONVERT and node.operands[0].dtype.is_integer):
        return value_range(node.operands[0], given, depth)
    if op not in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY):
        return None
    # The right operand is usually a constant, and without a bound on it the left one tells nothing.
    low, high = value_range(node.operands[1], given, depth)
    if (low, high) == node.dtype.bounds:
        return None
    least, most = value_range(node.operands[0], given, depth)
    if op is ops.MULTIPLY:
        corners = least * low, least * high, most * low, most * high
        return min(corners), max(corners)
    return (least + low, most + high) if op is ops.ADD else (least - high, most - low)
