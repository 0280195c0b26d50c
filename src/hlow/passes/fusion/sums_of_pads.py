"""Turns a long sum of pads, as the gradient of a loop over x[i] is, into a concatenation.

Each pad is a pass over the whole array, so the sum takes quadratic time. Cut where any pad begins or ends,
each piece is the sum of only the pads that reach it, in their order:

    pad(a, 0_2) + pad(b, 1_1) + pad(c, 1_1)    ->    concatenate(a + 0, b + c + 0, 0)

The one +0 does all that the many did, which is to turn -0 into +0. The pads of a large array have become
updates in place by now, in `passes/sparse/`. These would be too small to pay for a launch each.
"""

from __future__ import annotations

import functools
import itertools
import math
from bisect import bisect_left
from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.ir import Computation, Node
from hlow.passes.fusion.replacing import replace_nodes
from hlow.passes.simplify.arithmetic import number

_FEWEST_PADS = 32  # Fewer, as in a stencil's gradient, are quicker in one loop.
_MOST_CUTS = 8  # slices for each pad, on average; where they overlap more, this would be no shorter

_Box = tuple[range, ...]


class _Term(NamedTuple):
    values: Node
    box: _Box  # where they lie in the sum


class _Piece(NamedTuple):
    box: _Box
    terms: list[_Term]
    axis: int = 0
    parts: tuple[_Piece, ...] = ()  # along the axis, unless each term covers the box


def _is_padded_with_zeros(node: Node) -> bool:
    if node.op is not ops.PAD or not node.operands[0].array.size or number(node.operands[1]) != 0:
        return False
    is_negative = math.copysign(1, number(node.operands[1])) < 0
    return not is_negative and all(min(edge) >= 0 for edge in node.attrs["padding"])


def _term(node: Node) -> _Term:
    if not _is_padded_with_zeros(node):
        return _Term(node, tuple(map(range, node.dims)))
    edges = node.attrs["padding"]
    values = build.pad(node.operands[0], node.operands[1], [Padding(0, 0, edge.interior) for edge in edges])
    return _Term(values, tuple(range(edge.low, edge.low + size) for edge, size in zip(edges, values.dims)))


def _long_sums(computation: Computation) -> dict[Node, list[Node]]:
    """The terms of each, in order. All but the first are pads."""
    sums: dict[Node, list[Node]] = {}
    for node in computation.nodes:
        if node.op is ops.ADD and (node.operands[0].op is ops.PAD or node.operands[1].op is ops.PAD):
            total, pad = node.operands if _is_padded_with_zeros(node.operands[1]) else node.operands[::-1]
            if _is_padded_with_zeros(pad):
                goes_on = total in sums and len(computation.users[total]) == 1
                sums[node] = sums.pop(total) if goes_on else [total]
                sums[node].append(pad)
    return {node: terms for node, terms in sums.items() if len(terms) >= _FEWEST_PADS}


class _Cutter:
    def __init__(self, most_slices: int) -> None:
        self._slices_left = most_slices

    def cut(self, box: _Box, terms: list[_Term], axis: int = 0) -> _Piece | None:
        """Along this axis and the later ones. None if that makes too many slices."""
        if axis == len(box):
            return _Piece(box, terms)
        ends = sorted({end for x in (box, *(t.box for t in terms)) for end in (x[axis].start, x[axis].stop)})
        reaching: list[list[_Term]] = [[] for _ in ends[1:]]
        for term in terms:
            first, last = (bisect_left(ends, end) for end in (term.box[axis].start, term.box[axis].stop))
            self._slices_left -= last - first - 1
            if self._slices_left < 0:
                return None
            for each in reaching[first:last]:
                each.append(term)
        boxes = ((*box[:axis], range(*pair), *box[axis + 1 :]) for pair in itertools.pairwise(ends))
        parts = tuple(filter(None, (self.cut(*each, axis + 1) for each in zip(boxes, reaching))))
        return _Piece(box, terms, axis, parts) if self._slices_left >= 0 else None


def _value(piece: _Piece, zero: Node, term_count: int) -> Node:
    if piece.parts:
        return build.concatenate([_value(part, zero, term_count) for part in piece.parts], piece.axis)
    addends = []
    for values, box in piece.terms:
        starts = [inner.start - outer.start for inner, outer in zip(piece.box, box)]
        addends.append(build.slice_(values, starts, [x + len(each) for x, each in zip(starts, piece.box)]))
    if len(addends) < term_count:
        addends.append(build.broadcast(zero, [len(each) for each in piece.box], ()))
    return functools.reduce(functools.partial(build.make, ops.ADD), addends)


def _joined(total: Node, nodes: list[Node]) -> Node | None:
    terms, whole = list(map(_term, nodes)), tuple(map(range, total.dims))
    piece = _Cutter(_MOST_CUTS * len(terms)).cut(whole, terms)
    return piece and _value(piece, nodes[-1].operands[1], len(terms))


def join_pads(computation: Computation) -> Computation:
    has_pads = ops.PAD in computation.ops
    return replace_nodes(computation, _long_sums(computation), _joined) if has_pads else computation
