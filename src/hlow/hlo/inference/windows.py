"""Shape inference for gather, scatter, reductions and contractions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from hlow.hlo import dtypes
from hlow.hlo.attributes import ConvDims, Dims, DotDims, IndexingDims, WindowDim
from hlow.hlo.inference.arrays import (
    Arrays,
    ShapeError,
    as_array,
    check_axes,
    check_magnitudes,
    check_signature,
    one_or_tuple,
    require,
)
from hlow.hlo.ir import Attrs, Computation
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.hlo.sizes import may_be_ordered


def common_dims(arrays: Arrays) -> Dims:
    require(arrays, "it needs at least one input")
    for other in arrays[1:]:
        if other.dims != arrays[0].dims:
            raise ShapeError(f"{arrays[0]} and {other} must have equal dimensions")
    return arrays[0].dims


def _check_combiner(combiner: Computation, inputs: Arrays) -> None:
    scalars = [ArrayShape(x.dtype) for x in inputs]
    check_signature(combiner, scalars * 2, one_or_tuple(scalars))


def _index_batch(x: ArrayShape, indices: ArrayShape, dims: IndexingDims) -> list[int]:
    """Check what gather and scatter share. Returns the sizes of the dimensions that count index vectors."""
    require(indices.dtype.is_integer, "the indices must be integers")
    axis = dims.index_vector_dim
    require(0 <= axis <= indices.rank, "index_vector_dim must be at most the rank of the indices")
    length = indices.dims[axis] if axis < indices.rank else 1
    if len(dims.index_map) != length:
        raise ShapeError(f"an index has {length} numbers, but {len(dims.index_map)} dimensions are indexed")
    check_axes(dims.index_map + dims.operand_batch, x.rank, "the indexed and batching dimensions")
    check_axes(dims.collapsed + dims.operand_batch, x.rank, "the collapsed and batching dimensions")
    check_axes(dims.indices_batch, indices.rank, "the batching dimensions of the indices")
    require(axis not in dims.indices_batch, "index_vector_dim cannot be a batching dimension")
    if [x.dims[d] for d in dims.operand_batch] != [indices.dims[d] for d in dims.indices_batch]:
        raise ShapeError(f"the batching dimensions of {x} and {indices} differ")
    require(
        len(dims.window) + len(dims.collapsed) + len(dims.operand_batch) == x.rank,
        "each dimension of the operand must be a window, a collapsed or a batching dimension",
    )
    batch = [size for d, size in enumerate(indices.dims) if d != axis]
    check_axes(dims.window, len(batch) + len(dims.window), "the window dimensions")
    require(list(dims.window) == sorted(dims.window), "the window dimensions must be in order")
    return batch


def gather(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    x, indices = operands
    dims, sizes = cast(IndexingDims, attrs["dims"]), attrs["sizes"]
    batch = _index_batch(x, indices, dims)
    if len(sizes) != x.rank or not all(may_be_ordered(0, size, dim) for size, dim in zip(sizes, x.dims)):
        raise ShapeError(f"a slice of {list(sizes)} does not fit {x}")
    dropped = [sizes[d] for d in dims.collapsed + dims.operand_batch]
    require(set(dropped) <= {0, 1}, "the slice must be 1 wide in collapsed and batching dimensions")
    window = iter([sizes[d] for d in dims.operand_window(x.rank)])
    positions = iter(batch)
    rank = len(batch) + len(dims.window)
    result_dims = tuple([next(window if d in dims.window else positions) for d in range(rank)])
    result = ArrayShape(x.dtype, result_dims)
    is_empty = any(sizes[d] == 0 for d in dims.collapsed)
    require(not is_empty or result.size == 0, "an empty slice cannot fill a result")
    return result


def scatter(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    count, dims = len(operands) // 2, cast(IndexingDims, attrs["dims"])
    require(count and len(operands) % 2, "it needs inputs, indices, and an update for each input")
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    limits, sizes = common_dims(inputs), common_dims(updates)
    require(all(x.dtype is u.dtype for x, u in zip(inputs, updates)), "an update must have its input's type")
    batch = _index_batch(inputs[0], indices, dims)
    positions = [size for d, size in enumerate(sizes) if d not in dims.window]
    if len(sizes) != len(batch) + len(dims.window) or batch != positions:
        raise ShapeError(f"{updates[0]} must hold one window for each index in {indices}")
    windows = zip(dims.window, dims.operand_window(len(limits)))
    if not all(may_be_ordered(sizes[d], limits[axis]) for d, axis in windows):
        raise ShapeError(f"the windows of {updates[0]} are larger than {inputs[0]}")
    _check_combiner(attrs["to_apply"], inputs)
    return one_or_tuple(inputs)


def _reduced_inputs(operands: Arrays, combiner: Computation) -> Arrays:
    count = len(operands) // 2
    require(count and len(operands) == 2 * count, "it needs an initial value for each input")
    inputs = operands[:count]
    common_dims(inputs)
    for x, initial in zip(inputs, operands[count:]):
        if initial.dims or initial.dtype is not x.dtype:
            raise ShapeError(f"the initial value for {x} must be {x.dtype}[], not {initial}")
    _check_combiner(combiner, inputs)
    return inputs


def reduce(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    inputs = _reduced_inputs(operands, attrs["to_apply"])
    check_axes(attrs["dimensions"], inputs[0].rank)
    dims = tuple(size for d, size in enumerate(inputs[0].dims) if d not in attrs["dimensions"])
    return one_or_tuple(ArrayShape(x.dtype, dims) for x in inputs)


def _positions(window: Sequence[WindowDim], sizes: Sequence[int], smallest: int = 1) -> Dims:
    if len(window) != len(sizes):
        raise ShapeError(f"the window has {len(window)} dimensions, not {len(sizes)}")
    for dim, size in zip(window, sizes):
        steps = dim.stride, dim.dilation, dim.base_dilation
        positive = may_be_ordered(smallest, dim.size) and all(may_be_ordered(1, step) for step in steps)
        require(positive, "a window's sizes, strides and dilations must be positive")
        check_magnitudes((*dim, dim.size * dim.dilation, size * dim.base_dilation), "a window")
    return tuple([dim.positions(size) for dim, size in zip(window, sizes)])


def reduce_window(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    inputs = _reduced_inputs(operands, attrs["to_apply"])
    dims = _positions(attrs["window"], inputs[0].dims)
    return one_or_tuple(ArrayShape(x.dtype, dims) for x in inputs)


def select_and_scatter(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    x, source, initial = operands
    _reduced_inputs([source, initial], attrs["scatter"])
    check_signature(attrs["select"], [ArrayShape(x.dtype)] * 2, ArrayShape(dtypes.PRED))
    dims = _positions(attrs["window"], x.dims)
    if source.dims != dims:
        raise ShapeError(f"the source, {source}, must have one element for each of {list(dims)} windows")
    return ArrayShape(source.dtype, x.dims)


def _product_type(operands: Arrays, given: Shape | None) -> dtypes.DType:
    dtype = as_array(given or operands[0]).dtype
    require(dtype.is_complex or not any(x.dtype.is_complex for x in operands), "the result must be complex")
    return dtype


def dot(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    lhs, rhs = operands
    dims = cast(DotDims, attrs["dims"])
    left, right = dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting
    check_axes(left, lhs.rank)
    check_axes(right, rhs.rank)
    paired = len(dims.lhs_batch) == len(dims.rhs_batch)
    if not paired or [lhs.dims[d] for d in left] != [rhs.dims[d] for d in right]:
        raise ShapeError(f"the batch or contracting dimensions of {lhs} and {rhs} differ")
    sizes = [lhs.dims[d] for d in dims.lhs_batch + dims.lhs_free(lhs.rank)]
    sizes += [rhs.dims[d] for d in dims.rhs_free(rhs.rank)]
    return ArrayShape(_product_type(operands, given), tuple(sizes))


def convolution(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    image, kernel = operands
    dims, window = cast(ConvDims, attrs["dims"]), attrs["window"]
    require(
        image.rank == kernel.rank <= 12, "the operands must have one rank, with at most 10 spatial dimensions"
    )
    for axes in dims.by_array:
        require(sorted(axes) == list(range(image.rank)), "the labels must name each dimension once")
    if [dim.size for dim in window] != [kernel.dims[d] for d in dims.kernel_spatial]:
        raise ShapeError(f"the window's size must be that of the kernel, {kernel}")
    feature_groups, batch_groups = attrs["feature_group_count"], attrs["batch_group_count"]
    require(min(feature_groups, batch_groups) == 1, "one group count must be 1, and the other positive")
    check_magnitudes((feature_groups, batch_groups), "a group count")
    batch, outputs = image.dims[dims.input_batch], kernel.dims[dims.kernel_output]
    if image.dims[dims.input_feature] != kernel.dims[dims.kernel_input] * feature_groups:
        raise ShapeError(f"the input features of {image} and {kernel} differ, in {feature_groups} group(s)")
    require(batch % batch_groups == 0, "batch_group_count must divide the batch")
    require(outputs % (feature_groups * batch_groups) == 0, "the group count must divide the output features")
    positions = _positions(window, [image.dims[d] for d in dims.input_spatial], smallest=0)
    sizes = dict(zip(dims.output_spatial, positions))
    sizes |= {dims.output_batch: batch // batch_groups, dims.output_feature: outputs}
    return ArrayShape(_product_type(operands, given), tuple(sizes[d] for d in range(image.rank)))
