"""Dot and convolution, summed in 64 bits and rounded once."""

from __future__ import annotations

import math

import numpy as np

from hlow.hlo.attributes import Padding
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node
from hlow.reference.movement import pad
from hlow.reference.reductions import tap
from hlow.reference.values import Array, convert, type_of, widen


def _factor(x: Array, result: DType) -> Array:
    """Floats keep their precision. Any other operand first takes the result's type."""
    inexact = ("float", "complex")
    return widen(x if result.kind in inexact and type_of(x).kind in inexact else convert(x, result))


def _grouped(x: Array, *groups: tuple[int, ...]) -> Array:
    """One dimension for each group of dimensions."""
    return x.transpose(sum(groups, ())).reshape([math.prod(x.shape[d] for d in group) for group in groups])


def dot(node: Node, lhs: Array, rhs: Array) -> Array:
    dims = node.dot_dims
    left = _grouped(_factor(lhs, node.dtype), dims.lhs_batch, dims.lhs_free(lhs.ndim), dims.lhs_contracting)
    right = _grouped(_factor(rhs, node.dtype), dims.rhs_batch, dims.rhs_contracting, dims.rhs_free(rhs.ndim))
    return convert(left @ right, node.dtype).reshape(node.dims)


def convolution(node: Node, image: Array, kernel: Array) -> Array:
    """One matrix product for each group and each offset within the window."""
    dims, window = node.conv_dims, node.attrs["window"]
    if not node.array.size:
        return np.zeros(node.dims, node.dtype.numpy)
    image = _factor(image, node.dtype).transpose(dims.input_batch, *dims.input_spatial, dims.input_feature)
    kernel = _factor(kernel, node.dtype).transpose(
        *dims.kernel_spatial, dims.kernel_input, dims.kernel_output
    )
    kernel = np.flip(kernel, tuple(axis for axis, dim in enumerate(window) if dim.reversed))

    batch_groups, feature_groups = node.attrs["batch_group_count"], node.attrs["feature_group_count"]
    if batch_groups > 1:
        image = np.stack(np.split(image, batch_groups))
    else:
        image = np.stack(np.split(image, feature_groups, axis=-1))
    kernel = np.stack(np.split(kernel, len(image), axis=-1), axis=-3)  # (*window, group, input, output)
    image = pad(image, np.zeros(()), [Padding(), Padding(), *(dim.padding for dim in window), Padding()])

    groups, batch, features = image.shape[0], image.shape[1], image.shape[-1]
    positions = [node.dims[d] for d in dims.output_spatial]
    rows = batch * math.prod(positions)
    total = np.zeros((groups, rows, kernel.shape[-1]), np.result_type(image, kernel))
    for offsets in np.ndindex(*kernel.shape[:-3]):
        seen = image[:, :, *tap(window, offsets, positions)]
        total += seen.reshape(groups, rows, features) @ kernel[offsets]
    result = convert(total, node.dtype).transpose(1, 0, 2).reshape(batch, *positions, -1)
    return np.moveaxis(
        result, range(node.rank), (dims.output_batch, *dims.output_spatial, dims.output_feature)
    )
