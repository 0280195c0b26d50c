"""Reductions, running totals and sorting. NaN counts as the extreme, and the first of equals wins."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from hlow.hlo import build, dtypes, ops
from hlow.hlo.combiners import running_total
from hlow.hlo.formulas import special
from hlow.hlo.formulas.expression import Term, counting_type, iota, where
from hlow.hlo.ir import Computation, Node, Op
from hlow.hlo.shapes import ArrayShape
from hlow.readers.aten.arrays import (
    at_least_1d,
    axis_of,
    cast,
    filled,
    identity,
    literal,
    move_axis,
    reduce,
    unreduced,
    wide,
)
from hlow.readers.aten.numbers import calculate
from hlow.readers.aten.table import OpCall, rule

Axes = Sequence[int] | int | None


def _axes(x: Term, dims: Axes) -> list[int]:
    """No axes at all means every one."""
    dims = [dims] if isinstance(dims, int) else dims
    return [axis_of(x, dim) for dim in dims] if dims and x.dims else list(range(len(x.dims)))


def _count(x: Term, axes: Sequence[int]) -> int:
    return math.prod(x.dims[axis] for axis in axes)


def _reduction(op: Op, call: OpCall, x: Term, dims: Axes = None, *_: Any) -> Term:
    if op in (ops.MAXIMUM, ops.MINIMUM):
        call.scope.assume(_count(x, _axes(x, dims)) - 1)  # Nothing has no extreme.
    return reduce(op, wide(cast(x, call.dtype)), _axes(x, dims))


def _whole_reduction(op: Op, call: OpCall, x: Term, *_: Any) -> Term:
    return _reduction(op, call, x)


for _op, _whole, _along in (
    (ops.ADD, "sum", "sum.dim_IntList prims::sum"),
    (ops.MULTIPLY, "prod", "prod.dim_int"),
    (ops.MAXIMUM, "max", "amax"),
    (ops.MINIMUM, "min", "amin"),
):
    rule(_whole)(partial(_whole_reduction, _op))
    rule(_along)(partial(_reduction, _op))


@rule("any any.dim any.dims")
def _any(call: OpCall, x: Term, dims: Axes = None, *_: Any) -> Term:
    return reduce(ops.OR, cast(x, dtypes.PRED), [] if dims == [] else _axes(x, dims))


@rule("mean.dim")
def _mean(call: OpCall, x: Term, dims: Axes, *_: Any) -> Term:
    return _reduction(ops.ADD, call, x, dims) / _count(x, _axes(x, dims))


rule("mean")(lambda call, x, *_: _mean(call, x, None))


def moments(x: Term, axes: Sequence[int], correction: float = 0) -> tuple[Term, Term]:
    """The variance and the mean."""
    mean = reduce(ops.ADD, x, axes) / _count(x, axes)
    deviation = x - unreduced(mean, x, axes)
    squares = reduce(ops.ADD, deviation * Term(special.conjugate(deviation.node)), axes)
    freedom = calculate(torch.sym_max, calculate(operator.sub, _count(x, axes), correction), 0)
    return squares / filled(freedom, squares.dims, squares.dtype), mean


@rule("var_mean.correction")
def _variance_and_mean(
    call: OpCall, x: Term, dims: Axes, correction: float | None, *_: Any
) -> Sequence[Term]:
    return moments(wide(x), _axes(x, dims), 1 if correction is None else correction)


rule("var.correction")(lambda *args: _variance_and_mean(*args)[0])


def running(op: Op, x: Term, axis: int) -> Term:
    start = literal(identity(op, x.dtype), x.dtype)
    return Term(running_total(build.combiner(op, x.dtype), x.node, start.node, axis))


def _cumulative(op: Op, call: OpCall, x: Term, dim: int, *_: Any) -> Term:
    return running(op, at_least_1d(wide(cast(x, call.dtype))), axis_of(x, dim))


rule("cumsum")(partial(_cumulative, ops.ADD))
rule("cumprod")(partial(_cumulative, ops.MULTIPLY))


def extreme_with_place(
    op: Op, x: Term, places: Term, last_nan: bool = False
) -> tuple[list[Node], Computation]:
    """The operands and the combiner of a reduction that finds an extreme and where it is."""

    def combine(*nodes: Node) -> Node:
        a, a_at, b, b_at = map(Term, nodes)
        a_is_nan, b_is_nan = a.differs(a), b.differs(b)
        beats = (a > b if op is ops.MAXIMUM else a < b) | (a_is_nan & ~b_is_nan)
        is_first = a_at < b_at
        wins_among_nans = ~is_first if last_nan else is_first
        wins = beats | (a.equals(b) & is_first) | (a_is_nan & b_is_nan & wins_among_nans)
        return build.tuple_([where(wins, a, b).node, where(wins, a_at, b_at).node])

    start = literal(identity(op, x.dtype), x.dtype)
    nowhere = literal(identity(ops.MINIMUM, places.dtype), places.dtype)
    combiner = build.computation("extreme", [ArrayShape(x.dtype), ArrayShape(places.dtype)] * 2, combine)
    return [each.node for each in (x, places, start, nowhere)], combiner


def _places(x: Term, axis: int) -> Term:
    return iota(x.dims, axis, counting_type(x.dims[axis]))


def _place_of_extreme(op: Op, call: OpCall, x: Term, dim: int | None, *_: Any) -> Term:
    x = x.reshaped([math.prod(x.dims)]) if dim is None else at_least_1d(x)
    axis = axis_of(x, dim or 0)
    call.scope.assume(x.dims[axis] - 1)
    operands, combiner = extreme_with_place(op, x, _places(x, axis))
    return Term(build.element(build.make(ops.REDUCE, *operands, dimensions=(axis,), to_apply=combiner), 1))


def _extreme_and_place(op: Op, *args: Any) -> tuple[Term, Term]:
    return _reduction(op, *args), _place_of_extreme(op, *args)


for _op, _name in (ops.MAXIMUM, "max"), (ops.MINIMUM, "min"):
    rule(f"arg{_name}")(partial(_place_of_extreme, _op))
    rule(f"{_name}.dim")(partial(_extreme_and_place, _op))


def _positive_nan(x: Term) -> Term:
    """A total order puts negative NaN first."""
    return where(x.differs(x), math.nan, x) if x.dtype.is_float else x


def sorted_with_places(x: Term, dim: int, descending: bool = False) -> list[Term]:
    def precedes(a: Node, b: Node, *_: Node) -> Node:
        keys = [Term(a), Term(b)]
        if a.dtype.is_float:
            keys = [_positive_nan(where(key.equals(0), 0, key)) for key in keys]
        direction = "GT" if descending else "LT"
        return build.make(
            ops.COMPARE, *(k.node for k in keys), direction=direction, total_order=a.dtype.is_float
        )

    x = at_least_1d(x)
    axis = axis_of(x, dim)
    places = _places(x, axis)
    scalars = [ArrayShape(each.dtype) for each in (x, x, places, places)]
    order = build.computation("precedes", scalars, precedes)
    pairs = build.make(ops.SORT, x.node, places.node, dimension=axis, to_apply=order, is_stable=True)
    return list(map(Term, build.elements(pairs)))


rule("sort")(lambda call, x, dim, descending: sorted_with_places(x, dim, descending))
rule("sort.stable")(lambda call, x, stable, dim, descending: sorted_with_places(x, dim, descending))


@rule("topk")
def _top_k(call: OpCall, x: Term, k: int, dim: int, largest: bool, *_: Any) -> list[Term]:
    rows = move_axis(_positive_nan(at_least_1d(x)), dim, -1)
    call.scope.assume(rows.dims[-1] - k)
    pairs = build.make(ops.TOPK, rows.node, k=k, largest=largest)
    return [move_axis(Term(part), -1, dim) for part in build.elements(pairs)]
