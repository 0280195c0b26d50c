"""Large constants, which are reshaped and transposed without moving until the passes have chosen a layout.

A constant's value is a `Weight` from when compiling starts until the pass `fold-weights`, and then an array.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hlow.hlo import orders
from hlow.hlo.orders import Array, Order
from hlow.hlo.sub_byte import is_sub_byte
from hlow.hlo.weight_store import Store

LEAST_BYTES = 4097  # Smaller constants are plain arrays, which passes read and compare freely.


@dataclass(frozen=True)
class Weight:
    """An array whose row-major order is `order`. Weights with equal elements are equal."""

    store: Store
    order: Order
    shape: tuple[int, ...]
    # Other functions or variants read it too, so its layout may not depend on this one's number of rows.
    is_shared: bool = False

    @staticmethod
    def of(store: Store, shape: Iterable[int], is_shared: bool = False) -> Weight:
        return Weight(store, orders.original(store.size), tuple(shape), is_shared)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.store.dtype.numpy

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """This makes a copy if the store has another order, so passes should not read what they need not."""
        return np.array(self.store.read(self.order).reshape(self.shape), dtype, copy=copy or None)

    def reshape(self, shape: Iterable[int]) -> Weight:
        return replace(self, shape=tuple(shape))

    def transpose(self, permutation: tuple[int, ...]) -> Weight | Array:
        if order := orders.transposed(self.order, self.shape, permutation):
            return replace(self, order=order, shape=tuple(self.shape[axis] for axis in permutation))
        return snapshot(np.asarray(self).transpose(permutation), self.is_shared)

    def laid_out(self) -> Array:
        """As a dense array. For a type of 2 or 4 bits that is a copy, with one element to a byte."""
        if is_sub_byte(self.store.dtype):
            return np.asarray(self, order="C")
        return self.store.laid_out(self.order).reshape(self.shape)


def is_weight(array: Array) -> bool:
    """A broadcast takes no room as it is, and one value throughout will become a broadcast."""
    return array.nbytes >= LEAST_BYTES and all(_strides(array)) and not is_splat(array)


def _strides(array: Array) -> Iterable[int]:
    return (stride for size, stride in zip(array.shape, array.strides) if size > 1)


def is_splat(array: Array) -> bool:
    """Whether all elements are equal in every bit."""
    if array.flat[:1].tobytes() != array.flat[array.size - 1 :].tobytes():
        return False
    stored = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    data = np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
    return np.array_equal(data[array.itemsize :], data[: -array.itemsize])


def snapshot(value: Any, is_shared: bool = False) -> Weight | Array:
    """The value as it is now, whatever its owner does to it later."""
    if isinstance(value, Weight):
        return replace(value, is_shared=True) if is_shared else value
    array = np.asarray(value)
    return Weight.of(Store.of(array), array.shape, is_shared) if is_weight(array) else array.copy(order="C")
