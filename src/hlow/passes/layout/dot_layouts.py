"""Rearranges a dot whose axes lie awkwardly, as in many an einsum, where that repays the copies it takes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.attributes import DotDims
from hlow.hlo.ir import Module, Node
from hlow.hlo.iteration import dot_axes, iteration
from hlow.passes.decoding import decoders_in
from hlow.passes.layout.dot_costs import Arrangement, AxisOrder, EinsumAxis, cycles, least_cycles, volume
from hlow.passes.layout.dot_transposes import rewrite_dots
from hlow.passes.layout.matmuls import as_matmul
from hlow.target.machine import Machine

_LEAST_PRODUCTS = 1 << 18
_LEAST_GAIN = 1.3  # The costs are rough, and a copy also keeps the dot from fusing with its neighbours.


class _Factor(NamedTuple):
    node: Node
    axes: AxisOrder

    @property
    def source(self) -> _Factor:
        """What it is read from, whose axes are in the order of memory."""
        x, axes = self
        while x.op is ops.TRANSPOSE:
            axes = tuple(axes[x.attrs["dimensions"].index(d)] for d in range(x.rank))
            x = x.operands[0]
        return _Factor(x, axes)

    def viewed(self, order: Sequence[EinsumAxis]) -> Node:
        return build.transpose(self.node, map(self.axes.index, order))

    def copied(self, order: AxisOrder) -> _Factor:
        return _Factor(build.pack(self.node, map(self.axes.index, order)), order)


def _hides_its_layout(x: Node) -> bool:
    return x.op is ops.BROADCAST or x.op is ops.RESHAPE and x.operands[0].op is ops.TRANSPOSE


def _options(given: Arrangement) -> Iterator[Arrangement]:
    """Each operand's own axes keep their order or take the result's, and each operand is copied or not."""
    left, right, wanted = given
    batch = tuple(axis for axis in wanted if axis in left and axis in right)
    for for_rows, for_columns in itertools.product((wanted, left), (wanted, right)):
        rows = tuple(axis for axis in for_rows if axis not in right)
        columns = tuple(axis for axis in for_columns if axis not in left)
        depths, right_depths = (
            tuple(axis for axis in order if axis not in wanted) for order in (left, right)
        )
        result = batch + rows + columns
        yield Arrangement(left, right, result)
        yield Arrangement(left, batch + depths + columns, result)
        yield Arrangement(batch + rows + right_depths, right, result)
        yield Arrangement(batch + rows + depths, batch + depths + columns, result)


@functools.lru_cache(256)
def _better(given: Arrangement, result: AxisOrder, lanes: int) -> tuple[bool, Arrangement] | None:
    """Whether to swap the operands, and their arrangement, if that is much quicker than the present one."""
    bar = cycles(given, given._replace(result=result), lanes) / _LEAST_GAIN
    if bar < least_cycles(given, lanes):
        return None
    sides = given, Arrangement(given.right, given.left, given.result)
    least, swaps, best = min(
        (cycles(side, option, lanes), side is not given, option)
        for side in sides
        for option in _options(side)
    )
    return (swaps, best) if least < bar else None


def _product(factors: Sequence[_Factor], arrangement: Arrangement, like: Node, swaps: bool) -> Node:
    left, right, result = arrangement
    batch = [axis for axis in result if axis in left and axis in right]
    depths = [axis for axis in left if axis not in result]
    operands, batches, sums = [], [], []
    for factor, order in zip(factors[::-1] if swaps else factors, (left, right)):
        free = iter(axis for axis in result if axis in order and axis not in batch)
        view = [axis if axis in batch + depths else next(free) for axis in order]
        operands.append((factor if order == factor.source.axes else factor.copied(order)).viewed(view))
        batches.append(tuple(map(view.index, batch)))
        sums.append(tuple(map(view.index, depths)))
    precision = like.attrs["precision"][::-1] if swaps else like.attrs["precision"]
    numbers = DotDims(*sums, *batches)
    product = build.contraction_like(like, operands[0], operands[1], dims=numbers, precision=precision)
    return build.labelled(product, "", like.metadata)


def _rearranged(dot: Node, permutation: Sequence[int], machine: Machine) -> Node | None:
    axes = tuple(itertools.starmap(EinsumAxis, enumerate(iteration(dot).sizes)))
    if volume(axes) < _LEAST_PRODUCTS or not as_matmul(dot) or decoders_in([dot]):
        return None
    left, right = (_Factor(x, tuple(axes[n] for n in own)) for x, own in zip(dot.operands, dot_axes(dot)))
    if any(map(_hides_its_layout, (left.source.node, right.source.node))):
        return None
    given = Arrangement(left.source.axes, right.source.axes, tuple(axes[d] for d in permutation))
    lanes = machine.lanes(max(dot.dtype.itemsize, 4), dot.dtype.is_integer)
    if lanes == 1 or not (found := _better(given, axes[: dot.rank], lanes)):
        return None
    swaps, best = found
    product = _product((left, right), best, dot, swaps)
    return build.transpose(product, map(best.result.index, given.result))


def lay_out_dots(module: Module, machine: Machine) -> Module:
    return rewrite_dots(module, functools.partial(_rearranged, machine=machine))
