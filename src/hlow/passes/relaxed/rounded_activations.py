"""Rounds what multiplies integer weights to 8 bits, so that the products run on an integer unit.

    dot(x, codes * scale + offset) -> sum over groups of (dot(q, codes) * scale + sum(q) * offset) * step

where x is about q * step. A group is a run of the depth that shares a scale, and perhaps all of it. Each of
x's rows has a step for each group.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Dims, DotDims
from hlow.hlo.formulas.expression import Term, apply
from hlow.hlo.ir import Node
from hlow.hlo.iteration import VIEWS, is_pointwise
from hlow.hlo.shapes import argsort
from hlow.passes.fold import rearranged_constant
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.relaxed.dequantisations import Dequantisation, dequantisation_of
from hlow.passes.relaxed.offers import Offer, map_cycles, memory_cycles, product_cycles, stand_in
from hlow.target.machine import Machine

_LARGEST_CODE = 127
_DEEPEST = (2**31 - 1) // (128 * 255)  # A longer sum could overflow.
# With fewer, f32 multiply-adds keep up with the memory that brings the codes.
_FEWEST_ROWS = 8
_ROUNDING = 16  # instructions for each activation: its share of a maximum, a division, and narrowing
_UNPACKING = 12  # more than in f32, for each code that must be worked out and then put into a word
_SCALING = 10  # for each group's sum: it is stored, loaded, converted, scaled twice and added
_OFFSETTING = 2
_TILE_BYTES = 24 * 64 * 4  # of one group's sums, in the smallest tile that repays reading its factors


class _Axes(NamedTuple):
    """A factor whose depth is cut into groups: its dimensions then, and their numbers by role."""

    dims: Dims
    batch: Dims
    groups: Dims
    free: Dims
    summed: Dims

    @staticmethod
    def of(x: Node, batch: Dims, contracting: Dims, runs: Dims) -> _Axes:
        dims: list[int] = []
        outer, inner = {}, {}
        for axis, size in enumerate(x.dims):
            run = runs[contracting.index(axis)] if axis in contracting else 0
            if run != size:
                outer[axis] = len(dims)
                dims.append(size // max(run, 1))
            if run > 1 or run == size:
                inner[axis] = len(dims)
                dims.append(run)
        return _Axes(
            tuple(dims),
            tuple(outer[axis] for axis in batch),
            tuple(outer[axis] for axis in contracting if axis in outer),
            tuple(place for axis, place in outer.items() if axis not in batch + contracting),
            tuple(inner[axis] for axis in contracting if axis in inner),
        )

    @property
    def kept(self) -> Dims:
        """The axes of a value for each group, in the order of the partial sums."""
        return self.batch + self.groups + self.free

    def size(self, axes: Dims) -> int:
        return math.prod(self.dims[axis] for axis in axes)

    def ordered(self, x: Node) -> Node:
        """x lacks the summed axes."""
        return build.transpose(x, map(sorted(self.kept).index, self.kept))

    def of_each_group(self, x: Node) -> Node:
        """x has the factor's dimensions, and is the same all through a group."""
        limits = [1 if axis in self.summed else size for axis, size in enumerate(self.dims)]
        first = build.slice_(build.reshape(x, self.dims), [0] * len(limits), limits)
        return self.ordered(build.reshape(first, (self.dims[axis] for axis in sorted(self.kept))))


def _rounded(x: Node, axes: _Axes) -> tuple[Node, Node]:
    """The integers, and the step of each group.

    A NaN or an infinity becomes the step, and so reaches the result. Zeros give 0 / 0, which converts to 0.
    """
    values = Term(build.reshape(build.convert(x, dtypes.F32), axes.dims))
    step = Term(build.reduce(ops.MAXIMUM, abs(values).node, 0, sorted(axes.summed))) / _LARGEST_CODE
    ratios = values / Term(build.broadcast(step.node, axes.dims, sorted(axes.kept)))
    return apply(ops.ROUND_NEAREST_EVEN, ratios).to(dtypes.S8).node, axes.ordered(step.node)


def _partial_sums(left: Node, right: Node, sides: list[_Axes]) -> Node:
    """[batch][groups][left's free axes][right's]"""
    first, second = sides
    dims = DotDims(first.summed, second.summed, first.batch + first.groups, second.batch + second.groups)
    return build.dot(build.reshape(left, first.dims), build.reshape(right, second.dims), dims, dtypes.S32)


def _in_integers(x: Node, x_axes: _Axes, weights: Dequantisation, axes: _Axes) -> Node:
    """[batch][x's free axes][the weights']"""
    codes, step = _rounded(x, x_axes)
    # Stored apart, they cannot draw the matmul into their fusion before the scales are ready. The partial
    # sums would then have to be stored instead.
    stored = build.pack(codes, range(codes.rank)) if axes.groups else codes
    sums = Term(_partial_sums(stored, weights.codes, [x_axes, axes])).to(dtypes.F32)
    shared = range(len(axes.batch + axes.groups))

    def for_rows(value: Node) -> Term:
        return Term(build.broadcast(value, sums.dims, range(value.rank)))

    def for_columns(value: Node) -> Term:
        columns = range(len(x_axes.kept), sums.node.rank)
        return Term(build.broadcast(axes.of_each_group(value), sums.dims, [*shared, *columns]))

    terms = sums * for_columns(weights.scale) if weights.scale else sums
    if weights.offset:
        # The sums are of what was rounded, so that a large zero point cancels as it does in the weights.
        totals = build.reduce(ops.ADD, build.convert(codes, dtypes.S32), 0, sorted(x_axes.summed))
        terms += for_rows(x_axes.ordered(build.convert(totals, dtypes.F32))) * for_columns(weights.offset)
    terms *= for_rows(step)
    return build.reduce(ops.ADD, terms.node, 0, shared[len(axes.batch) :]) if axes.groups else terms.node


def _with_weights_first(x: Node, x_axes: _Axes, weights: Dequantisation, axes: _Axes) -> Node:
    product = _in_integers(x, x_axes, weights, axes)
    batch, rows = len(axes.batch), len(x_axes.free)
    order = [*range(batch), *range(product.rank - rows, product.rank), *range(batch, product.rank - rows)]
    return build.transpose(product, argsort(order))


def _is_stored(codes: Node) -> bool:
    while codes.op in VIEWS:
        codes = codes.operands[0]
    return not is_pointwise(codes)


def offer(node: Node, machine: Machine) -> Offer | None:
    if node.op is not ops.DOT or "high" in node.attrs["precision"]:
        return None
    left, right = map(dequantisation_of, node.operands)
    if not (weights := left or right) or (left and right):
        return None
    side, dims = int(weights is right), node.dot_dims
    x = node.operands[1 - side]
    if rearranged_constant(x):  # Then those are the weights, and the integers are data, such as pixels.
        return None
    contracting, batches = dims[:2], dims[2:]
    runs = tuple(map(weights.run, contracting[side]))
    x_axes, axes = (_Axes.of(node.operands[n], batches[n], contracting[n], runs) for n in (1 - side, side))
    if x_axes.size(x_axes.free) < _FEWEST_ROWS or math.prod(runs) > _DEEPEST:
        return None
    sums = _partial_sums(stand_in(x, dtypes.S8), weights.codes, [x_axes, axes])
    if unit_of(sums, machine).left == dtypes.S32.name:
        return None
    cycles = product_cycles(sums, machine) + map_cycles(x.array.size, _ROUNDING, machine)
    cycles += map_cycles(sums.array.size, _SCALING + _OFFSETTING * bool(weights.offset), machine)
    if axes.size(axes.groups) * _TILE_BYTES > machine.l2_bytes:
        cycles += memory_cycles(2 * sums.array.nbytes)
    if not _is_stored(weights.codes):
        cycles += map_cycles(weights.codes.array.size, _UNPACKING, machine)
    how = f"in groups of {math.prod(runs)}" if axes.groups else "by row"
    make = partial(_in_integers if side else _with_weights_first, x, x_axes, weights, axes)
    return Offer(f"activations rounded to int8 {how}, for integer weights", cycles, make)
