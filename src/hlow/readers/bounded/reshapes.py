"""Reshapes at real sizes: the real elements keep their row-major order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from hlow.hlo import build, ops, sizes
from hlow.hlo.inference.arrays import as_array, require
from hlow.hlo.ir import Node
from hlow.readers.bounded import markers
from hlow.readers.bounded.markers import UNBOUNDED
from hlow.readers.bounded.resizing import resized
from hlow.readers.bounded.rules import rule
from hlow.readers.bounded.scope import Scope

_STAND_IN = 2**61 - 1  # for a size with no bound: a prime, so that it matches no product of the others


def _reshaped(scope: Scope, x: Node, bounds: Sequence[int], dims: Sequence[int]) -> Node:
    count = math.prod(dims)
    if x.array.size != count:
        if x.dims != tuple(bounds):
            scope.require_equal(count, x.array.size)
        x = resized(build.reshape(x, [x.array.size]), [count])
    return build.reshape(x, dims)


@rule(markers.DYNAMIC_RESHAPE)
def _dynamic_reshape(scope: Scope, node: Node, *operands: Node) -> Node:
    require(operands and not operands[0].is_tuple, "its first operand must be an array")
    x, *counts = operands
    markers.check_counts(counts, as_array(node.shape))
    return _reshaped(scope, x, node.operands[0].dims, list(map(scope.size_of, counts, node.dims)))


@rule(ops.RESHAPE, markers.RESHAPE)
def _reshape(scope: Scope, node: Node, *operands: Node) -> Node:
    require(node.op is ops.RESHAPE or "dimensions" in node.attrs, "it is no custom call")
    x, bounds = operands[0], node.operands[0].dims
    if bounds == node.dims:
        return x
    if 0 in bounds:
        return build.full(node.dims, 0, node.dtype)
    marked = {
        *node.attrs.get("dimensions", ()),
        *(n for n, size in enumerate(node.dims) if size == UNBOUNDED),
    }
    sources = [axis for axis, bound in enumerate(bounds) if not bound == x.dims[axis] == 1]
    targets = [axis for axis, bound in enumerate(node.dims) if bound != 1 or axis in marked]
    dims = list(node.dims)
    for before, after in _groups(sources, bounds, targets, node.dims):
        if all(x.dims[axis] == bounds[axis] for axis in before) or not after:
            continue
        varying = next((axis for axis in after if axis in marked), after[0])
        rest = math.prod(node.dims[axis] for axis in after if axis != varying)
        require(
            all(node.dims[axis] != UNBOUNDED for axis in after if axis != varying),
            "nothing tells its result's sizes",
        )
        dims[varying] = math.prod(x.dims[axis] for axis in before) // rest
    return _reshaped(scope, x, bounds, dims)


def _groups(
    sources: list[int], source_dims: Sequence[int], targets: list[int], target_dims: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold equally many elements on both sides. The last takes the rest."""

    def count(axes: list[int], dims: Sequence[int]) -> int:
        return math.prod(_STAND_IN if isinstance(dims[axis], sizes.Size) else dims[axis] for axis in axes)

    i = j = 1
    while i < len(sources) and j < len(targets):
        before, after = count(sources[:i], source_dims), count(targets[:j], target_dims)
        if before == after:
            yield sources[:i], targets[:j]
            sources, targets, i, j = sources[i:], targets[j:], 1, 1
        else:
            i, j = i + (before < after), j + (before > after)
    yield sources, targets
