"""Slices and rows, read and replaced. A bound may be a size, or a number that is known only at run time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.formulas.expression import Term, apply, iota, where
from hlow.hlo.ir import Node
from hlow.hlo.sizes import MAX_SIZE, Size, maximum, minimum
from hlow.readers.aten.arrays import Number, along, axis_of, literal, respelt, take
from hlow.readers.aten.indexing import checked, from_either_end
from hlow.readers.aten.table import OpCall, rule


def _from_start(index: int, size: int) -> int:
    is_negative = minimum(maximum(-index, 0), 1)
    return index + size * is_negative


def _clamped(bound: int, size: int) -> int:
    if isinstance(size, Size) and not isinstance(bound, Size) and abs(bound) >= MAX_SIZE:
        return size if bound > 0 else 0
    return minimum(maximum(_from_start(bound, size), 0), size)


def _span(size: int, start: Any, end: Any, step: int) -> tuple[Any, Any]:
    """Where a slice starts, and how many elements it has: two sizes, or else two s64[]."""
    start, end = 0 if start is None else start, size if end is None else end
    if not isinstance(start, Number) and not isinstance(end, Number):
        start, end = _clamped(start, size), _clamped(end, size)
        return start, (maximum(end - start, 0) + step - 1) // step
    start, end = (
        apply(ops.CLAMP, 0, from_either_end(literal(x, dtypes.S64), size), size) for x in (start, end)
    )
    return start, (apply(ops.MAXIMUM, end - start, 0) + (step - 1)) / step


def _confirm(call: OpCall, count: Any, traced: int) -> None:
    if isinstance(count, Term):
        call.require(count.equals(traced), f"the slice must have {traced} elements")
    else:
        call.assume_equal(count, traced)


def _corner(x: Term, axis: int, start: Term | int) -> list[Node]:
    place = start if isinstance(start, Term) else literal(start, dtypes.S64)
    return [(place if d == axis else literal(0, dtypes.S64)).node for d in range(len(x.dims))]


def _start_for(start: Term | int, step: int) -> Term | int:
    """HLO's slices and padding need a fixed step, so with any other the elements are gathered."""
    return literal(start, dtypes.S64) if isinstance(step, Size) and not isinstance(start, Term) else start


def strided_part(x: Term, axis: int, start: Term | int, count: int, step: int = 1) -> Term:
    start = _start_for(start, step)
    if not isinstance(start, Term):
        return Term(build.slice_along(x.node, axis, start, start + maximum((count - 1) * step + 1, 0), step))
    if step != 1:
        return take(x, axis, iota((count,), 0, dtypes.S64) * step + start.filling([count]))
    dims = (*x.dims[:axis], count, *x.dims[axis + 1 :])
    return Term(build.make(ops.DYNAMIC_SLICE, x.node, *_corner(x, axis, start), sizes=dims))


@rule("slice.Tensor slice_copy.Tensor")
def _slice(call: OpCall, x: Term, dim: int, start: Any, end: Any, step: int) -> Term:
    axis = axis_of(x, dim)
    size, traced = x.dims[axis], call.dims[axis]
    start, count = _span(size, start, end, step)
    if not call.scope.is_unset(traced):
        _confirm(call, count, traced)
        return strided_part(x, axis, start, traced, step)
    start, count = (y if isinstance(y, Term) else literal(y, dtypes.S64) for y in (start, count))
    rest = take(x, axis, iota((size,), 0, dtypes.S64) * step + start.filling([size]))
    return call.scope.cut(rest, axis, count, traced)


def _row(call: OpCall, index: Any, size: int) -> Term | int:
    if isinstance(index, Number):
        return checked(call, from_either_end(index.term, size), size)
    index = _from_start(index, size)
    call.scope.assume(index)
    call.scope.assume(size - 1 - index)
    return index


@rule("select.int")
def _select(call: OpCall, x: Term, dim: int, index: Any) -> Term:
    return strided_part(x, axis_of(x, dim), _row(call, index, x.dims[dim]), 1)


@rule("split_with_sizes")
def _split(call: OpCall, x: Term, sizes: Sequence[int], dim: int) -> list[Term]:
    call.assume_equal(sum(sizes), x.dims[dim])
    return [x.sliced(dim, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _replaced(x: Term, part: Term, axis: int, start: Term | int, step: int = 1) -> Term:
    start, count, size = _start_for(start, step), part.dims[axis], x.dims[axis]
    part = respelt(part.to(x.dtype), (*x.dims[:axis], count, *x.dims[axis + 1 :]))
    if count in (0, size):
        return x if count == 0 else part
    if step == 1:
        return Term(build.make(ops.DYNAMIC_UPDATE_SLICE, x.node, part.node, *_corner(x, axis, start)))
    if isinstance(start, Term):
        offsets = iota((size,), 0, dtypes.S64) - start.filling([size])
        inside = (offsets >= 0) & (offsets < count * step) & (offsets % step).equals(0)
        return where(along(inside, x.dims, [axis]), take(part, axis, offsets / step), x)
    edge = Padding(start, size - Padding(start, 0, step - 1).apply(count), step - 1)
    edges = [edge if d == axis else Padding() for d in range(len(x.dims))]
    spread = build.pad(part.node, literal(0, x.dtype).node, edges)
    inside = Term(build.pad(build.full([count], True, dtypes.PRED), build.constant(False), [edge]))
    return where(along(inside, x.dims, [axis]), Term(spread), x)


@rule("slice_scatter")
def _replace_slice(call: OpCall, x: Term, part: Term, dim: int, start: Any, end: Any, step: int) -> Term:
    axis = axis_of(x, dim)
    start, count = _span(x.dims[axis], start, end, step)
    _confirm(call, count, part.dims[axis])
    return _replaced(x, part, axis, start, step)


@rule("select_scatter")
def _replace_row(call: OpCall, x: Term, row: Term, dim: int, index: Any) -> Term:
    return _replaced(x, row.repeated(dim, 1), axis_of(x, dim), _row(call, index, x.dims[dim]))
