"""What can be known about the scalar computations that reductions and scatters combine values with."""

from __future__ import annotations

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.attributes import WindowDim
from hlow.hlo.choices import is_orderless_choice
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Computation, Node, Op
from hlow.hlo.rewrite import inlined
from hlow.hlo.shapes import ArrayShape

IDENTITY = {ops.ADD: 0, ops.XOR: 0, ops.MULTIPLY: 1}
_IDEMPOTENT = (ops.MAXIMUM, ops.MINIMUM, ops.AND, ops.OR)


def _is_complex_sum(result: Node, pair: set[Node]) -> bool:
    return result.op is ops.COMPLEX and all(
        part.op is ops.ADD and {x.operands[0] if x.op is taken else None for x in part.operands} == pair
        for part, taken in zip(result.operands, (ops.REAL, ops.IMAG))
    )


def plain_ops(combiner: Computation) -> list[Op] | None:
    """The associative, commutative op that makes each result from its own two parameters, if there is one."""
    results, found = build.elements(combiner.root), []
    for index, result in enumerate(results):
        pair = set(combiner.parameters[index :: len(results)])
        if _is_complex_sum(result, pair):
            found.append(ops.ADD)
        elif set(result.operands) == pair and (result.op in IDENTITY or result.op in _IDEMPOTENT):
            found.append(result.op)
        else:
            return None
    return found


def keeps_the_update(combiner: Computation) -> bool:
    return combiner.root is combiner.parameters[-1]


def overwriting(dtype: DType) -> Computation:
    """The combiner that keeps the update."""
    return build.computation("second", [ArrayShape(dtype)] * 2, lambda old, new: new)


def is_neutral(op: Op, initial: Node) -> bool:
    """Whether combining with `initial` many times is the same as once."""
    if op in _IDEMPOTENT:
        return True
    value = initial.attrs["value"] if initial.op is ops.CONSTANT else None
    return value is not None and bool(np.all(value == np.asarray(IDENTITY[op], value.dtype)))


def can_reorder(reduction: Node) -> bool:
    """Whether parts of a reduction can each start from its initial values, and be combined in any order."""
    if reduction.op in (ops.DOT, ops.CONVOLUTION):
        return True
    combiner = reduction.attrs["to_apply"]
    found = plain_ops(combiner)
    if found is None:
        return is_orderless_choice(combiner)
    return all(map(is_neutral, found, reduction.operands[len(found) :]))


def swapped(combiner: Computation) -> Computation:
    """(a, b) -> combiner(b, a)."""
    count = len(combiner.parameters) // 2

    def body(*arguments: Node) -> Node:
        return inlined(combiner, [*arguments[count:], *arguments[:count]]).value

    return build.computation(combiner.name, [each.shape for each in combiner.parameters], body)


def running_total(combiner: Computation, x: Node, initial: Node, axis: int, backwards: bool = False) -> Node:
    """The reduce-window that makes a running total along one axis."""
    size = x.dims[axis]
    along = WindowDim(size, high=size - 1) if backwards else WindowDim(size, low=size - 1)
    window = tuple(along if d == axis else WindowDim(1) for d in range(x.rank))
    return build.make(ops.REDUCE_WINDOW, x, initial, window=window, to_apply=combiner)


def cumulative_axis(node: Node) -> tuple[int, bool] | None:
    """(axis, backwards) if the node is a reduce-window that makes a running total, as in JAX's cumsum."""
    if node.op is not ops.REDUCE_WINDOW:
        return None
    wide = [(axis, window) for axis, window in enumerate(node.attrs["window"]) if window != WindowDim(1)]
    if len(wide) != 1 or (plain_ops(node.attrs["to_apply"]) and not can_reorder(node)):
        return None
    axis, window = wide[0]
    size = node.operands[0].dims[axis]
    if window not in (WindowDim(size, low=size - 1), WindowDim(size, high=size - 1)):
        return None
    return axis, window.low == 0
