"""Tensors on their way into a compiled program and out of it. HLO holds their axes in the order of memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hlow.hlo.shapes import row_major_strides
from hlow.readers.aten.symbols import Symbols
from hlow.readers.aten.types import Array, to_array


def is_in_order(order: Sequence[int] | None) -> bool:
    return order is None or list(order) == sorted(order)


def dense_array(tensor: torch.Tensor) -> Array:
    return to_array(tensor.contiguous())


def permuted_array(order: Sequence[int], tensor: torch.Tensor) -> Array:
    return dense_array(tensor.permute(order))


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
