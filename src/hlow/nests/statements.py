"""What a reduction, a contraction or an update does at one point of its loops."""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.combiners import can_reorder, cumulative_axis, swapped
from hlow.hlo.ir import Node
from hlow.hlo.iteration import Iteration, dot_axes, iteration
from hlow.nests import index as ix
from hlow.nests.elements import Elements, combined
from hlow.nests.index import ZERO, Index, Var
from hlow.nests.ir import (
    Apply,
    Array,
    Choose,
    Constant,
    Expr,
    Indices,
    Load,
    Nest,
    Packed,
    Product,
    Reduction,
    Store,
    open_tests,
)
from hlow.target.matrix_units import MatrixUnit


def _contraction_factors(elements: Elements, node: Node, at: Indices) -> list[Expr]:
    lhs, rhs = node.operands
    numbers, inner = node.conv_dims, at[node.rank :]
    if node.op is ops.DOT:
        left, right = ({d: at[axis] for d, axis in enumerate(axes)} for axes in dot_axes(node))
    else:  # passes.contractions has made the padding explicit
        feature, channel = at[numbers.output_feature], inner[-1]
        group = feature // (rhs.dims[numbers.kernel_output] // node.attrs["feature_group_count"])
        left = {numbers.input_batch: at[numbers.output_batch]}
        left[numbers.input_feature] = group * rhs.dims[numbers.kernel_input] + channel
        for window, tap, source, target in zip(
            node.attrs["window"], inner, numbers.input_spatial, numbers.output_spatial
        ):
            left[source] = at[target] * window.stride + tap * window.dilation
        right = {numbers.kernel_input: channel, numbers.kernel_output: feature}
        right |= zip(numbers.kernel_spatial, inner)
    return [elements.at(x, [place[d] for d in range(x.rank)]) for x, place in ((lhs, left), (rhs, right))]


def halo_of(arrays: dict[Node, list[Array]], convolution: Node, at: Indices) -> tuple[Nest, Load]:
    """For `Nest.halo`."""
    padded = convolution.operands[0]
    array = Array("padded", padded.array)
    variables = [Var(size, f"p{n}") for n, size in enumerate(padded.dims)]
    place = tuple(ix.of(variable) if variable.extent > 1 else ZERO for variable in variables)
    store = Store(array, place, Elements(arrays).compute(padded, place))
    load = _contraction_factors(Elements({**arrays, padded: [array]}), convolution, at)[0]
    assert isinstance(load, Load)
    return Nest([variable for variable in variables if variable.extent > 1], stores=[store]), load


def _product(elements: Elements, node: Node, at: Indices, unit: MatrixUnit) -> Product:
    """Here a factor is widened, if the unit takes a wider type. With words, the last index counts those."""
    types = dtypes.BY_NAME[unit.left], dtypes.BY_NAME[unit.right]
    if unit.parts == 1:
        factors = zip(_contraction_factors(elements, node, at), types)
        left, right = (x if x.dtype is wide else Apply(ops.CONVERT, {}, wide, [x]) for x, wide in factors)
        return Product(left, right, unit)
    steps = []
    for step in (at[-1] * unit.parts + n for n in range(unit.parts)):
        exists = open_tests([iteration(node).sizes[-1] - 1 - step])
        parts = _contraction_factors(elements, node, (*at[:-1], step))
        steps.append([Choose(exists, x, _zero(x.dtype)) if exists else x for x in parts])
    left, right = map(Packed, zip(*steps), types)
    return Product(left, right, unit)


def _zero(dtype: dtypes.DType) -> Constant:
    return Constant(dtype.numpy.type(0), dtype)


def reduction_of(
    elements: Elements, node: Node, loops: Iteration, at: Indices, unit: MatrixUnit | None
) -> Reduction:
    """A contraction comes with its unit."""
    arrays, target = elements.arrays[node], tuple(at[axis] for axis in loops.result or ())
    if unit:
        product, add = _product(elements, node, at, unit), build.combiner(ops.ADD, node.dtype)
        return Reduction(arrays, target, [product], [_zero(node.dtype)], add, can_reorder=True)
    inputs = node.operands[: len(arrays)]
    initial = [elements.at(start, ()) for start in node.operands[len(arrays) :]]
    cumulative, combiner = cumulative_axis(node), node.attrs["to_apply"]
    if cumulative and cumulative[1]:
        axis = cumulative[0]
        target = at = (*at[:axis], loops.sizes[axis] - 1 - at[axis], *at[axis + 1 :])
        combiner = swapped(combiner)  # Going backwards, each term lies to the left of the total.
    if node.op is ops.REDUCE or cumulative:
        values = [elements.at(x, at) for x in inputs]
    else:
        windows, taps = node.attrs["window"], at[len(target) :]
        place = [index * w.stride + tap * w.dilation for w, index, tap in zip(windows, target, taps)]
        values = [
            elements.padded(x, (w.padding for w in windows), place, fill) for x, fill in zip(inputs, initial)
        ]
    return Reduction(arrays, target, values, initial, combiner, can_reorder(node), bool(cumulative))


def update_stores(elements: Elements, node: Node, at: Indices) -> list[Store]:
    arrays, whole = elements.arrays[node], node.operands[0]
    if node.op is ops.DYNAMIC_UPDATE_SLICE:
        update = node.operands[1]
        corner = elements.window_starts(node.operands[2:], whole, update.dims)
        return [Store(arrays[0], tuple(map(Index.__add__, corner, at)), elements.at(update, at))]
    starts, *updates = node.operands[len(arrays) :]
    dims, sizes = node.indexing_dims, [1] * whole.rank
    for d, source in zip(dims.operand_window(whole.rank), dims.window):
        sizes[d] = updates[0].dims[source]
    corner, within = elements.indexed(whole, starts, dims, sizes, at, margin=1)
    target = tuple(map(Index.__add__, corner, within))
    fits = open_tests(t for d in dims.index_map for t in (corner[d], whole.dims[d] - sizes[d] - corner[d]))
    old = [Load(array, target, fits) for array in arrays]
    values = combined(node.attrs["to_apply"], [*old, *(elements.at(update, at) for update in updates)])
    return [Store(array, target, value, fits) for array, value in zip(arrays, values)]


def overlapping_axes(scatter: Node) -> set[int]:
    """Axes to run innermost, so that where windows overlap the later one wins, as in XLA."""
    dims = scatter.indexing_dims
    window = zip(dims.operand_window(scatter.operands[0].rank), dims.window)
    indexed = [axis for d, axis in window if d in dims.index_map]
    return {axis for axis in dims.window if indexed and axis >= min(indexed)}
