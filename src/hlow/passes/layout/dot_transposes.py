"""Let a dot write its result in the order that its only user, a transpose, asks for."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlow.hlo import build, ops
from hlow.hlo.attributes import Dims, DotDims
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import rewrite_computations, rewrite_nodes

_SHORT_RUN = 4
_LONG_RUN = 16
_ENDS = (ops.DOT, ops.TRANSPOSE)


def rewrite_dots(module: Module, rule: Callable[[Node, Dims], Node | None]) -> Module:
    """Offers each dot to `rule(dot, permutation)`, which may give the dot's value so transposed.

    The permutation is that of its only user, if that is a transpose. Otherwise it moves nothing.
    """

    def in_one(computation: Computation) -> Computation:
        ends = set(computation.nodes_of([ops.DOT]))
        for transpose in computation.nodes_of([ops.TRANSPOSE]) if ends else ():
            if (dot := transpose.operands[0]).op is ops.DOT and computation.users[dot] == [transpose]:
                ends ^= {dot, transpose}
        # Nodes are offered in order, each in the place of its original.
        originals = iter(computation.nodes_of(_ENDS) if ends else ())

        def at_end(node: Node) -> Node | None:
            if next(originals) not in ends:
                return None
            if node.op is ops.DOT:
                return rule(node, tuple(range(node.rank)))
            return rule(node.operands[0], node.attrs["dimensions"])

        return rewrite_nodes(computation, at_end, _ENDS) if ends else computation

    return rewrite_computations(module, in_one) if ops.DOT in module.ops else module


def absorb_transposes(module: Module) -> Module:
    return rewrite_dots(module, _reordered_dot)


def _minor_run(x: Node, free: tuple[int, ...]) -> int:
    """How many of the dot's results from x are adjacent in x too."""
    return math.prod(x.dims[d] for n, d in enumerate(reversed(free)) if d == free[-1] - n)


def _reordered_dot(dot: Node, permutation: Dims) -> Node | None:
    """transpose(dot(x, y)) -> dot(y, x) if x has the minor dimension, with each group of dimensions in order.

    A transpose remains where the groups are to be interleaved.
    """
    if permutation == tuple(range(dot.rank)):
        return None
    (lhs, rhs), dims = dot.operands, dot.dot_dims
    count, frees = len(dims.lhs_batch), (dims.lhs_free(lhs.rank), dims.rhs_free(rhs.rank))
    middle = count + len(frees[0])
    batch, left, right = (
        [d for d in permutation if a <= d < b] for a, b in ((0, count), (count, middle), (middle, dot.rank))
    )
    operands = []
    for x, free, wanted in zip(dot.operands, frees, (left, right)):
        sources = dict(zip(free, (free[d - min(wanted)] for d in wanted)))
        operands.append(build.transpose(x, [sources.get(d, d) for d in range(x.rank)]))
    batches = [tuple(axes[d] for d in batch) for axes in (dims.lhs_batch, dims.rhs_batch)]
    inner, order = [dims.lhs_contracting, dims.rhs_contracting], batch + left + right
    runs = [_minor_run(x, free) for x, free in zip(operands, frees)]
    # The operand that has the minor dimension of the result goes second.
    swaps = next((d for d in reversed(permutation) if d >= count and dot.dims[d] > 1), None) in left
    minor_size = math.prod(dot.dims[d] for d in (left if swaps else right))
    if runs[not swaps] < _SHORT_RUN and runs[swaps] >= _LONG_RUN and minor_size > _LONG_RUN:
        swaps = not swaps  # Vectors along so short a run would be mostly empty.
    precision = dot.attrs["precision"]
    if right and swaps:
        for pair in operands, batches, inner:
            pair.reverse()
        order, precision = batch + right + left, precision[::-1]
    if order == sorted(order):
        return None
    numbers = DotDims(inner[0], inner[1], batches[0], batches[1])
    result = build.contraction_like(dot, operands[0], operands[1], dims=numbers, precision=precision)
    return build.transpose(build.labelled(result, "", dot.metadata), map(order.index, permutation))
