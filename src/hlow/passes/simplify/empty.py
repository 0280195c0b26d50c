"""Remove arrays with no elements. They stay only as parameters, constants and parts of tuples and calls."""

from __future__ import annotations

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, leaves


def without_empty_arrays(node: Node) -> Node | None:
    """An equal value for a node whose result or some operand is empty."""
    op = node.op
    if op is ops.CONSTANT or op is ops.TUPLE:
        return None
    results = leaves(node.shape)
    if isinstance(node.shape, ArrayShape) and not node.shape.size:
        return _zeros(node.shape)
    if op in (ops.SORT, ops.TOPK, ops.REDUCE, ops.REDUCE_WINDOW, ops.SCATTER) and not results[0].size:
        return build.tuple_(map(_zeros, results))
    count = len(node.operands) // 2
    match op:
        case ops.DOT | ops.CONVOLUTION | ops.FFT:
            return _zeros(node.array)
        case ops.PAD:
            return build.broadcast(node.operands[1], node.dims, ())
        case ops.CONCATENATE:
            return build.concatenate([x for x in node.operands if x.array.size], node.attrs["dimension"])
        case ops.DYNAMIC_UPDATE_SLICE | ops.ADD_DEPENDENCY:
            return node.operands[0]
        case ops.REDUCE:
            return build.one_or_tuple(
                [build.broadcast(x, results[0].dims, ()) for x in node.operands[count:]]
            )
        case ops.REDUCE_WINDOW:
            return _windows_of_padding(node)
        case ops.GATHER:
            return _index_with_zeros(node, 1) if node.operands[0].array.size else _zeros(node.array)
        case ops.SCATTER:
            if node.operands[-1].array.size:
                return _index_with_zeros(node, count)
            return build.one_or_tuple(node.operands[:count])
    return None


def _zeros(shape: ArrayShape) -> Node:
    if shape.size:
        return build.full(shape.dims, 0, shape.dtype)
    return build.constant(np.empty(shape.dims, shape.dtype.numpy), shape.dtype)


def _windows_of_padding(node: Node) -> Node:
    """The windows of an empty array hold only the initial value."""
    initials, window = node.operands[len(node.operands) // 2 :], node.attrs["window"]
    dims = [each.padding.apply(size) for each, size in zip(window, node.operands[0].dims)]
    padded = [build.broadcast(initial, dims, ()) for initial in initials]
    plain = tuple(each._replace(low=0, high=0, base_dilation=1) for each in window)
    return node.with_operands([*padded, *initials]).with_attrs(window=plain)


def _index_with_zeros(node: Node, count: int) -> Node:
    """Empty index vectors -> vectors {0}, which index a new first axis of the `count` inputs."""
    inputs, indices, updates = node.operands[:count], node.operands[count], node.operands[count + 1 :]
    dims = node.indexing_dims
    attrs = node.attrs.copy()
    attrs["dims"] = dims._replace(
        collapsed=(0, *(axis + 1 for axis in dims.collapsed)),
        index_map=(0,),
        operand_batch=tuple(axis + 1 for axis in dims.operand_batch),
    )
    if node.op is ops.GATHER:
        attrs["sizes"] = (1, *attrs["sizes"])
    zeros = build.full([size or 1 for size in indices.dims], 0, indices.dtype)
    result = build.make(node.op, *(build.reshape(x, (1, *x.dims)) for x in inputs), zeros, *updates, **attrs)
    pairs = zip(build.elements(result), leaves(node.shape))
    return build.one_or_tuple([build.reshape(x, shape.dims) for x, shape in pairs])
