"""Sorts a scatter's updates by where they go, so that one thread can apply each run of them, in order.

Atomic additions of floats would be quicker, and would give a different sum on every run.
"""

from __future__ import annotations

import math

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.combiners import plain_ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.iteration import iteration
from hlow.hlo.rewrite import rewrite_module
from hlow.hlo.shapes import ArrayShape, row_major_strides

FEW_UPDATES = 16  # to one place; a thread applies this many in turn sooner than they could be sorted

_BITWISE = {ops.ADD: "add", ops.AND: "and", ops.OR: "or"}
_ATOMICS = {dtypes.U32: _BITWISE, dtypes.S32: _BITWISE | {ops.MINIMUM: "min", ops.MAXIMUM: "max"}}


def atomic_for(scatter: Node) -> str | None:
    """The atomic operation that gives the scatter's exact result in any order."""
    plain = None if scatter.is_tuple else plain_ops(scatter.attrs["to_apply"])
    return _ATOMICS.get(scatter.dtype, {}).get(plain[0]) if plain else None


def ordered_updates(scatter: Node) -> int:
    """How many updates might fall on one element."""
    loops = iteration(scatter)
    return math.prod(loops.sizes[axis] for axis in loops.serial)


def _should_sort(node: Node) -> bool:
    whole, dims = node.operands[0], node.indexing_dims
    window = dict(zip(dims.operand_window(whole.rank), (node.operands[-1].dims[d] for d in dims.window)))
    if node.attrs["unique_indices"] or atomic_for(node) or not dims.index_map:
        return False
    can_overlap_partly = any(window.get(d, 1) > 1 for d in dims.index_map)
    places = math.prod(whole.dims[d] for d in dims.index_map)
    return not can_overlap_partly and 0 < places < 2**31 and FEW_UPDATES < ordered_updates(node) < 2**31


def _keys(starts: Node, bounds: tuple[int, ...]) -> Node:
    """Each start as one number. Those out of bounds come after all others."""
    wide = build.convert(starts, dtypes.S64 if starts.dtype.bits == 64 else dtypes.S32)
    dims, last = starts.dims[:-1], starts.rank - 1
    key, is_inside = build.full(dims, 0, wide.dtype), build.full(dims, True, dtypes.PRED)
    for n, bound in enumerate(bounds):
        part = build.reshape(build.slice_along(wide, last, n, n + 1), dims)
        for direction, limit in (("GE", 0), ("LT", bound)):
            is_inside = build.make(
                ops.AND, is_inside, build.compare(direction, part, build.full_like(part, limit))
            )
        key = build.make(ops.ADD, build.make(ops.MULTIPLY, key, build.full_like(key, bound)), part)
    return build.convert(build.select(is_inside, key, build.full_like(key, math.prod(bounds))), dtypes.S32)


def _starts(keys: Node, bounds: tuple[int, ...]) -> Node:
    parts: list[Node] = []
    for bound, stride in zip(bounds, row_major_strides(bounds)):
        part = build.make(ops.DIVIDE, keys, build.full_like(keys, stride)) if stride > 1 else keys
        part = build.make(ops.REMAINDER, part, build.full_like(keys, bound)) if parts else part
        parts.append(build.reshape(part, (*keys.dims, 1)))
    return build.concatenate(parts, keys.rank)


def _sorted(node: Node) -> Node:
    count, dims = len(node.operands) // 2, node.indexing_dims
    targets, starts, updates = node.operands[:count], node.operands[count], node.operands[count + 1 :]
    vector, axis = dims.index_vector_dim, len(dims.indices_batch)
    starts = build.reshape(starts, (*starts.dims, 1)) if vector == starts.rank else starts
    order = [*dims.indices_batch, *(d for d in range(starts.rank) if d not in (*dims.indices_batch, vector))]
    leading = (*(starts.dims[d] for d in dims.indices_batch), ordered_updates(node))
    bounds = tuple(targets[0].dims[d] for d in dims.index_map)
    keys = _keys(build.reshape(build.transpose(starts, [*order, vector]), (*leading, len(bounds))), bounds)

    less = build.computation(
        "less", [ArrayShape(dtypes.S32, ())] * 4, lambda x, y, *_: build.compare("LT", x, y)
    )
    places = build.iota(leading, axis, dtypes.S32)
    keys, places = build.elements(
        build.make(ops.SORT, keys, places, dimension=axis, to_apply=less, is_stable=True)
    )

    picks = [d for d in range(updates[0].rank) if d not in dims.window]
    permutation = [*(picks[d - (d > vector)] for d in order), *dims.window]
    sizes = tuple(updates[0].dims[d] for d in dims.window)
    batch, window = tuple(range(axis)), tuple(range(axis + 1, axis + 1 + len(sizes)))
    moved = [
        build.make(
            ops.GATHER,
            build.reshape(build.transpose(update, permutation), leading + sizes),
            places,
            dims=IndexingDims(window, (axis,), (axis,), axis + 1, batch, batch),
            sizes=(1,) * len(leading) + sizes,
        )
        for update in updates
    ]
    dims = dims._replace(window=window, index_vector_dim=axis + 1, indices_batch=batch)
    attrs = node.attrs | {"dims": dims, "indices_are_sorted": True}
    return build.make(ops.SCATTER, *targets, _starts(keys, bounds), *moved, **attrs)


def sort_scatters(module: Module) -> Module:
    """Afterwards `indices_are_sorted` marks the scatters that were sorted here, and no others."""

    def rule(node: Node) -> Node | None:
        if node.op is not ops.SCATTER:
            return None
        if _should_sort(node):
            return _sorted(node)
        return node.with_attrs(indices_are_sorted=False) if node.attrs["indices_are_sorted"] else None

    return rewrite_module(module, rule)
