"""Finds the blocks of a region that a mask keeps from every sink, and writes the check that it truly does.

Masked terms vanish only for ordinary numbers: zero times an infinite value is NaN, and a finite stand-in
for -inf counts in a row whose scores are as low. So bounds are worked out for each block twice. With
ordinary numbers for the inputs, they choose what to skip. With the real ones, and the row statistics as
found without those blocks, they prove that no term was lost. If they do not, the region is computed again
in full.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import inlined
from hlow.hlo.shapes import ArrayShape, ceil_div
from hlow.passes.strips.axes import combining_op
from hlow.passes.strips.bounds import FLOATS, Bounds, bounds_of, unknown
from hlow.passes.strips.limits import Limits
from hlow.passes.strips.region import Region, Step
from hlow.reference import evaluate

_ORDINARY = (1, 2)  # bounds that stand for any float input
_LEAST_SAVING = 1 / 5
_MOST_COLUMN_BLOCKS = 256


class Band(NamedTuple):
    """Some rows, and the columns that they need."""

    rows: range
    columns: range


class Skipping(NamedTuple):
    rows: int  # labels
    columns: int
    bands: list[Band]
    measured: list[Node]  # the inputs and sinks whose least and greatest elements `proof` takes
    proof: Computation

    def is_exact(self, values: Mapping[Node, Node]) -> Node:
        ends = [
            build.reduce(op, values[x], initial, range(x.rank))
            for x in self.measured
            for op, initial in ((ops.MINIMUM, math.inf), (ops.MAXIMUM, -math.inf))
        ]
        return inlined(self.proof, ends).value


def find_skipping(region: Region, limits: Limits) -> Skipping | None:
    if limits.skipping_from is None:
        return None
    sizes = region.sizes
    long = [label for label in sizes if sizes[label] >= limits.skipping_from][-2:]
    if len(long) < 2:
        return None
    rows, columns = long if long[0] in region.cuttable else reversed(long)
    if rows not in region.cuttable or not _can_be_bounded(region, rows, columns):
        return None
    # Each band is a copy of the code. Under a causal mask four save 3/8 of the work, and eight save 7/16.
    count = 8 if sizes[rows] >= 4 * limits.skipping_from else 4
    edges = {
        rows: _edges(sizes[rows], count, limits.rows),
        columns: _edges(sizes[columns], _MOST_COLUMN_BLOCKS, limits.columns),
    }
    blocks = _Blocks(region, edges)
    ordinary = [np.array(end, x.dtype.numpy) for x in blocks.measured for end in _ORDINARY]
    vanishing = evaluate(Computation("vanishing", blocks.parameters, blocks.vanishes), ordinary)
    bands, is_kept = [], np.zeros(blocks.dims, bool)
    for n, (start, stop) in enumerate(pairwise(edges[rows])):
        needed = np.flatnonzero(~vanishing[n]).tolist() or [0]
        is_kept[n, needed[0] : needed[-1] + 1] = True
        bands.append(
            Band(range(start, stop), range(edges[columns][needed[0]], edges[columns][needed[-1] + 1]))
        )
    work = sum(len(band.rows) * len(band.columns) for band in bands)
    if work > (1 - _LEAST_SAVING) * sizes[rows] * sizes[columns]:
        return None
    proved = build.reduce(ops.AND, build.make(ops.OR, blocks.vanishes, build.constant(is_kept)), True, (0, 1))
    return Skipping(
        rows, columns, bands, list(blocks.measured), Computation("proof", blocks.parameters, proved)
    )


def _edges(size: int, count: int, multiple: int) -> list[int]:
    return [*range(0, size, ceil_div(size, count * multiple) * multiple), size]


def _has_bounds(dtype: DType) -> bool:
    return dtype in FLOATS or dtype.is_integer or dtype is dtypes.PRED


def _can_be_bounded(region: Region, rows: int, columns: int) -> bool:
    for step in region.steps:
        if step.node.is_tuple or not _has_bounds(step.node.dtype):
            return False
        # The proof measures only sinks, so it knows nothing of a statistic that is recomputed.
        if step not in region.sinks and (step.reduces(rows) or step.reduces(columns)):
            return False
        # Such a mask may rule out whole rows, as for padding. The proof would then fail on every call.
        masks_rows = not step.axes and not step.node.dtype.is_float and rows in step.labels
        if masks_rows and step.node.op is not ops.CONSTANT:
            return False
    return all(
        sink.node.op in (ops.DOT, ops.REDUCE)
        and all(x.dtype in FLOATS for x in sink.node.operands)
        and (sink.reduces(rows) or sink.reduces(columns))
        and combining_op(sink.node) in (ops.ADD, ops.MAXIMUM)
        for sink in region.sinks
    )


class _Blocks:
    """Bounds on every step, each an array with an element for each block of rows and columns."""

    def __init__(self, region: Region, edges: dict[int, list[int]]) -> None:
        self._edges = edges
        self.dims = tuple(len(each) - 1 for each in edges.values())
        self.parameters: list[Node] = []
        self.measured: dict[Node, Bounds] = {}
        self._bounds: dict[Step, Bounds] = {}
        self.vanishes = build.full(self.dims, True, dtypes.PRED)
        read = {operand for step in region.steps for operand in step.operands}
        for step in region.steps:
            if step in region.sinks:
                self.vanishes = build.make(ops.AND, self.vanishes, self._adds_nothing(step))
            if step in read:
                self._bounds[step] = self._measure(step.node) if step in region.sinks else self._of(step)

    def _adds_nothing(self, sink: Step) -> Node:
        x, y = (self._bounds[operand] for operand in sink.operands)
        if sink.node.op is ops.DOT:
            either = [build.make(ops.AND, a.is_zero, b.is_finite) for a, b in ((x, y), (y, x))]
            return build.make(ops.OR, *either)
        if combining_op(sink.node) is ops.ADD:
            return x.is_zero
        return build.compare("LT", x.high, self._measure(sink.node).low)

    def _measure(self, node: Node) -> Bounds:
        if node not in self.measured:
            ends = [build.parameter(len(self.parameters) + n, ArrayShape(node.dtype)) for n in range(2)]
            self.parameters += ends
            self.measured[node] = Bounds(*(build.broadcast(end, self.dims, ()) for end in ends))
        return self.measured[node]

    def _of(self, step: Step) -> Bounds:
        node = step.node
        if node.op is ops.IOTA:
            axis = node.attrs["dimension"]
            if not node.dtype.is_float and node.dims[axis] - 1 > node.dtype.bounds[1]:
                return unknown(node.dtype, self.dims)
            numbers = np.arange(node.dims[axis]).astype(node.dtype.numpy)
            return self._of_array(numbers, [step.labels[axis]], node)
        if node.op is ops.CONSTANT and node.attrs["value"] is not None:
            return self._of_array(node.value, list(step.labels), node)
        if step.axes:
            return bounds_of(node, [self._bounds[x] for x in step.operands], self.dims)
        return self._measure(node) if node.dtype.is_float else unknown(node.dtype, self.dims)

    def _of_array(self, array: np.ndarray[Any, Any], labels: list[int | None], node: Node) -> Bounds:
        ends = []
        for extreme in np.minimum, np.maximum:
            present = [label for label in self._edges if label in labels]
            end = np.moveaxis(array, [labels.index(label) for label in present], range(len(present)))
            with np.errstate(invalid="ignore"):
                end = extreme.reduce(end, tuple(range(len(present), array.ndim)))
                for axis, label in reversed(list(enumerate(present))):
                    end = extreme.reduceat(end, self._edges[label][:-1], axis)
            along = [n for n, label in enumerate(self._edges) if label in present]
            ends.append(build.broadcast(build.constant(end, node.dtype), self.dims, along))
        return Bounds(*ends)
