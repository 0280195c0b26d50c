"""Running extremes and `logcumsumexp`."""

from __future__ import annotations

import math
from functools import partial

from hlow.hlo import build, dtypes, ops
from hlow.hlo.combiners import running_total
from hlow.hlo.formulas.expression import Term, apply, iota, where
from hlow.hlo.ir import Node, Op
from hlow.hlo.shapes import ArrayShape
from hlow.readers.aten.arrays import at_least_1d, axis_of, literal, wide
from hlow.readers.aten.indexing import gather_along
from hlow.readers.aten.reductions import running
from hlow.readers.aten.table import OpCall, rule


def _running_extreme(op: Op, call: OpCall, x: Term, dim: int) -> list[Term]:
    """NaN counts as the extreme, and the last of equals wins."""
    x, axis = at_least_1d(x), axis_of(x, dim)
    is_record = x.equals(running(op, x, axis)) | x.differs(x)
    places = running(ops.MAXIMUM, where(is_record, iota(x.dims, axis, dtypes.S64), 0), axis)
    return [gather_along(x, axis, places), places]


rule("cummax")(partial(_running_extreme, ops.MAXIMUM))
rule("cummin")(partial(_running_extreme, ops.MINIMUM))


def _log_add_exp(*pair: Node) -> Node:
    low, high = (apply(op, *map(Term, pair)) for op in (ops.MINIMUM, ops.MAXIMUM))
    gap = where(low.equals(high), 0, low - high)  # Two infinities have none.
    return (high + apply(ops.LOG_PLUS_ONE, apply(ops.EXPONENTIAL, gap))).node


@rule("logcumsumexp _logcumsumexp", unless=lambda x, dim: x.meta["val"].is_complex())
def _log_running_sum(call: OpCall, x: Term, dim: int) -> Term:
    x, axis = at_least_1d(wide(x)), axis_of(x, dim)
    combiner = build.computation("log_add_exp", [ArrayShape(x.dtype)] * 2, _log_add_exp)
    return Term(running_total(combiner, x.node, literal(-math.inf, x.dtype).node, axis))
