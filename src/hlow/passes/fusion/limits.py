"""Finds where each loop of a padded computation may stop, and takes out the masks that this makes needless.

    reduce(mask(exp(x), n, 0))  ->  reduce(exp(x)), where both loops stop at n

Demand flows backwards from the masks: a node is computed only as far as some reader needs it. Beyond that
its array holds stale values, which is all that padding ever promised.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from hlow.hlo import ops
from hlow.hlo.combiners import can_reorder, plain_ops
from hlow.hlo.ir import Attrs, Computation, Node
from hlow.hlo.iteration import CONTRACTIONS, axis_of_rows, dot_axes, is_pointwise, iteration, loop_limits
from hlow.hlo.rewrite import rewrite_nodes
from hlow.hlo.shapes import ceil_div
from hlow.hlo.sizes import Size, least, maximum, minimum
from hlow.passes.fold import splat_value
from hlow.passes.fusion.demand import find_limits, marked_sizes
from hlow.passes.fusion.operand_indices import preserved_axes
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.padding.padder import select_first
from hlow.target.machine import Machine

IsFill = Callable[[Node], bool]

_MAY_KNOW_SIZES = ops.MASK, ops.SPLIT_ROWS, ops.MERGE_ROWS, ops.WHILE, ops.CONDITIONAL


def _is_zero(fill: Node) -> bool:
    return (value := splat_value(fill)) is not None and not value


def _is_dropped_index(fill: Node) -> bool:
    return (value := splat_value(fill)) is not None and bool(np.all(value < 0))


def _unmasked(x: Node, axis: int, is_fill: IsFill) -> tuple[Node, int] | None:
    """If x is such a fill from some size on: an array that equals it before there, and the size."""
    if x.op is ops.MASK and len(x.operands) > 1 and is_fill(x.operands[2]):
        if x.attrs["dimension"] == axis:
            return x.with_operands(x.operands[:1]), x.attrs["size"]
        inner: int | None = axis
    elif x.op in (ops.TRANSPOSE, ops.PACK):
        inner = x.attrs["dimensions"][axis]
    elif x.op is ops.RESHAPE or x.op is ops.PAD and is_fill(x.operands[1]):
        inner = next((d for d, outer in preserved_axes(x, 0).items() if outer == axis), None)
    else:
        is_a_mark = x.op is ops.MASK and len(x.operands) == 1
        converts_zeros = x.op is ops.CONVERT and is_fill is _is_zero
        inner = axis if is_a_mark or converts_zeros else None
    found = None if inner is None else _unmasked(x.operands[0], inner, is_fill)
    return found and (x.with_operands([found[0], *x.operands[1:]]), found[1])


def _idle_tails(node: Node) -> Iterator[tuple[int, dict[int, tuple[int, IsFill]]]]:
    """Each loop that does nothing where operands hold a fill: operand -> (its axis there, that fill)."""
    loops, count = iteration(node), len(node.operands) // 2
    if node.op is ops.DOT:
        left, right = dot_axes(node)
        for axis in loops.reduced:
            yield axis, {0: (left.index(axis), _is_zero), 1: (right.index(axis), _is_zero)}
    elif node.op is ops.CONVOLUTION and node.attrs["feature_group_count"] == 1:
        dims = node.conv_dims
        yield loops.reduced[-1], {0: (dims.input_feature, _is_zero), 1: (dims.kernel_input, _is_zero)}
    elif node.op is ops.REDUCE and (can_reorder(node) or not plain_ops(node.attrs["to_apply"])):
        for axis in loops.reduced:
            yield axis, {n: (axis, _is_like(initial)) for n, initial in enumerate(node.operands[count:])}
    elif node.op is ops.SCATTER and node.indexing_dims.index_map:
        numbers = node.indexing_dims
        picks = [axis for axis in range(len(loops.sizes)) if axis not in numbers.window]
        for n, axis in enumerate(picks):
            yield axis, {count: (n + (n >= numbers.index_vector_dim), _is_dropped_index)}


def _is_like(initial: Node) -> IsFill:
    def is_like(fill: Node) -> bool:
        value, wanted = splat_value(fill), splat_value(initial)
        return fill is initial or value is not None and wanted is not None and bool(value == wanted)

    return is_like


def _stopping_early(node: Node, machine: Machine) -> Node | None:
    if node.op not in (ops.REDUCE, ops.SCATTER, *CONTRACTIONS) or is_pointwise(node):
        return None
    operands, limits = list(node.operands), list(loop_limits(node))
    for axis, masked in _idle_tails(node):
        found = {n: each for n in masked if (each := _unmasked(operands[n], *masked[n]))}
        if len(found) < len(masked) or len({size for _, size in found.values()}) > 1:
            continue
        limits[axis] = size = next(iter(found.values()))[1]
        counts_words = node.op in CONTRACTIONS and axis == len(limits) - 1
        parts = unit_of(node, machine).parts if counts_words else 1
        # A microkernel takes whole words, and at least one. The masks then stay, for what that adds.
        if node.op in CONTRACTIONS and (parts > 1 or least(size) < 1):
            limits[axis] = minimum(ceil_div(maximum(size, 1), parts) * parts, iteration(node).sizes[axis])
            continue
        for n, (x, _) in found.items():
            operands[n] = x
    changed = tuple(limits) != loop_limits(node)
    return node.with_operands(operands).with_attrs(loop_limits=tuple(limits)) if changed else None


def _ordering_real_rows(node: Node) -> Node | None:
    if (axis := axis_of_rows(node)) is None:
        return None
    x = node.operands[0]
    outer, along = marked_sizes(x)[axis], node.attrs.get("dimension", x.rank - 1)
    rows = outer * math.prod(size for d, size in enumerate(x.dims) if d not in (axis, along))
    return node.with_attrs(live_rows=rows) if isinstance(rows, Size) else None


def _as_select(node: Node) -> Node | None:
    if node.op is not ops.MASK or len(node.operands) == 1:
        return None
    x, count, fill = node.operands
    return select_first(node.with_operands([x]), node.attrs["dimension"], count, fill)


def _with_limits(computation: Computation, limits: dict[Node, Attrs]) -> Computation:
    originals = iter(computation.nodes)  # Nodes are offered in order, each in the place of its original.

    def rule(node: Node) -> Node | None:
        found = limits.get(next(originals))
        if node.op is ops.MASK:
            return node.operands[0]
        return None if found is None else node.with_attrs(**found)

    return rewrite_nodes(computation, rule)


def limit_loops(computation: Computation, machine: Machine) -> Computation:
    if not any(node.op in _MAY_KNOW_SIZES for node in computation.nodes):
        return computation
    computation = rewrite_nodes(
        computation, lambda node: _stopping_early(node, machine) or _ordering_real_rows(node)
    )
    computation = rewrite_nodes(computation, _as_select)
    return _with_limits(computation, find_limits(computation))
