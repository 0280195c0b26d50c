"""Gathers and scatters. HLO would clamp or skip a bad index, so each is checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.combiners import overwriting
from hlow.hlo.formulas.expression import Term, iota, stack, where
from hlow.hlo.ir import Op
from hlow.readers.aten.arrays import (
    Dims,
    Operand,
    along,
    at_least_1d,
    axis_of,
    broadcast_dims,
    expand,
    filled,
    identity,
    other_axes,
    reduce,
    reshape,
    respelt,
    take,
    wide,
)
from hlow.readers.aten.reductions import running
from hlow.readers.aten.table import OpCall, rule


def from_either_end(indices: Term, size: int) -> Term:
    indices = indices.to(dtypes.S64)
    return where(indices < 0, indices + size, indices)


def checked(call: OpCall, indices: Term, size: int) -> Term:
    indices = indices.to(dtypes.S64)
    is_inside = (indices >= 0) & (indices < size)
    call.require(is_inside, f"an index is out of range for a dimension of size {size}")
    return indices


def _scatter(op: Op | None, x: Term, indices: Term, updates: Term, dims: IndexingDims) -> Term:
    """Without an op, an update replaces what was there."""
    if 0 in updates.dims:
        return x
    if op in (ops.ADD, ops.MULTIPLY):  # Or a bf16 count would stall at 256.
        x, updates = wide(x), wide(updates)
    replace = overwriting(x.dtype)
    combiner = build.combiner(op, x.dtype) if op else replace
    return Term(build.make(ops.SCATTER, x.node, indices.node, updates.node, dims=dims, to_apply=combiner))


@rule("index_select")
def _index_select(call: OpCall, x: Term, dim: int, indices: Term) -> Term:
    x = at_least_1d(x)
    return take(x, axis_of(x, dim), checked(call, indices, x.dims[dim]))


rule("embedding")(lambda call, table, indices, *_: _index_select(call, table, 0, indices))


def _corner(x: Term, dims: Sequence[int]) -> Term:
    return Term(build.slice_(x.node, [0] * len(dims), dims))


def _one_axis(x: Term, axis: int) -> IndexingDims:
    batch = tuple(other_axes(x, [axis]))
    return IndexingDims((), (axis,), (axis,), len(x.dims), batch, batch)


def _reached(x: Term, axis: int, indices: Term) -> Term:
    return _corner(x, [x.dims[axis] if d == axis else size for d, size in enumerate(indices.dims)])


@rule("gather")
def _gather(call: OpCall, x: Term, dim: int, indices: Term, *_: Any) -> Term:
    x, axis = at_least_1d(x), axis_of(x, dim)
    return gather_along(x, axis, checked(call, at_least_1d(indices), x.dims[axis]))


def gather_along(x: Term, axis: int, indices: Term) -> Term:
    operands = _reached(x, axis, indices).node, indices.node
    return Term(build.make(ops.GATHER, *operands, dims=_one_axis(x, axis), sizes=(1,) * len(x.dims)))


def scatter_along(op: Op | None, x: Term, axis: int, indices: Term, updates: Term) -> Term:
    part = _scatter(op, _reached(x, axis, indices), indices, updates, _one_axis(x, axis)).to(x.dtype)
    if part.dims == x.dims:
        return part
    origin = [build.constant(0, dtypes.S32)] * len(x.dims)
    return Term(build.make(ops.DYNAMIC_UPDATE_SLICE, x.node, part.node, *origin))


@rule("scatter.src scatter.value")
def _put_along(
    call: OpCall, x: Term, dim: int, indices: Term, updates: Operand, op: Op | None = None
) -> Term:
    if 0 in indices.dims:
        return x
    x, axis = at_least_1d(x), axis_of(x, dim)
    indices = checked(call, at_least_1d(indices), x.dims[axis])
    if isinstance(updates, Term):
        updates = _corner(at_least_1d(updates), indices.dims)
    return scatter_along(op, x, axis, indices, filled(updates, indices.dims, x.dtype))


rule("scatter_add")(partial(_put_along, op=ops.ADD))

_COMBINERS = {"sum": ops.ADD, "prod": ops.MULTIPLY, "amax": ops.MAXIMUM, "amin": ops.MINIMUM}


@rule("scatter_reduce.two", unless=lambda x, dim, indices, updates, kind, *_: kind not in _COMBINERS)
def _combine_along(
    call: OpCall, x: Term, dim: int, indices: Term, updates: Term, kind: str, keep: bool
) -> Term:
    op = _COMBINERS[kind]
    start = x if keep else _put_along(call, x, dim, indices, identity(op, x.dtype))
    return _put_along(call, start, dim, indices, updates, op)


def _advanced(
    call: OpCall, x: Term, indices: Sequence[Term | None], is_trusted: bool = False
) -> tuple[Term, IndexingDims, Dims]:
    """NumPy's advanced indexing: the index vectors, the dimension numbers, and the size of what is picked."""
    given = {axis: from_either_end(each, x.dims[axis]) for axis, each in enumerate(indices) if each}
    if not is_trusted:
        given = {axis: checked(call, each, x.dims[axis]) for axis, each in given.items()}
    axes = tuple(given)
    batch = broadcast_dims(*(each.dims for each in given.values()))
    columns = [expand(each, batch) for each in given.values()]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    kept = [x.dims[axis] for axis in other_axes(x, axes)]
    picked = (*kept[:first], *batch, *kept[first:])
    window = (*range(first), *range(first + len(batch), len(picked)))
    vectors = stack(columns, -1) if len(columns) > 1 else columns[0]
    return vectors, IndexingDims(window, axes, axes, len(batch)), picked


def _has_mask(x: Any, indices: Sequence[Any], *_: Any) -> bool:
    return any(each and each.meta["val"].dtype in (torch.bool, torch.uint8) for each in indices)


def _has_mask_among_others(x: Any, indices: Sequence[Any], *_: Any) -> bool:
    return _has_mask(x, indices) and sum(map(bool, indices)) > 1


def _lone_mask(x: Term, indices: Sequence[Term | None]) -> tuple[int, Term] | None:
    """The first axis that it covers, and the mask."""
    axis, mask = next((axis, each) for axis, each in enumerate(indices) if each)
    if mask.dtype not in (dtypes.PRED, dtypes.U8):
        return None
    return axis, respelt(mask.to(dtypes.PRED), x.dims[axis : axis + len(mask.dims)])


def _merged(x: Term, axis: int, mask: Term) -> Term:
    """x with the axes that a mask covers as one."""
    return reshape(x, (*x.dims[:axis], math.prod(mask.dims), *x.dims[axis + len(mask.dims) :]))


def places_of_true(call: OpCall, mask: Term, size: int) -> Term:
    """In row-major order. `size` is torch's name for their number."""
    mask = reshape(mask, [math.prod(mask.dims)])
    flags = mask.to(dtypes.S64)
    ranks = where(mask, running(ops.ADD, flags, 0) - 1, -1)  # A scatter drops what is out of range.
    places = scatter_along(None, flags.like(0), 0, ranks, iota(mask.dims, 0, dtypes.S64))
    return call.scope.cut(places, 0, reduce(ops.ADD, flags, [0]), size)


@rule("index.Tensor", unless=_has_mask_among_others)
def _index(call: OpCall, x: Term, indices: Sequence[Term | None], is_trusted: bool = False) -> Term:
    if masked := _lone_mask(x, indices):
        axis, mask = masked
        return take(_merged(x, axis, mask), axis, places_of_true(call, mask, call.dims[axis]))
    vectors, dims, _ = _advanced(call, x, indices, is_trusted)
    sizes = tuple(1 if axis in dims.collapsed else size for axis, size in enumerate(x.dims))
    return Term(build.make(ops.GATHER, x.node, vectors.node, dims=dims, sizes=sizes))


# Decompositions use this form for indices that they have made themselves.
rule("_unsafe_index.Tensor", unless=_has_mask)(partial(_index, is_trusted=True))


def _spread_over_mask(call: OpCall, x: Term, axis: int, mask: Term, values: Term) -> Term:
    """The values of `x[mask] = values`, each where it belongs in x. What lies between them is arbitrary."""
    merged = _merged(x, axis, mask).dims
    values = reshape(values, ((1,) * len(merged) + values.dims)[-len(merged) :])
    count = values.dims[axis]
    if count not in (0, 1):
        flags = reshape(mask, [merged[axis]]).to(dtypes.S64)
        values = take(values, axis, running(ops.ADD, flags, 0) - 1)
    if count != 1:
        picked = reduce(ops.ADD, mask.to(dtypes.S64), range(len(mask.dims)))
        call.require(
            picked.equals(count), f"the mask must pick as many elements as there are values, {count}"
        )
    return x if count == 0 else reshape(filled(values, merged, x.dtype), x.dims)


@rule("index_put", unless=_has_mask_among_others)
def _index_put(call: OpCall, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool) -> Term:
    if masked := _lone_mask(x, indices):
        axis, mask = masked
        values = (
            _spread_over_mask(call, x, axis, mask, values) if values.dims else filled(values, x.dims, x.dtype)
        )
        is_picked = along(mask, x.dims, range(axis, axis + len(mask.dims)))
        return where(is_picked, x + values if accumulate else values, x)
    vectors, dims, picked = _advanced(call, x, indices)
    values = reshape(values, values.dims[max(len(values.dims) - len(picked), 0) :])
    return _scatter(ops.ADD if accumulate else None, x, vectors, filled(values, picked, x.dtype), dims)


@rule("masked_scatter")
def _fill_in_order(call: OpCall, x: Term, mask: Term, source: Term) -> Term:
    x, size = expand(x, call.dims), math.prod(source.dims)
    chosen = reshape(expand(mask, call.dims), [math.prod(call.dims)])
    counts = running(ops.ADD, chosen.to(dtypes.S64), 0)
    call.require(counts <= size, "the mask picks more elements than the source has")
    if size == 0:
        return x
    return where(chosen.reshaped(x.dims), take(reshape(source, [size]), 0, counts - 1).reshaped(x.dims), x)
