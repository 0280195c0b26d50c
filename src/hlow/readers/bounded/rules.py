"""Each op at real sizes. A rule takes the node as it is written, and its operands at their real sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hlow.hlo import build, custom_calls, dtypes, ops, sizes
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Node, Op
from hlow.hlo.shapes import ArrayShape, TupleShape, ceil_div, leaves
from hlow.hlo.verifier import infer_shape
from hlow.readers.bounded import markers
from hlow.readers.bounded.markers import UNBOUNDED
from hlow.readers.bounded.resizing import resized, strided
from hlow.readers.bounded.scope import Place, Scope

Rule = Callable[..., Node]
_RULES: dict[Op | str, Rule] = {}


def rule(*keys: Op | str) -> Callable[[Rule], Rule]:
    """Registers a rule for these ops, and these targets of custom calls."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(keys, function))
        return function

    return register


def at_real_sizes(scope: Scope, node: Node, operands: Sequence[Node]) -> Node:
    key = node.attrs["target"] if node.op is ops.CUSTOM_CALL else node.op
    return _RULES.get(key, _only_at_bounds)(scope, node, *operands)


def remade(node: Node, operands: Sequence[Node], **changes: Any) -> Node:
    attrs: Any = {**node.attrs, **changes}
    return Node(node.op, infer_shape(node.op, operands, attrs, node.shape), tuple(operands), attrs, node.name)


def alike(numbers: Iterable[int], rank: int) -> list[list[Place]]:
    """Says that these operands have equal dimensions."""
    numbers = list(numbers)
    return [[(number, axis) for number in numbers] for axis in range(rank)]


def paired(
    first: int, first_axes: Iterable[int], second: int, second_axes: Iterable[int]
) -> list[list[Place]]:
    return [[(first, a), (second, b)] for a, b in zip(first_axes, second_axes)]


def _only_at_bounds(scope: Scope, node: Node, *operands: Node) -> Node:
    def whole(x: Node, written: ArrayShape) -> Node:
        for axis, bound in enumerate(written.dims):
            x = scope.at_bound(x, axis, bound)
        return x

    require(all(UNBOUNDED not in leaf.dims for leaf in leaves(node.shape)), "nothing tells its result's size")
    return node.with_operands(
        [
            build.nested(map(whole, build.arrays_of(x), leaves(old.shape)), old.shape)
            for x, old in zip(operands, node.operands)
        ]
    )


@rule(ops.TUPLE, ops.COPY, ops.OPT_BARRIER, ops.ADD_DEPENDENCY, ops.TRANSPOSE, ops.REVERSE)
def _as_it_is(scope: Scope, node: Node, *operands: Node) -> Node:
    return remade(node, operands)


@rule(ops.GET_TUPLE_ELEMENT)
def _element(scope: Scope, node: Node, x: Node) -> Node:
    return build.element(x, node.attrs["index"])


@rule(*custom_calls.ANNOTATIONS)
def _annotation(scope: Scope, node: Node, *operands: Node) -> Node:
    is_plain = [x.shape for x in node.operands] == [node.shape]
    return operands[0] if is_plain else _only_at_bounds(scope, node, *operands)


@rule(*ops.MAYBE_ELEMENTWISE, ops.MAP, ops.SORT)
def _elementwise(scope: Scope, node: Node, *operands: Node) -> Node:
    rank = operands[0].rank
    if node.op is ops.BITCAST_CONVERT and node.rank < rank:
        return remade(node, [scope.at_bound(operands[0], node.rank, node.operands[0].dims[-1])])
    return remade(node, scope.agreeing(operands, alike(range(len(operands)), rank)))


@rule(ops.REDUCE, ops.REDUCE_WINDOW)
def _reduction(scope: Scope, node: Node, *operands: Node) -> Node:
    return remade(node, scope.agreeing(operands, alike(range(len(operands) // 2), operands[0].rank)))


@rule(ops.BROADCAST)
def _broadcast(scope: Scope, node: Node, x: Node) -> Node:
    found = dict(zip(node.attrs["dimensions"], x.dims))
    dims = [found.get(axis, size) for axis, size in enumerate(node.dims)]
    require(UNBOUNDED not in dims, "nothing tells its result's size")
    return build.broadcast(x, dims, node.attrs["dimensions"])


@rule(ops.CONCATENATE)
def _concatenate(scope: Scope, node: Node, *parts: Node) -> Node:
    groups = alike(range(len(parts)), node.rank)
    del groups[node.attrs["dimension"]]
    return remade(node, scope.agreeing(parts, groups))


@rule(ops.PAD)
def _pad(scope: Scope, node: Node, x: Node, fill: Node) -> Node:
    """Negative padding may not remove more than there is."""
    shortest = [
        ceil_div(p.interior - p.low - p.high, p.interior + 1) if p.low + p.high < 0 else 0
        for p in node.attrs["padding"]
    ]
    return remade(node, [resized(x, list(map(sizes.maximum, x.dims, shortest))), fill])


@rule(ops.SLICE)
def _slice(scope: Scope, node: Node, x: Node) -> Node:
    """A slice of a whole dimension keeps its size. Any other has the size that is written."""
    bounds = node.operands[0].dims
    dims = tuple(
        size if length == bound else length for size, length, bound in zip(x.dims, node.dims, bounds)
    )
    return strided(x, node.attrs["starts"], node.attrs["strides"], dims)


def _windowed(x: Node, bounds: Sequence[int], window: Sequence[int]) -> tuple[Node, tuple[int, ...]]:
    """An operand and the window to take of it. XLA keeps a window's start inside the bound, not the size."""
    real = tuple(size if width == bound else width for size, width, bound in zip(x.dims, window, bounds))
    extent = [
        size if width == bound or bound == UNBOUNDED or (width == 1 and size != 0) else bound
        for size, width, bound in zip(x.dims, window, bounds)
    ]
    return resized(x, extent), real


@rule(ops.DYNAMIC_SLICE)
def _dynamic_slice(scope: Scope, node: Node, x: Node, *starts: Node) -> Node:
    x, window = _windowed(x, node.operands[0].dims, node.attrs["sizes"])
    return remade(node, [x, *starts], sizes=window)


@rule(ops.DYNAMIC_UPDATE_SLICE)
def _dynamic_update_slice(scope: Scope, node: Node, *operands: Node) -> Node:
    """An update of a whole dimension gives it its size. That is how TensorFlow's lists get theirs."""
    x, update, *starts = operands
    dims, extent, written = [], [], []
    for size, width, bound, span in zip(x.dims, update.dims, node.dims, node.operands[1].dims):
        is_whole = span == bound
        dims.append(width if is_whole and width != bound else size)
        extent.append(dims[-1] if is_whole or bound == UNBOUNDED else bound)
        written.append(dims[-1] if is_whole else width)
    return resized(remade(node, [resized(x, extent), resized(update, written), *starts]), dims)


def _with_whole_index_vectors(scope: Scope, node: Node, operands: list[Node], number: int) -> None:
    axis, indices = node.indexing_dims.index_vector_dim, operands[number]
    if axis < indices.rank:
        operands[number] = scope.at_bound(indices, axis, node.operands[number].dims[axis])


@rule(ops.GATHER)
def _gather(scope: Scope, node: Node, *given: Node) -> Node:
    dims, written = node.indexing_dims, node.attrs["sizes"]
    operands = scope.agreeing(given, paired(0, dims.operand_batch, 1, dims.indices_batch))
    _with_whole_index_vectors(scope, node, operands, 1)
    x, window = _windowed(operands[0], node.operands[0].dims, written)
    kept = dims.operand_window(x.rank)
    window = tuple(window[axis] if axis in kept else width for axis, width in enumerate(written))
    return remade(node, [x, operands[1]], sizes=window)


@rule(ops.SCATTER)
def _scatter(scope: Scope, node: Node, *given: Node) -> Node:
    dims, count = node.indexing_dims, len(given) // 2
    inputs, updates = range(count), range(count + 1, len(given))
    target, update = node.operands[0], node.operands[-1]
    target_groups, update_groups = alike(inputs, target.rank), alike(updates, update.rank)
    counted = [axis for axis in range(given[count].rank) if axis != dims.index_vector_dim]
    batches = dict(zip(dims.indices_batch, dims.operand_batch))
    for axis, position in zip(counted, (axis for axis in range(update.rank) if axis not in dims.window)):
        update_groups[position] += [(count, axis), *(target_groups[batches[axis]] if axis in batches else ())]
    for position, axis in zip(dims.window, dims.operand_window(target.rank)):
        target_varies = any(given[number].dims[axis] != target.dims[axis] for number in inputs)
        if target_varies and update.dims[position] == target.dims[axis]:
            update_groups[position] += target_groups[axis]
    operands = scope.agreeing(given, target_groups + update_groups)
    _with_whole_index_vectors(scope, node, operands, count)
    return remade(node, operands)


@rule(ops.DOT)
def _dot(scope: Scope, node: Node, *operands: Node) -> Node:
    dims = node.dot_dims
    groups = paired(0, dims.lhs_batch + dims.lhs_contracting, 1, dims.rhs_batch + dims.rhs_contracting)
    return remade(node, scope.agreeing(operands, groups))


@rule(ops.TOPK)
def _topk(scope: Scope, node: Node, x: Node) -> Node:
    return remade(node, [x], k=sizes.minimum(node.attrs["k"], x.dims[-1]))


@rule(ops.FFT)
def _fft(scope: Scope, node: Node, x: Node) -> Node:
    for axis in range(x.rank - len(node.attrs["lengths"]), x.rank):
        x = scope.at_bound(x, axis, node.operands[0].dims[axis])
    return remade(node, [x])


@rule(ops.CHOLESKY, ops.TRIANGULAR_SOLVE)
def _with_square_matrices(scope: Scope, node: Node, *operands: Node) -> Node:
    last = node.rank - 1
    side = [(0, last - 1), (0, last)]
    if node.op is ops.TRIANGULAR_SOLVE:
        side.append((1, last - node.attrs["left_side"]))
    return remade(node, scope.agreeing(operands, [*alike(range(len(operands)), last - 1), side]))


@rule(ops.BATCH_NORM_INFERENCE, ops.BATCH_NORM_TRAINING, ops.BATCH_NORM_GRAD)
def _batch_norm(scope: Scope, node: Node, *operands: Node) -> Node:
    whole = [0, 4] if node.op is ops.BATCH_NORM_GRAD else [0]
    groups = alike(whole, operands[0].rank)
    groups[node.attrs["feature_index"]] += [(n, 0) for n in range(len(operands)) if n not in whole]
    return remade(node, scope.agreeing(operands, groups))


@rule(markers.GET_SIZE)
def _get_size(scope: Scope, node: Node, *operands: Node) -> Node:
    require("dimension" in node.attrs, "it is no custom call")
    return build.constant(operands[0].dims[node.attrs["dimension"]], node.dtype)


@rule(ops.SET_DIMENSION_SIZE)
def _set_size(scope: Scope, node: Node, x: Node, count: Node) -> Node:
    axis = node.attrs["dimension"]
    require(node.shape == node.operands[0].shape, "it keeps its operand's bounds")
    return scope.with_size(x, axis, count, node.operands[0].dims[axis])


def _one_array(node: Node) -> ArrayShape:
    require(node.operands and not node.operands[0].is_tuple, "its first operand must be an array")
    return node.operands[0].array


@rule(markers.PAD_TO_STATIC)
def _pad_to_static(scope: Scope, node: Node, *operands: Node) -> Node:
    written = _one_array(node)
    result = TupleShape((written, *[ArrayShape(dtypes.S32)] * written.rank))
    require(
        node.shape == result and UNBOUNDED not in written.dims,
        "it gives an array at its bounds, and its sizes",
    )
    counts = [build.constant(size, dtypes.S32) for size in operands[0].dims]
    return build.tuple_([resized(operands[0], written.dims), *counts])


@rule(markers.SLICE_TO_DYNAMIC)
def _slice_to_dynamic(scope: Scope, node: Node, *operands: Node) -> Node:
    require(_one_array(node) == node.shape, "its result must have its operand's bounds")
    x, *counts = operands
    markers.check_counts(counts, node.array)
    for axis, count in enumerate(counts):
        x = scope.with_size(x, axis, count, node.dims[axis])
    return x
