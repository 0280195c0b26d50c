"""Tensors on their way into a compiled program and out of it. HLO holds their axes in the order of memory."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hlow.hlo.shapes import row_major_strides
from hlow.readers.aten.symbols import Symbols
from hlow.readers.aten.types import Array, to_array


def _dense_array(tensor: torch.Tensor) -> Array:
    return to_array(tensor.contiguous())


class _WeightArray:
    """A model passes the same hundreds of weights in every call, so each one's array is made once.

    That array does not keep the memory alive. It is used only while the tensor that is passed lies there.
    """

    def __init__(self) -> None:
        self._last: tuple[int, Any] = -1, None

    def array(self, tensor: torch.Tensor) -> Array:
        address, array = self._last
        if tensor.data_ptr() == address and tensor.is_contiguous():
            return array
        array = _dense_array(tensor)
        if array.size and array.ctypes.data == tensor.data_ptr():
            memory: Any = (ctypes.c_char * array.nbytes).from_address(tensor.data_ptr())
            self._last = tensor.data_ptr(), np.ndarray(array.shape, array.dtype, memory)
        return array


def array_maker(order: Sequence[int] | None, is_weight: bool) -> Callable[[torch.Tensor], Array]:
    """How to pass a tensor whose axes HLO has in this order. A weight has fixed sizes, and is only read."""
    if order and list(order) != sorted(order):
        return lambda tensor: _dense_array(tensor.permute(order))
    return _WeightArray().array if is_weight else _dense_array


def is_row_major(symbols: Symbols, example: torch.Tensor) -> bool:
    """Whether a result has the strides that torch expects just as NumPy made it."""
    dims = symbols.shape(example).dims
    is_dense = 0 not in dims and symbols.order(example) is not None
    return is_dense and symbols.strides(example) == row_major_strides(dims)


class Layout(NamedTuple):
    """What torch expects of a result."""

    dims: tuple[int, ...]
    strides: tuple[int, ...]
    is_dense: bool  # If not, HLO holds it in row-major order.

    def given_to(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.is_dense:
            return tensor.as_strided_(self.dims, self.strides)
        spread = torch.empty_strided(self.dims, self.strides, dtype=tensor.dtype)
        # Along a stride of 0 all elements are equal, and torch refuses to write one place twice.
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        spread[once] = tensor[once]
        return spread
