"""Reduce and reduce-window.

Short reductions run from left to right. Long ones regroup as a tree, which the specification allows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.hlo import ops
from hlow.hlo.attributes import WindowDim
from hlow.hlo.ir import Computation, Node, Op
from hlow.reference.movement import pad
from hlow.reference.values import Apply, Array, Value, convert, one_or_tuple, widen

_LONGEST_IN_ORDER = 32
_ACCUMULATING: dict[Op | None, np.ufunc] = {ops.ADD: np.add, ops.MULTIPLY: np.multiply}


def sole_op(computation: Computation) -> Op | None:
    """The op of a computation that is just (a, b) -> op(a, b), in either order."""
    root = computation.root
    if len(root.operands) == 2 and set(root.operands) == set(computation.parameters):
        return root.op
    return None


class _Reducer:
    """Combines lists of arrays, one for each input. Sums and products of floats accumulate in 64 bits."""

    def __init__(self, apply: Apply, node: Node, operands: Sequence[Array]) -> None:
        self._apply, self._computation = apply, node.attrs["to_apply"]
        count = len(operands) // 2
        self._dtypes = [initial.dtype for initial in node.operands[count:]]
        is_inexact = self._dtypes[0].real.is_float
        self._ufunc = _ACCUMULATING.get(sole_op(self._computation)) if is_inexact else None
        arrays = [widen(x) if self._ufunc else x for x in operands]
        self.inputs, self.initial = arrays[:count], arrays[count:]

    def start(self, dims: Sequence[int]) -> list[Array]:
        return [np.broadcast_to(value, dims) for value in self.initial]

    def combine(self, left: list[Array], right: list[Array]) -> list[Array]:
        if self._ufunc:
            return [self._ufunc(left[0], right[0])]
        return self._apply(self._computation, left + right)

    def finish(self, totals: list[Array]) -> Value:
        return one_or_tuple([convert(total, dtype) for total, dtype in zip(totals, self._dtypes)])


def _take(arrays: Sequence[Array], index: tuple[Any, ...]) -> list[Array]:
    return [np.asarray(x[index]) for x in arrays]


def reduce(apply: Apply, node: Node, *operands: Array) -> Value:
    reducer = _Reducer(apply, node, operands)
    axes, dims = sorted(node.attrs["dimensions"]), operands[0].shape
    kept = [size for d, size in enumerate(dims) if d not in axes]
    length = math.prod(dims[d] for d in axes)
    rows = [np.moveaxis(x, axes, range(len(axes))).reshape(length, *kept) for x in reducer.inputs]
    while length > _LONGEST_IN_ORDER:
        paired = length // 2 * 2
        pairs = reducer.combine(_take(rows, np.index_exp[:paired:2]), _take(rows, np.index_exp[1:paired:2]))
        rows = [np.concatenate([x, row[paired:]]) for x, row in zip(pairs, rows)] if length % 2 else pairs
        length = len(rows[0])
    totals = reducer.start(kept)
    for position in range(length):
        totals = reducer.combine(totals, _take(rows, (position,)))
    return reducer.finish(totals)


def tap(window: Sequence[WindowDim], offsets: Sequence[int], positions: Sequence[int]) -> tuple[slice, ...]:
    """Selects, from a padded array, the element at these offsets within every window."""
    return tuple(
        slice(offset * dim.dilation, offset * dim.dilation + count * dim.stride, dim.stride)
        for dim, offset, count in zip(window, offsets, positions)
    )


def reduce_window(apply: Apply, node: Node, *operands: Array) -> Value:
    reducer, window = _Reducer(apply, node, operands), node.attrs["window"]
    positions = [dim.positions(size) for dim, size in zip(window, operands[0].shape)]
    sizes = [dim.size for dim in window]
    totals = reducer.start(positions)
    if 0 in positions:
        return reducer.finish(totals)
    padding = [dim.padding for dim in window]
    padded = [pad(x, initial, padding) for x, initial in zip(reducer.inputs, reducer.initial)]
    if math.prod(sizes) > _LONGEST_IN_ORDER:
        for axis in reversed(range(len(window))):
            padded = _slide(reducer, padded, axis, window[axis], positions[axis])
        return reducer.finish(reducer.combine(totals, padded))
    for offsets in np.ndindex(*sizes):
        totals = reducer.combine(totals, _take(padded, tap(window, offsets, positions)))
    return reducer.finish(totals)


def _slide(reducer: _Reducer, runs: list[Array], axis: int, dim: WindowDim, positions: int) -> list[Array]:
    """Reduces windows along one axis from runs of 1, 2, 4, ... elements, so that a scan is not quadratic."""
    before = (slice(None),) * axis
    totals: list[Array] = []
    covered, run = 0, 1
    while True:
        if dim.size & run:
            part = _take(runs, before + tap([dim], [covered], [positions]))
            totals = reducer.combine(totals, part) if totals else part
            covered += run
        if covered == dim.size:
            return totals
        gap = run * dim.dilation
        runs = reducer.combine(_take(runs, (*before, slice(-gap))), _take(runs, (*before, slice(gap, None))))
        run *= 2
