"""Distances between all pairs of rows. The differences fuse into their sums, and are never stored."""

from __future__ import annotations

import math
from typing import Any

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas.expression import Term, apply, iota, where
from hlow.readers.aten.arrays import broadcast_dims, expand, reduce, reshape, take, wide
from hlow.readers.aten.bags import combined_rows
from hlow.readers.aten.pointwise import sign
from hlow.readers.aten.table import OpCall, rule


def _differences(x: Term, y: Term) -> Term:
    """[..., row of x, row of y, column]"""
    x, y = wide(x).repeated(-2, 1), wide(y).repeated(-3, 1)
    dims = broadcast_dims(x.dims, y.dims)
    return expand(x, dims) - expand(y, dims)


def _norms(differences: Term, p: float) -> Term:
    sizes, last = abs(differences), [len(differences.dims) - 1]
    if p == math.inf:
        return apply(ops.MAXIMUM, reduce(ops.MAXIMUM, sizes, last), 0)
    if p == 2:
        return apply(ops.SQRT, reduce(ops.ADD, sizes * sizes, last))
    if p in (0, 1):
        return reduce(ops.ADD, sizes if p else apply(ops.MINIMUM, apply(ops.CEIL, sizes), 1), last)
    return apply(ops.POWER, reduce(ops.ADD, apply(ops.POWER, sizes, p), last), 1 / p)


def _first_gradient(gradient: Term, differences: Term, norms: Term, p: float) -> Term | None:
    if p == 0:
        return None
    gradient, norms = (expand(wide(each).repeated(-1, 1), differences.dims) for each in (gradient, norms))
    if p == 1:
        terms = gradient * sign(differences)
    elif p == math.inf:
        terms = gradient * sign(differences) * abs(differences).equals(norms).to(norms.dtype)
    elif p == 2:
        terms = where(norms.equals(0), 0, gradient * differences / norms)
    else:
        slopes = sign(differences) * apply(ops.POWER, abs(differences) / norms, p - 1)
        terms = where(norms.equals(0) | differences.equals(0), 0, gradient * slopes)
    return reduce(ops.ADD, terms, [len(terms.dims) - 2])


@rule("_cdist_forward")
def _between(call: OpCall, x: Term, y: Term, p: float, *_: Any) -> Term:
    differences = _differences(x, y)
    if p == math.inf:  # Here torch's maximum skips NaN.
        differences = where(differences.differs(differences), 0, differences)
    return _norms(differences, p)


@rule("_cdist_backward")
def _between_gradient(call: OpCall, gradient: Term, x: Term, y: Term, p: float, norms: Term) -> Term | None:
    return None if 0 in norms.dims else _first_gradient(gradient, _differences(x, y), norms, p)


def _pair_numbers(count: int) -> tuple[Term, Term]:
    """For each two rows, their pair's place in `pdist`'s result, and how much later the second row is."""
    rows, columns = (iota((count, count), axis, dtypes.S64) for axis in (0, 1))
    first, second = apply(ops.MINIMUM, rows, columns), apply(ops.MAXIMUM, rows, columns)
    return first * count - first * (first + 1) / 2 + (second - first - 1), columns - rows


@rule("_pdist_forward")
def _within(call: OpCall, x: Term, p: float) -> Term:
    numbers, gap = _pair_numbers(x.dims[0])
    square = _norms(_differences(x, x), p), where(gap > 0, numbers, -1)
    norms, places = (reshape(each, [math.prod(each.dims)]) for each in square)
    return combined_rows(ops.ADD, norms, places, call.dims[0])


@rule("_pdist_backward")
def _within_gradient(call: OpCall, gradient: Term, x: Term, p: float, norms: Term) -> Term | None:
    if 0 in norms.dims:
        return None
    numbers, gap = _pair_numbers(x.dims[0])
    gradient, norms = (where(gap.equals(0), 0, take(each, 0, numbers)) for each in (gradient, norms))
    return _first_gradient(gradient, _differences(x, x), norms, p)
