"""Makes argmax and argmin free to reorder. Their usual combiners commute until they meet a NaN."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlow.hlo import build, dtypes, ops
from hlow.hlo.choices import is_orderless_choice, sides_kept_at_nans
from hlow.hlo.formulas.expression import Term, apply, iota, where
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import inlined
from hlow.passes.scalar_functions import map_over

Pair = tuple[Term, Term]  # a value and its index

_FEW = 6  # The shuffles that pull columns out of whole vectors grow with the square of this.
_SHORT = 64  # A shorter reduction is quicker in order than in two passes.


def orderless_extreme(node: Node) -> Node | None:
    if len(node.operands) != 4 or not node.operands[0].dtype.is_float or not _counts_up(node.operands[1]):
        return None
    combiner = node.attrs["to_apply"]
    if unrolled := _unrolled(node):
        return unrolled
    if is_orderless_choice(combiner):
        return None
    sides = sides_kept_at_nans(combiner)
    if sides == ("left", "right", "left"):
        return _first_nan_wins(node)
    if sides == ("right", "right", "right") and node.op is ops.REDUCE and len(node.attrs["dimensions"]) == 1:
        return _from_the_last_nan(node)
    return None


def _unrolled(node: Node) -> Node | None:
    """Compares a few candidates in order, elementwise. Then values that nobody reads are not stored."""
    if node.op is not ops.REDUCE or len(node.attrs["dimensions"]) != 1:
        return None
    (axis,), dims = node.attrs["dimensions"], node.operands[0].dims
    if not 1 < dims[axis] <= _FEW:
        return None
    kept = dims[:axis] + dims[axis + 1 :]
    best: list[Node] | None = [build.broadcast(x, kept, ()) for x in node.operands[2:]]
    for n in range(dims[axis]):
        candidate = [build.reshape(build.slice_along(x, axis, n, n + 1), kept) for x in node.operands[:2]]
        best = best and map_over(node.attrs["to_apply"], best + candidate)
    return build.tuple_(best) if best else None


def _counts_up(indices: Node) -> bool:
    while indices.op in (ops.BROADCAST, ops.RESHAPE, ops.CONVERT, ops.COPY):
        indices = indices.operands[0]
    return indices.op is ops.IOTA and indices.dtype.is_integer


def _amended(node: Node, amend: Callable[[Pair, Pair, Pair], Pair]) -> Computation | None:
    """The combiner (left, right) -> amend(left, right, what the node's own gives), if that is orderless."""
    combiner = node.attrs["to_apply"]

    def body(*arguments: Node) -> Node:
        x, i, y, j = map(Term, arguments)
        value, index = map(Term, build.elements(inlined(combiner, arguments).value))
        return build.tuple_(each.node for each in amend((x, i), (y, j), (value, index)))

    amended = build.computation(combiner.name, [each.shape for each in combiner.parameters], body)
    return amended if is_orderless_choice(amended) else None


def _is_nan(x: Term) -> Term:
    return x.differs(x)


def _first_nan_wins(node: Node) -> Node | None:
    """Of two NaNs, JAX's combiner keeps the left, which is the first only if nothing is reordered."""

    def by_index(left: Pair, right: Pair, kept: Pair) -> Pair:
        least = apply(ops.MINIMUM, left[1], right[1])
        return kept[0], where(_is_nan(left[0]) & _is_nan(right[0]), least, kept[1])

    if not (combiner := _amended(node, by_index)):
        return None
    return node.with_attrs(to_apply=combiner)


def _from_the_last_nan(node: Node) -> Node | None:
    """A NaN fails every comparison in TensorFlow's combiner, which then forgets all that came before it.

    So one pass finds the last NaN, and a second skips everything up to there.
    """

    def skipping_nans(left: Pair, right: Pair, kept: Pair) -> Pair:
        is_right_nan, greatest = _is_nan(right[0]), apply(ops.MAXIMUM, left[1], right[1])
        after_nan = right[0], where(is_right_nan, greatest, right[1])
        value, index = (
            where(_is_nan(left[0]), skipped, where(is_right_nan, own, usual))
            for skipped, own, usual in zip(after_nan, left, kept)
        )
        return value, index

    x, (axis,) = Term(node.operands[0]), node.attrs["dimensions"]
    if not _SHORT <= x.dims[axis] < 2**31 or not (combiner := _amended(node, skipping_nans)):
        return None
    places, others = iota(x.dims, axis, dtypes.S32), [d for d in range(len(x.dims)) if d != axis]
    last = Term(build.reduce(ops.MAXIMUM, where(_is_nan(x), places, -1).node, -1, [axis]))
    rest = where(places < Term(build.broadcast(last.node, x.dims, others)), math.nan, x)
    nothing = build.constant(math.nan, x.dtype), build.constant(0, node.operands[1].dtype)
    attrs = node.attrs | {"to_apply": combiner}
    found = build.elements(build.make(ops.REDUCE, rest.node, node.operands[1], *nothing, **attrs))
    # The initial values count only where no NaN has come after them.
    initial = [build.broadcast(each, last.dims, ()) for each in node.operands[2:]]
    whole = map_over(node.attrs["to_apply"], [*initial, *found])
    if not whole:
        return None
    return build.tuple_(where(last < 0, Term(a), Term(b)).node for a, b in zip(whole, found))
