"""The nodes that speak of real sizes in a module that is written at its bounds. Inference leaves none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from hlow.hlo import build, dtypes, ops, sizes
from hlow.hlo.inference.arrays import check_axes, require
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Size
from hlow.hlo.text.syntax import FIELDS, Spelling, read_attrs

UNBOUNDED = sizes.of(sizes.Symbol("?"))  # stands for every dimension that is written so

GET_SIZE, DYNAMIC_RESHAPE, RESHAPE = "get-dimension-size", "dynamic-reshape", "bounded-reshape"
PAD_TO_STATIC, SLICE_TO_DYNAMIC = "PadToStatic", "SliceToDynamic"
# XLA's targets for a window whose padding depends on a size, and the op whose attributes each one has.
WINDOW_CALLS = {
    "DynamicConvolutionForward": "convolution",
    "DynamicConvolutionInputGrad": "convolution",
    "DynamicConvolutionKernelGrad": "convolution",
    "DynamicReduceWindowSamePadding": "reduce-window",
    "DynamicSelectAndScatterSamePadding": "select-and-scatter",
}
TARGETS = frozenset({GET_SIZE, DYNAMIC_RESHAPE, RESHAPE, PAD_TO_STATIC, SLICE_TO_DYNAMIC, *WINDOW_CALLS})


def is_marker(node: Node) -> bool:
    if node.op is ops.SET_DIMENSION_SIZE:  # One that sets a symbol is what inference makes.
        size = node.dims[node.attrs["dimension"]]
        return node.shape == node.operands[0].shape or size == UNBOUNDED or not isinstance(size, Size)
    return node.op is ops.CUSTOM_CALL and node.attrs["target"] in TARGETS


def set_size(x: Node, count: Node, axis: int) -> Node:
    return build.make(ops.SET_DIMENSION_SIZE, x, count, shape=x.shape, dimension=axis)


def get_size(x: Node, axis: int) -> Node:
    check_axes([axis], x.rank)
    return build.make(ops.CUSTOM_CALL, x, shape=ArrayShape(dtypes.S32), target=GET_SIZE, dimension=axis)


def dynamic_reshape(x: Node, counts: Sequence[Node], bounds: Sequence[int]) -> Node:
    shape = ArrayShape(x.dtype, tuple(bounds))
    check_counts(counts, shape)
    return build.make(ops.CUSTOM_CALL, x, *counts, shape=shape, target=DYNAMIC_RESHAPE)


def reshape(x: Node, bounds: Sequence[int], varying: Collection[int]) -> Node:
    """A reshape whose result says which axes vary, which its bounds alone may leave open."""
    shape = build.reshape(x, bounds).shape
    return build.make(ops.CUSTOM_CALL, x, shape=shape, target=RESHAPE, dimensions=tuple(sorted(varying)))


def window_attrs(target: str, value_of: Callable[[Spelling], Any], pads_the_same: bool) -> dict[str, Any]:
    """What a custom call has besides the usual attributes. `value_of` reads one from the source."""
    if target not in WINDOW_CALLS:
        return {}
    if WINDOW_CALLS[target] != "convolution":
        return {"window": value_of(FIELDS["reduce-window"][0])}
    return read_attrs("convolution", value_of) | {"kind": "same" if pads_the_same else "valid"}


def check_counts(counts: Sequence[Node], shape: ArrayShape) -> None:
    are_scalars = all(not x.is_tuple and x.dtype.is_integer and not x.dims for x in counts)
    require(are_scalars and len(counts) == shape.rank, "it needs an integer scalar for each dimension")
