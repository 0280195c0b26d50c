"""Winograd's minimal filtering, for 3 x 3 convolutions of stride 1: F(2x2, 3x3) and F(4x4, 3x3).

The image is cut into tiles that overlap by two. Each tile and each filter is evaluated at a few points, along
the rows and then the columns. One matmul over the features for each pair of points, and interpolating back,
give 4 results for 16 products, or 16 for 36. The direct way takes 9 for each.

Each transform is a stack of sums of slices, with the features last, so its vectors run along them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import ConvDims, DotDims, Padding, WindowDim
from hlow.hlo.formulas.expression import Term, stack
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.passes.fold import rearranged_constant
from hlow.passes.relaxed.constants import Array, transformed_constant
from hlow.passes.relaxed.offers import Offer, map_cycles, memory_cycles, product_cycles
from hlow.target.gpu import Gpu
from hlow.target.machine import Machine

Matrix = Sequence[Sequence[float]]


class _Scheme(NamedTuple):
    """Along one axis, results = interpolation @ ((evaluation @ taps) * (spreading @ tile))."""

    spreading: Matrix
    evaluation: Matrix
    interpolation: Matrix
    instructions: int  # of a transform along both axes, for each value at a pair of points

    @property
    def points(self) -> int:
        return len(self.spreading)

    @property
    def side(self) -> int:
        """Of a tile of the result."""
        return len(self.interpolation)


def _scheme(points: Sequence[int], instructions: int) -> _Scheme:
    """Toom-Cook's, at these points and infinity. The fractions all go to the filter."""

    def with_roots(roots: Sequence[int]) -> list[float]:
        coefficients = np.polynomial.polynomial.polyfromroots(roots).tolist()
        return [*coefficients, *[0.0] * (len(points) - len(roots))]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [[other for other in points if other != point] for point in points]
    weights = [math.prod(point - other for other in rest) for point, rest in zip(points, others)]
    evaluation = powers(3) / np.array([*weights, 1])[:, None]
    spreading = [*map(with_roots, others), with_roots(points)]
    return _Scheme(spreading, evaluation.tolist(), powers(len(points) - 1).T.tolist(), instructions)


_SCHEMES = _scheme((0, 1, -1), 10), _scheme((0, 1, -1, 2, -2), 18)
_FEATURES_LAST = ConvDims(0, 3, (1, 2), 2, 3, (0, 1), 0, 3, (1, 2))
_WINDOW = (WindowDim(3), WindowDim(3))
_SMALL_MATMULS = 1.15  # times the cycles at the peak: their sums are a ninth as long as the convolution's
_BY_POINTS = DotDims((5,), (2,), (0, 1), (0, 1))


def _times(matrix: Matrix, parts: Sequence[Term], axis: int) -> Term:
    """matrix @ parts, stacked along a new axis. Terms of equal weight share a multiplication."""

    def combined(row: Sequence[float]) -> Term:
        total = None
        for weight in sorted({abs(x) for x in row} - {0}):
            (sign, group), *rest = sorted(
                ((x / weight, part) for x, part in zip(row, parts) if abs(x) == weight), key=lambda x: -x[0]
            )
            for other, part in rest:
                group = group + part if other == sign else group - part
            if total is None:
                total = group if sign * weight == 1 else group * (sign * weight)
            else:
                scaled = group if weight == 1 else group * weight
                total = total + scaled if sign > 0 else total - scaled
        assert total is not None
        return total

    return stack(map(combined, matrix), axis)


def _layers(x: Term, axis: int) -> list[Term]:
    return [x.at(axis, index) for index in range(x.dims[axis])]


def _image_at_points(image: Node, scheme: _Scheme, tiles: Sequence[int]) -> Node:
    """[point down][point across][batch][tile down][tile across][feature]"""

    def phases(x: Term, axis: int, count: int) -> list[Term]:
        reach = (count - 1) * scheme.side + 1
        starts = range(scheme.points)
        return [Term(build.slice_along(x.node, axis, start, start + reach, scheme.side)) for start in starts]

    edges = [Padding(0, count * scheme.side + 2 - size) for count, size in zip(tiles, image.dims[1:])]
    whole = build.pad(image, build.constant(0, image.dtype), [Padding(), *edges, Padding()])
    down = _times(scheme.spreading, phases(Term(whole).to(dtypes.F32), 1, tiles[0]), 0)
    return _times(scheme.spreading, phases(down, 3, tiles[1]), 1).node


def _filter_at_points(taps: Node, scheme: _Scheme) -> Node:
    """[point down][point across][input][output]"""

    def evaluated(value: Array) -> Array:
        matrix = np.array(scheme.evaluation)
        return np.tensordot(np.kron(matrix, matrix), value.reshape(9, *value.shape[2:]).astype(float), 1)

    if rearranged_constant(taps):
        dims = (scheme.points, scheme.points, *taps.dims[2:])
        return transformed_constant(taps, lambda value: evaluated(value).astype(np.float32).reshape(dims))
    down = _times(scheme.evaluation, _layers(Term(taps).to(dtypes.F32), 0), 0)
    return _times(scheme.evaluation, _layers(down, 1), 1).node


def _convolved(node: Node, scheme: _Scheme, tiles: Sequence[int]) -> Node:
    (image, taps), (batch, _, _, outputs) = node.operands, node.dims
    products = build.dot(_image_at_points(image, scheme, tiles), _filter_at_points(taps, scheme), _BY_POINTS)
    # [point across][batch][tile down][row][tile across][feature], and then each tile gets its columns.
    down = _times(scheme.interpolation, _layers(Term(products), 0), 3)
    whole = _times(scheme.interpolation, _layers(down, 0), 4)
    whole = whole.reshaped((batch, *(count * scheme.side for count in tiles), outputs))
    return build.slice_(whole.node, (0, 0, 0, 0), node.dims)


def _offer(node: Node, scheme: _Scheme, machine: Machine) -> Offer:
    taps, (batch, *space, _) = node.operands[1], node.dims
    tiles = [math.ceil(size / scheme.side) for size in space]
    points = scheme.points, scheme.points
    image, filters = (
        build.parameter(0, ArrayShape(dtypes.F32, dims))
        for dims in ((*points, batch, *tiles, taps.dims[2]), (*points, *taps.dims[2:]))
    )
    products = build.dot(image, filters, _BY_POINTS)
    # The filters grow up to four times, and a small image reads them too seldom to hide that.
    fetching = memory_cycles(filters.array.nbytes)
    cycles = max(_SMALL_MATMULS * product_cycles(products, machine), fetching)
    cycles += map_cycles(image.array.size + products.array.size, scheme.instructions, machine)
    if not rearranged_constant(taps):
        cycles += map_cycles(filters.array.size, scheme.instructions, machine) + fetching
    name = f"Winograd F({scheme.side}x{scheme.side}, 3x3)"
    return Offer(name, cycles, functools.partial(_convolved, node, scheme, tiles))


def offer(node: Node, machine: Machine) -> Offer | None:
    """The costs are a CPU's, whose caches hold the transformed tiles."""
    if node.op is not ops.CONVOLUTION or isinstance(machine, Gpu) or "high" in node.attrs["precision"]:
        return None
    is_plain = node.attrs["window"] == _WINDOW and node.attrs["feature_group_count"] == 1
    # Beyond an edge that varies lies any value at all, which a tile would mix into its real results.
    if not is_plain or node.conv_dims != _FEATURES_LAST or node.attrs.get("has_varying_edges"):
        return None
    return min((_offer(node, scheme, machine) for scheme in _SCHEMES), key=lambda each: each.cycles)
