"""Proves facts about combiners that only choose among their arguments, as argmax's does.

Such a combiner sees nothing but how its arguments compare. So three different numbers and a NaN stand for
all values, and trying every case is a proof.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlow.hlo import dtypes, ops
from hlow.hlo.attributes import COMPARISONS
from hlow.hlo.ir import Computation, Node, Op
from hlow.hlo.scalars import evaluate_scalar

_MOST_INPUTS = 2  # The number of cases grows 64-fold with each.
# Every value is a float here, and a pred is 0 or 1.
_CHOICES: dict[Op, Callable[..., Any]] = {
    ops.SELECT: np.where,
    ops.MAXIMUM: np.maximum,
    ops.MINIMUM: np.minimum,
}
_LOGIC: dict[Op, Callable[..., Any]] = {
    ops.AND: np.minimum,
    ops.OR: np.maximum,
    ops.XOR: lambda x, y: abs(x - y),
    ops.NOT: lambda x: 1 - x,
}


@functools.lru_cache(maxsize=256)
def is_orderless_choice(combiner: Computation) -> bool:
    """Whether it is commutative, associative and idempotent. -0 and +0 count as one value."""
    count = len(combiner.parameters) // 2
    if count > _MOST_INPUTS or not _only_chooses(combiner):
        return False
    cases = np.array(list(itertools.product(*map(_stand_ins, combiner.parameters[:count])))).T
    x, y, z = cases[:, :, None, None], cases[:, None, :, None], cases[:, None, None, :]
    combine = functools.partial(_combine, combiner)
    laws = (
        (combine(x, x), x),
        (combine(x, y), combine(y, x)),
        (combine(combine(x, y), z), combine(x, combine(y, z))),
    )
    return all(np.all((left == right) | np.isnan(left) & np.isnan(right)) for left, right in laws)


def sides_kept_at_nans(combiner: Computation) -> tuple[str | None, ...] | None:
    """Which (value, index) pair it keeps when the left value is NaN, when the right is, and when both are."""
    if not _only_chooses(combiner):
        return None

    def side(x: float, y: float) -> str | None:
        kept: set[str | None] = set()
        for i, j in itertools.permutations((0, 1)):
            pairs = {"left": np.array([x, i]), "right": np.array([y, j])}
            result = _combine(combiner, *pairs.values())
            kept.add(next((name for name in pairs if np.array_equal(result, pairs[name], True)), None))
        return kept.pop() if len(kept) == 1 else None

    return side(np.nan, 0), side(0, np.nan), side(np.nan, np.nan)


def _stand_ins(parameter: Node) -> Sequence[float]:
    if parameter.dtype is dtypes.PRED:
        return (0, 1)
    return (0, 1, 2, np.nan) if parameter.dtype.is_float else (0, 1, 2)


def _only_chooses(combiner: Computation) -> bool:
    root, arguments = combiner.root, combiner.parameters
    if any(each.is_tuple or each.dtype.is_complex for each in arguments):
        return False
    # Widening keeps the order, and narrowing back again changes no argument.
    floats = {each.dtype for each in arguments if each.dtype.is_float}
    exact = floats | {dtypes.F64} | ({dtypes.F32} if dtypes.F64 not in floats else set())
    for node in combiner.nodes[len(arguments) :]:
        if node.is_tuple:
            is_known = node is root and node.op is ops.TUPLE
        elif node.op is ops.CONVERT:
            is_known = len(floats) == 1 and {node.dtype, node.operands[0].dtype} <= exact
        elif node.op is ops.CONSTANT:
            is_known = node.dtype is dtypes.PRED and not node.rank and node.attrs["value"] is not None
        else:
            is_logic = node.op in _LOGIC and node.dtype is dtypes.PRED
            is_known = is_logic or node.op in _CHOICES or node.op is ops.COMPARE
        if not is_known:
            return False
    return True


def _combine(combiner: Computation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The first axis of each array runs over the combiner's inputs."""
    left, right = np.broadcast_arrays(left, right)
    results = evaluate_scalar(combiner, [*left, *right], _apply)
    return np.array([np.broadcast_to(result, left.shape[1:]) for result in results])


def _apply(node: Node, operands: list[Any]) -> Any:
    if node.op is ops.CONSTANT:
        return float(node.value)
    if node.op is ops.CONVERT:
        return operands[0]
    if node.op is ops.COMPARE:
        keys = [np.nan_to_num(x, nan=np.inf) for x in operands] if node.attrs["total_order"] else operands
        return COMPARISONS[node.attrs["direction"]](*keys).astype(float)
    return (_CHOICES | _LOGIC)[node.op](*operands)
