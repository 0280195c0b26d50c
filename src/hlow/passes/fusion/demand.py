"""How much of each array a padded computation needs: along each axis, the elements before some size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce

from hlow.hlo import build, ops
from hlow.hlo.attributes import Dims, WindowDim
from hlow.hlo.combiners import cumulative_axis
from hlow.hlo.ir import Attrs, Computation, Node
from hlow.hlo.iteration import has_loops, iteration, loop_limits, reshape_groups, result_dims
from hlow.hlo.shapes import ceil_div, leaves
from hlow.hlo.sizes import Size, maximum, minimum
from hlow.passes.fusion.in_place import targets_of
from hlow.passes.fusion.operand_indices import preserved_axes


def _within(count: int, dim: int) -> int:
    return minimum(maximum(count, 0), dim)


def marked_sizes(x: Node) -> list[int]:
    """How much of the array its marks leave."""
    dims = list(x.dims)
    while x.op is ops.MASK:
        dims[x.attrs["dimension"]] = minimum(dims[x.attrs["dimension"]], x.attrs["size"])
        x = x.operands[0]
    return dims


def _limits(node: Node, wanted: Dims) -> Dims:
    """Where the node's loops may stop, if this much of its result is wanted."""
    loops, limits = iteration(node), list(loop_limits(node))
    if loops.result is not None:
        along = dict(zip(loops.result, wanted))
        if (running := cumulative_axis(node)) and running[1]:  # Its loop starts from the far end.
            del along[running[0]]
        if node.op is ops.SPLIT_ROWS:
            real = enumerate(node.attrs["sizes"], node.attrs["dimension"])
            along |= {axis: minimum(along[axis], size) for axis, size in real}
    elif node.op is ops.MERGE_ROWS:  # Its loops must stop at the sizes, or padding would land on real rows.
        axis = node.attrs["dimension"]
        along = dict(enumerate((*wanted[:axis], *node.attrs["sizes"], *wanted[axis + 1 :])))
    elif node.op is ops.DYNAMIC_UPDATE_SLICE:  # An element lands at its own index or beyond.
        along = dict(enumerate(map(minimum, wanted, marked_sizes(node.operands[1]))))
    else:
        numbers = node.indexing_dims
        along = {axis: wanted[d] for d, axis in zip(numbers.operand_window(len(wanted)), numbers.window)}
    for axis, limit in along.items():
        limits[axis] = minimum(limits[axis], limit)
    return tuple(limits)


def _under_windows(count: int, window: WindowDim) -> int:
    reach = (count - 1) * window.stride + (window.size - 1) * window.dilation + 1
    return ceil_div(reach - window.low, window.base_dilation)


def _shifted_reads(node: Node, position: int, limits: Dims) -> dict[int, int]:
    """Operand dimension -> how far it is read, for those that a loop does not simply run along."""
    op, attrs, x = node.op, node.attrs, node.operands[position]
    if op is ops.RESHAPE:
        return {
            these[0]: ceil_div(
                limits[those[0]] * math.prod(node.dims[d] for d in those[1:]),
                math.prod(x.dims[d] for d in these[1:]),
            )
            for these, those in reshape_groups(x.dims, node.dims)
        }
    if op is ops.SPLIT_ROWS:
        return {attrs["dimension"]: math.prod(attrs["sizes"])}
    if op is ops.SLICE:
        ranges = zip(limits, attrs["starts"], attrs["strides"])
        return {d: start + (count - 1) * stride + 1 for d, (count, start, stride) in enumerate(ranges)}
    if op is ops.PAD:
        return {d: ceil_div(limits[d] - p.low, p.interior + 1) for d, p in enumerate(attrs["padding"])}
    if op is ops.CONCATENATE:
        axis = attrs["dimension"]
        return {axis: limits[axis] - sum(part.dims[axis] for part in node.operands[:position])}
    if op is ops.REDUCE_WINDOW:
        return {d: _under_windows(limits[d], window) for d, window in enumerate(attrs["window"])}
    if op is ops.CONVOLUTION:
        dims = node.conv_dims
        if position == 1:
            return {dims.kernel_input: limits[-1]}
        spatial = zip(dims.input_spatial, dims.output_spatial, attrs["window"])
        found = {d: _under_windows(limits[axis], window) for d, axis, window in spatial}
        return found | ({dims.input_feature: limits[-1]} if attrs["feature_group_count"] == 1 else {})
    if op is ops.SCATTER and position == len(node.operands) // 2:
        numbers = node.indexing_dims
        picks = (limit for axis, limit in enumerate(limits) if axis not in numbers.window)
        return dict(zip((d for d in range(x.rank) if d != numbers.index_vector_dim), picks))
    return {}


def _reads(node: Node, position: int, limits: Dims) -> Dims:
    dims = node.operands[position].dims
    if ops.is_elementwise(node) or not dims:
        return limits[: len(dims)]
    found = _shifted_reads(node, position, limits)
    found |= {d: limits[axis] for d, axis in preserved_axes(node, position).items()}
    return tuple(
        _within(found[d], dim) if isinstance(found.get(d), Size) else dim for d, dim in enumerate(dims)
    )


def _is_computed(node: Node) -> bool:
    return has_loops(node) and all(leaf.size for leaf in leaves(node.shape))


def _union(parts: Iterable[Sequence[int]]) -> Dims:
    return tuple(reduce(maximum, along_an_axis) for along_an_axis in zip(*parts))


def _handed_on(node: Node) -> tuple[Dims, ...]:
    """How much of each array a loop or a branch needs of whatever becomes its result."""
    if node.op is ops.WHILE:
        sources = [node.operands[0], node.attrs["body"].root]
    else:
        sources = [branch.root for branch in node.called]
    return tuple(_union(map(marked_sizes, alike)) for alike in zip(*map(build.arrays_of, sources)))


def find_limits(computation: Computation) -> dict[Node, Attrs]:
    """The attributes that say where loops and copies may stop early. No mask may have a fill any more."""
    wanted: dict[Node, Dims] = {}
    found: dict[Node, Attrs] = {}

    def want(x: Node, dims: Dims | None = None) -> None:
        """By default, all of it."""
        if not x.is_tuple or _is_computed(x):
            dims = result_dims(x) if dims is None else dims
            wanted[x] = _union((wanted[x], dims)) if x in wanted else dims

    for node in (computation.root, *computation.effects):
        want(node)
    for node in reversed(computation.nodes):
        own = wanted.get(node)
        if own is not None and node.op is ops.MASK:
            want(node.operands[0], tuple(map(minimum, own, marked_sizes(node))))
        elif own is not None and node.op in (ops.PACK, ops.GET_TUPLE_ELEMENT):  # A pack moves nothing by now.
            want(node.operands[0], own)
        elif own is not None and _is_computed(node):
            limits, targets = _limits(node, own), len(targets_of(node))
            if limits != iteration(node).sizes:
                found[node] = {"loop_limits": limits}
            for position, x in enumerate(node.operands):
                want(x, own if position < targets else _reads(node, position, limits))
        else:
            for x in node.operands:
                want(x)
    for node in computation.nodes:
        if node.op in (ops.WHILE, ops.CONDITIONAL):
            found[node] = {"needed_dims": _handed_on(node)}
        elif targets_of(node) and not node.is_tuple and node.operands[0] in wanted:
            found.setdefault(node, {})["needed_dims"] = (wanted[node.operands[0]],)
    return found
