"""Sorts a scatter's updates by where they go, so that one thread can apply each run of them, in order.

Atomic additions of floats would be quicker, and would give a different sum on every run.
"""

from __future__ import annotations

import math

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.combiners import plain_ops
from hlow.hlo.formulas.expression import Term, concatenate, where
from hlow.hlo.formulas.special_arrays import sorted_by
from hlow.hlo.ir import Module, Node
from hlow.hlo.iteration import iteration
from hlow.hlo.rewrite import rewrite_module
from hlow.hlo.shapes import row_major_strides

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
    wide = Term(starts).to(dtypes.S64 if starts.dtype.bits == 64 else dtypes.S32)
    dims = starts.dims[:-1]
    key, is_inside = Term(build.full(dims, 0, wide.dtype)), Term(build.full(dims, True, dtypes.PRED))
    for n, bound in enumerate(bounds):
        part = wide.at(-1, n)
        is_inside = is_inside & (part >= 0) & (part < bound)
        key = key * bound + part
    return where(is_inside, key, math.prod(bounds)).to(dtypes.S32).node


def _starts(keys: Term, bounds: tuple[int, ...]) -> Node:
    parts: list[Term] = []
    for bound, stride in zip(bounds, row_major_strides(bounds)):
        part = keys / stride if stride > 1 else keys
        parts.append((part % bound if parts else part).reshaped((*keys.dims, 1)))
    return concatenate(parts, -1).node


def _sorted(node: Node) -> Node:
    count, dims = len(node.operands) // 2, node.indexing_dims
    targets, starts, updates = node.operands[:count], node.operands[count], node.operands[count + 1 :]
    vector, axis = dims.index_vector_dim, len(dims.indices_batch)
    starts = build.reshape(starts, (*starts.dims, 1)) if vector == starts.rank else starts
    order = [*dims.indices_batch, *(d for d in range(starts.rank) if d not in (*dims.indices_batch, vector))]
    leading = (*(starts.dims[d] for d in dims.indices_batch), ordered_updates(node))
    bounds = tuple(targets[0].dims[d] for d in dims.index_map)
    keys = _keys(build.reshape(build.transpose(starts, [*order, vector]), (*leading, len(bounds))), bounds)

    keys, places = sorted_by(keys, build.iota(leading, axis, dtypes.S32), axis)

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
    return build.make(ops.SCATTER, *targets, _starts(Term(keys), bounds), *moved, **attrs)


def sort_scatters(module: Module) -> Module:
    """Afterwards `indices_are_sorted` marks the scatters that were sorted here, and no others."""

    def rule(node: Node) -> Node | None:
        if node.op is not ops.SCATTER:
            return None
        if _should_sort(node):
            return _sorted(node)
        return node.with_attrs(indices_are_sorted=False) if node.attrs["indices_are_sorted"] else None

    return rewrite_module(module, rule)
