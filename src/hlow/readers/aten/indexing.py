"""Gathers and scatters. HLO would clamp or skip a bad index, so each is checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.combiners import overwriting
from hlow.hlo.formulas.expression import Term, iota, stack, where
from hlow.hlo.ir import Op
from hlow.hlo.shapes import argsort
from hlow.readers.aten.arrays import (
    Dims,
    Operand,
    at_least_1d,
    axis_of,
    expand,
    filled,
    identity,
    other_axes,
    permute,
    reshape,
    take,
    wide,
)
from hlow.readers.aten.reductions import running
from hlow.readers.aten.table import OpCall, rule
from hlow.readers.aten.types import memory_order


def _from_either_end(indices: Term, size: int) -> Term:
    indices = indices.to(dtypes.S64)
    return where(indices < 0, indices + size, indices)


def _checked(call: OpCall, indices: Term, size: int) -> Term:
    indices = indices.to(dtypes.S64)
    is_inside = (indices >= 0) & (indices < size)
    call.require(is_inside, f"an index is out of range for a dimension of size {size}")
    return indices


def _scatter(op: Op | None, x: Term, indices: Term, updates: Term, dims: IndexingDims) -> Term:
    """Without an op, an update replaces what was there."""
    if not math.prod(updates.dims):
        return x
    if op in (ops.ADD, ops.MULTIPLY):  # Or a bf16 count would stall at 256.
        x, updates = wide(x), wide(updates)
    replace = overwriting(x.dtype)
    combiner = build.combiner(op, x.dtype) if op else replace
    return Term(build.make(ops.SCATTER, x.node, indices.node, updates.node, dims=dims, to_apply=combiner))


@rule("index_select")
def _index_select(call: OpCall, x: Term, dim: int, indices: Term) -> Term:
    x = at_least_1d(x)
    return take(x, axis_of(x, dim), _checked(call, indices, x.dims[dim]))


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
    indices = _checked(call, at_least_1d(indices), x.dims[axis])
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
    if not math.prod(indices.dims):
        return x
    x, axis = at_least_1d(x), axis_of(x, dim)
    indices = _checked(call, at_least_1d(indices), x.dims[axis])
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
    given = {axis: _from_either_end(each, x.dims[axis]) for axis, each in enumerate(indices) if each}
    if not is_trusted:
        given = {axis: _checked(call, each, x.dims[axis]) for axis, each in given.items()}
    axes = tuple(given)
    batch = np.broadcast_shapes(*(each.dims for each in given.values()))
    columns = [expand(each, batch) for each in given.values()]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    kept = [x.dims[axis] for axis in other_axes(x, axes)]
    picked = (*kept[:first], *batch, *kept[first:])
    window = (*range(first), *range(first + len(batch), len(picked)))
    vectors = stack(columns, -1) if len(columns) > 1 else columns[0]
    return vectors, IndexingDims(window, axes, axes, len(batch)), picked


def _has_mask(x: Any, indices: Sequence[Any], *_: Any) -> bool:
    return any(each and each.meta["val"].dtype in (torch.bool, torch.uint8) for each in indices)


@rule("index.Tensor", unless=_has_mask)
def _index(call: OpCall, x: Term, indices: Sequence[Term | None], is_trusted: bool = False) -> Term:
    vectors, dims, _ = _advanced(call, x, indices, is_trusted)
    sizes = tuple(1 if axis in dims.collapsed else size for axis, size in enumerate(x.dims))
    return Term(build.make(ops.GATHER, x.node, vectors.node, dims=dims, sizes=sizes))


# Decompositions use this form for indices that they have made themselves.
rule("_unsafe_index.Tensor", unless=_has_mask)(partial(_index, is_trusted=True))


def _puts_many_by_mask(x: Any, indices: Sequence[Any], values: Any, *_: Any) -> bool:
    return _has_mask(x, indices) and (sum(map(bool, indices)) > 1 or values.meta["val"].ndim > 0)


@rule("index_put", unless=_puts_many_by_mask)
def _index_put(call: OpCall, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool) -> Term:
    axis, mask = next((axis, each) for axis, each in enumerate(indices) if each)
    if mask.dtype in (dtypes.PRED, dtypes.U8):
        mask = mask.reshaped(mask.dims + (1,) * (len(x.dims) - len(mask.dims) - axis))
        values = filled(values, x.dims, x.dtype)
        return where(filled(mask, x.dims, dtypes.PRED), x + values if accumulate else values, x)
    vectors, dims, picked = _advanced(call, x, indices)
    values = reshape(values, values.dims[max(len(values.dims) - len(picked), 0) :])
    return _scatter(ops.ADD if accumulate else None, x, vectors, filled(values, picked, x.dtype), dims)


@rule("masked_scatter")
def _fill_in_order(call: OpCall, x: Term, mask: Term, source: Term) -> Term:
    x, size = expand(x, call.dims), math.prod(source.dims)
    chosen = reshape(expand(mask, call.dims), [math.prod(call.dims)])
    counts = running(ops.ADD, chosen.to(dtypes.S64), 0)
    call.require(counts <= size, "the mask picks more elements than the source has")
    if not size:
        return x
    return where(chosen.reshaped(x.dims), take(reshape(source, [size]), 0, counts - 1).reshaped(x.dims), x)


def _shares_storage(x: Any, *_: Any) -> bool:
    """Whether `as_strided` might reach elements of the storage that are not x's own."""
    value = x.meta["val"]
    if x.op != "call_function" or x.target is torch.ops.aten.as_strided.default:
        return True
    # Symbolic sizes are compared as expressions: their values would become guards.
    sizes = (value.untyped_storage().nbytes(), value.numel() * value.element_size())
    return str(sizes[0]) != str(sizes[1])


def _storage(call: OpCall, x: Term) -> tuple[Term, tuple[int, ...]]:
    order = memory_order(x.dims, call.source.stride())
    assert order is not None
    return permute(x, order), order


def _offsets(dims: Dims, strides: Sequence[int], start: int | None) -> Term:
    total = filled(start or 0, dims, dtypes.S64)
    for axis, stride in enumerate(strides):
        total += iota(dims, axis, dtypes.S64) * stride
    return total


@rule("as_strided", unless=_shares_storage)
def _as_strided(call: OpCall, x: Term, dims: Dims, strides: Sequence[int], start: int | None) -> Term:
    (storage, _) = _storage(call, x)
    size = math.prod(x.dims)
    order = memory_order(dims, strides)
    if order is not None and math.prod(dims) == size:
        return permute(reshape(storage, (dims[axis] for axis in order)), argsort(order))
    return take(reshape(storage, [size]), 0, _offsets(call.dims, strides, start))


@rule("as_strided_scatter", unless=_shares_storage)
def _strided_put(
    call: OpCall, x: Term, part: Term, dims: Dims, strides: Sequence[int], start: int | None
) -> Term:
    storage, order = _storage(call, x)
    flat = reshape(storage, [math.prod(x.dims)])
    numbers = IndexingDims((), (0,), (0,), len(dims))
    flat = _scatter(None, flat, _offsets(part.dims, strides, start), part.to(x.dtype), numbers)
    return permute(flat.reshaped(storage.dims), argsort(order))
