"""Dynamic slices, gathers and scatters that are simpler than they look."""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Dims, IndexingDims
from hlow.hlo.ir import Node
from hlow.passes.fold import splat_value
from hlow.passes.scalar_functions import map_over
from hlow.passes.simplify.registry import rewrite
from hlow.passes.simplify.views import as_spread


def _window(node: Node) -> tuple[tuple[Node, ...], Dims]:
    """The starts and sizes of a dynamic slice or update."""
    if node.op is ops.DYNAMIC_SLICE:
        return node.operands[1:], node.dims
    return node.operands[2:], node.operands[1].dims


@rewrite(ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE)
def clamp_known_starts(node: Node) -> Node | None:
    """A constant start -> where it is clamped to. The start of a whole dimension -> 0."""
    starts, sizes = _window(node)
    clamped = list(starts)
    for axis, (value, size, whole) in enumerate(zip(map(splat_value, starts), sizes, node.operands[0].dims)):
        if (size == whole) if value is None else not 0 <= int(value) <= whole - size:
            position = 0 if value is None or int(value) < 0 else whole - size
            clamped[axis] = build.constant(position, starts[axis].dtype)
    return (
        None if tuple(clamped) == starts else node.with_operands([*node.operands[: -len(starts)], *clamped])
    )


@rewrite(ops.DYNAMIC_SLICE)
def static_dynamic_slice(node: Node) -> Node | None:
    """dynamic-slice(x, constants) -> slice(x)"""
    x, *starts = node.operands
    known = [int(value) for value in map(splat_value, starts) if value is not None]
    if len(known) < len(starts):
        return None
    return build.slice_(x, known, [start + size for start, size in zip(known, node.dims)])


@rewrite(ops.DYNAMIC_SLICE)
def dynamic_slice_of_broadcast(node: Node) -> Node | None:
    """dynamic-slice(broadcast(x)) -> broadcast(dynamic-slice(x))"""
    x, *starts = node.operands
    spread = as_spread(x)
    if spread is None:
        return None
    sizes = tuple(node.dims[axis] for axis in spread.axes)
    part = build.make(ops.DYNAMIC_SLICE, spread.source, *(starts[axis] for axis in spread.axes), sizes=sizes)
    return build.broadcast(part, node.dims, spread.axes)


@rewrite(ops.DYNAMIC_SLICE)
def read_back_update(node: Node) -> Node | None:
    """dynamic-slice(update(x, u, i), i) -> u"""
    x = node.operands[0]
    return x.operands[1] if x.op is ops.DYNAMIC_UPDATE_SLICE and _window(x) == _window(node) else None


@rewrite(ops.DYNAMIC_UPDATE_SLICE)
def trivial_update(node: Node) -> Node | None:
    """An update of everything -> the update, and update(x, dynamic-slice(x, i), i) -> x"""
    x, update = node.operands[:2]
    if update.dims == x.dims:
        return update
    restores = update.op is ops.DYNAMIC_SLICE and update.operands[0] is x and _window(update) == _window(node)
    return x if restores else None


@rewrite(ops.DYNAMIC_UPDATE_SLICE)
def overwritten_update(node: Node) -> Node | None:
    """update(update(x, a, i), b, i) -> update(x, b, i)"""
    x, *rest = node.operands
    is_lost = x.op is ops.DYNAMIC_UPDATE_SLICE and _window(x) == _window(node)
    return node.with_operands([x.operands[0], *rest]) if is_lost else None


def _single_start(indices: Node, dims: IndexingDims, rank: int) -> list[Node] | None:
    """The start along each axis of the operand, if `indices` holds one index vector."""
    count = len(dims.index_map)
    if indices.array.size != count:
        return None
    vector = build.reshape(indices, [count])
    starts = [build.constant(0, indices.dtype)] * rank
    for place, axis in enumerate(dims.index_map):
        starts[axis] = build.reshape(build.slice_(vector, [place], [place + 1]), ())
    return starts


@rewrite(ops.GATHER)
def gather_one_window(node: Node) -> Node | None:
    """A gather with one index vector -> dynamic-slice. Both clamp."""
    (x, indices), sizes = node.operands, tuple(node.attrs["sizes"])
    starts = _single_start(indices, node.indexing_dims, x.rank)
    if starts is None or 0 in sizes:
        return None
    return build.reshape(build.make(ops.DYNAMIC_SLICE, x, *starts, sizes=sizes), node.dims)


@rewrite(ops.SCATTER)
def scatter_one_window(node: Node) -> Node | None:
    """A scatter with one index vector -> update(x, combine(dynamic-slice(x, i), u), i)

    An update clamps where a scatter skips, so out of range it writes back what was there.
    """
    count, dims = len(node.operands) // 2, node.indexing_dims
    inputs, indices, updates = node.operands[:count], node.operands[count], node.operands[count + 1 :]
    whole = inputs[0].dims
    starts = _single_start(indices, dims, len(whole))
    if starts is None:
        return None
    extents = {
        axis: updates[0].dims[along] for axis, along in zip(dims.operand_window(len(whole)), dims.window)
    }
    sizes = tuple(extents.get(axis, 1) for axis in range(len(whole)))
    old = [build.make(ops.DYNAMIC_SLICE, x, *starts, sizes=sizes) for x in inputs]
    new = map_over(node.attrs["to_apply"], [*old, *(build.reshape(update, sizes) for update in updates)])
    if new is None:
        return None
    fits = build.constant(True, dtypes.PRED)
    for axis in dims.index_map:
        last = min(whole[axis] - sizes[axis], indices.dtype.bounds[1])
        for direction, bound in ("GE", 0), ("LE", last):
            test = build.compare(direction, starts[axis], build.constant(bound, indices.dtype))
            fits = build.make(ops.AND, fits, test)
    fits = build.broadcast(fits, sizes, ())
    windows = [build.select(fits, *pair) for pair in zip(new, old)]
    return build.one_or_tuple(
        [build.make(ops.DYNAMIC_UPDATE_SLICE, *pair, *starts) for pair in zip(inputs, windows)]
    )
