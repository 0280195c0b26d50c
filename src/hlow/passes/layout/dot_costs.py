"""Roughly how many cycles a dot takes on a core, given the order in which each array holds its axes.

The figures are fitted to the times of every arrangement of 330 random einsums, with AVX2 and AVX-512.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from hlow.target.matrix_units import has_few_columns, has_few_rows

_STEP = 0.75  # one vector multiply-add
_BLOCK_SIDE = 8  # the least that a transpose through registers needs
_LINE = 16  # elements


class EinsumAxis(NamedTuple):
    number: int
    size: int


AxisOrder = tuple[EinsumAxis, ...]  # outermost first


class Arrangement(NamedTuple):
    left: AxisOrder
    right: AxisOrder
    result: AxisOrder


def volume(axes: Collection[EinsumAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def _run(order: AxisOrder, *others: AxisOrder) -> AxisOrder:
    """The order's last axes, as far as they are adjacent in the others too."""
    run = order[-1:]
    for axis in reversed(order[:-1]):
        if any(each.index(axis) + 1 != each.index(run[0]) for each in others):
            break
        run = axis, *run
    return run


def _copy_cycles(source: AxisOrder, target: AxisOrder) -> float:
    """For each element."""
    if source == target:
        return 0
    runs = volume(_run(source, target)), volume(_run(target, source))
    if source[-1] == target[-1]:  # Whole runs move, and each takes some starting.
        return 0.7 + 5.5 / runs[0]
    # A transpose goes in blocks if both sides are long, by gathers if one is, and else an element at a time.
    return 1.6 if min(runs) >= _BLOCK_SIDE else 2.1 if max(runs) >= _BLOCK_SIDE else 3.2


def _scattered(order: AxisOrder, axis: EinsumAxis) -> float:
    """How much slower it is to read along this axis, whose steps waste the rest of each line."""
    return math.sqrt(min(volume(order[order.index(axis) + 1 :]), _LINE))


def _product_cycles(arrangement: Arrangement, lanes: int) -> float:
    left, right, result = arrangement
    rows, columns = (tuple(axis for axis in result if axis not in other) for other in (right, left))
    depths = tuple(axis for axis in left if axis not in result)
    column, depth = _run(columns, right), _run(depths, right, left)
    width, products, terms = volume(column), volume({*left, *right}), volume(depths)
    is_thin = has_few_rows(volume(rows), terms) or has_few_columns(volume(columns), terms, lanes)
    if is_thin and left[-1] == right[-1] == depth[-1] and volume(depth) >= 2 * lanes:
        return least_cycles(arrangement, lanes) + 2 * volume(result)  # Each dot product adds up its lanes.

    steps = products / width * math.ceil(width / lanes)
    loading_left = 0.2 if width <= lanes else 0  # A tile of one vector uses each of the left's values once.
    starting_runs, storing_sums = 0.3 / volume(depth), 6 / terms
    cycles = steps * (_STEP + loading_left + starting_runs + storing_sums)

    # For each element, to pack or read each factor: least along its minor axis, and most across its lines.
    if right[-1] == column[-1]:
        reading_right = 0.5 * max(lanes / width, 1)
    else:
        is_blocked = right[-1] == depth[-1] and min(width, volume(depth)) >= _BLOCK_SIDE
        reading_right = 0.9 * (1 if is_blocked else _scattered(right, column[-1]))
    reading_left = (
        0.2 if left[-1] == depth[-1] else 0.5 if left[-1] in rows else 0.6 * _scattered(left, depth[-1])
    )
    for order, reading in (left, reading_left), (right, reading_right):
        is_batch_minor = all(order[-1] in each for each in arrangement)  # Then a line is fetched many times.
        refetching = 0.08 * min(order[-1].size, _LINE) if is_batch_minor else 0
        cycles += volume(order) * (reading + refetching)
    return cycles


def least_cycles(arrangement: Arrangement, lanes: int) -> float:
    """With full vectors, and each operand read once where it lies."""
    left, right, _ = arrangement
    return _STEP * volume({*left, *right}) / lanes + 0.2 * (volume(left) + volume(right))


def cycles(given: Arrangement, used: Arrangement, lanes: int) -> float:
    """With the copies that take the operands from the given orders to those used, and the result back."""
    given, used = (
        Arrangement(*(tuple(axis for axis in order if axis.size > 1) for order in each))
        for each in (given, used)
    )
    left, right, result = (volume(old) * _copy_cycles(old, new) for old, new in zip(given, used))
    return _product_cycles(used, lanes) + left + right + 0.6 * result  # The result is still in the cache.
