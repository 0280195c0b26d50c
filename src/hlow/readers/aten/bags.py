"""`embedding_bag`: each index's row is scattered to its bag, so the work follows the number of indices."""

from __future__ import annotations

import math
from typing import Any

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims, Padding
from hlow.hlo.formulas.expression import Term, apply, iota, where
from hlow.hlo.ir import Op
from hlow.readers.aten.arrays import along, filled, identity, literal, reduce, take, wide
from hlow.readers.aten.indexing import checked, gather_along, scatter_along
from hlow.readers.aten.reductions import running
from hlow.readers.aten.table import OpCall, rule

_MEAN, _MAX = 1, 2
_NOWHERE = -1  # A scatter skips it.


def combined_rows(op: Op, rows: Term, places: Term, count: int) -> Term:
    """`count` rows, each of which combines those whose place it is."""
    start = filled(identity(op, rows.dtype), (count, *rows.dims[1:]), rows.dtype)
    if 0 in rows.dims:
        return start
    dims = IndexingDims(tuple(range(1, len(rows.dims))), (0,), (0,), 1)
    combiner = build.combiner(op, rows.dtype)
    return Term(build.make(ops.SCATTER, start.node, places.node, rows.node, dims=dims, to_apply=combiner))


def _bag_of_each(indices: Term, offsets: Term) -> Term:
    starts = combined_rows(ops.ADD, filled(1, offsets.dims, dtypes.S64), offsets, indices.dims[0])
    return running(ops.ADD, starts, 0) - 1


def _by_row(values: Term, rows: Term) -> Term:
    return along(values, rows.dims, [0])


def _check_offsets(call: OpCall, offsets: Term, length: int) -> None:
    count = offsets.dims[0]
    call.require(offsets.sliced(0, 0, 1).equals(0), "the first offset must be 0")
    call.require(offsets <= length, "an offset lies beyond the indices")
    call.require(
        offsets.sliced(0, 0, count - 1) <= offsets.sliced(0, 1, count), "the offsets must not decrease"
    )


def _places_of_maxima(rows: Term, bags: Term, count: int) -> Term:
    """The first of equals wins. So does a NaN that is first in its bag, and no other."""
    places = iota(bags.dims, 0, dtypes.S64)
    is_first = places.equals(take(combined_rows(ops.MINIMUM, places, bags, count), 0, bags))
    keys = where(rows.differs(rows), where(_by_row(is_first, rows), math.inf, rows.like(-math.inf)), rows)
    is_greatest = keys.equals(take(combined_rows(ops.MAXIMUM, keys, bags, count), 0, bags))
    return combined_rows(ops.MINIMUM, where(is_greatest, _by_row(places, rows), rows.dims[0]), bags, count)


@rule("_embedding_bag _embedding_bag_forward_only")
def _bags(call: OpCall, table: Term, indices: Term, offsets: Term, *options: Any) -> list[Term | None]:
    _by_frequency, mode, _sparse, weights, _has_last_offset, padding = options
    _check_offsets(call, offsets, indices.dims[0])
    if 0 in indices.dims:
        return [None] * 4
    count, indices = call.dims[0], checked(call, indices, table.dims[0])
    all_bags = _bag_of_each(indices, offsets)
    bags = where(indices.equals(padding), _NOWHERE, all_bags)
    sizes = combined_rows(ops.ADD, bags.like(1), bags, count)
    rows, winners = wide(take(table, 0, indices)), None
    if mode == _MAX:
        is_filled = along(sizes > 0, call.dims, [0])
        winners = where(is_filled, take(indices, 0, _places_of_maxima(rows, bags, count)), 0)
        result = where(is_filled, gather_along(table, 0, winners), 0)
    else:
        result = combined_rows(ops.ADD, rows * _by_row(wide(weights), rows) if weights else rows, bags, count)
    if mode == _MEAN:
        result /= _by_row(apply(ops.MAXIMUM, sizes, 1).to(result.dtype), result)
    assert call.shapes[2]
    spare = Padding(0, call.shapes[2].dims[0] - count)  # One form has a size for the last offset too.
    return [result, all_bags, Term(build.pad(sizes.node, literal(0, sizes.dtype).node, [spare])), winners]


def _is_sparse_or_by_frequency(*arguments: Any) -> bool:
    by_frequency, _mode, sparse = arguments[7:10]
    return bool(by_frequency or sparse)


@rule("_embedding_bag_backward", unless=_is_sparse_or_by_frequency)
def _table_gradient(call: OpCall, gradient: Term, indices: Term, offsets: Term, *saved: Any) -> Term | None:
    _bags, sizes, winners, _height, _by_frequency, mode, _sparse, weights, padding = saved
    if 0 in (*indices.dims, *gradient.dims):
        return None
    count, gradient = gradient.dims[0], wide(gradient)
    sizes = _by_row(sizes.sliced(0, 0, count), gradient)
    if mode == _MAX:
        zeros = filled(0, call.dims, call.wide)
        return scatter_along(ops.ADD, zeros, 0, where(sizes > 0, winners, _NOWHERE), gradient)
    bags = _bag_of_each(indices, offsets)
    rows = take(gradient / sizes.to(gradient.dtype) if mode == _MEAN else gradient, 0, bags)
    rows = rows * _by_row(wide(weights), rows) if weights else rows
    places = where(indices.equals(padding) | (bags >= count), _NOWHERE, indices)
    return combined_rows(ops.ADD, rows, places, call.dims[0])


@rule("_embedding_bag_per_sample_weights_backward")
def _weights_gradient(
    call: OpCall, gradient: Term, table: Term, indices: Term, offsets: Term, *options: Any
) -> Term:
    bags, padding = _bag_of_each(indices, offsets), options[-1]
    sums = reduce(ops.ADD, wide(take(gradient, 0, bags)) * wide(take(table, 0, indices)), [1])
    return where(indices.equals(padding) | (bags >= gradient.dims[0]), 0, sums)
