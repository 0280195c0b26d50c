"""Holds each large constant once, in the order that was last asked for.

Equal constants find one `Store`, wherever they were read from, so the functions and the variants of a program
share their weights without knowing of each other. What a store holds now never affects a compiler's decision.

A store's *data* is its elements, or for a type of 2 or 4 bits the bytes that `sub_byte.py` makes of them.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from hlow.errors import OutOfMemory
from hlow.finalisers import WeakValues
from hlow.hlo import dtypes, orders, sub_byte
from hlow.hlo.dtypes import DType
from hlow.hlo.orders import Array, Order
from hlow.hlo.sub_byte import is_sub_byte

ALIGNMENT = 64  # a cache line
_SAMPLES = 32
_COMPARED_AT_ONCE = 1 << 20  # bytes

# By a sample of their elements, and a number that tells apart those whose samples are equal.
_STORES: WeakValues[Hashable, Store] = WeakValues()

_lock = threading.RLock()  # Nothing may take a lease on data that is being rearranged.


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Store:
    def __init__(
        self, data: Array, dtype: DType, order: Order, check: Callable[[], None] | None = None
    ) -> None:
        """`data` is flat and aligned, and from now on the store's. `check` raises if its file is damaged."""
        self.dtype, self.size, self.check = dtype, math.prod(orders.counts(order)), check
        self.digest: bytes | None = None  # `digests.py` keeps it here, as the elements never change
        self._latest = data, order
        self._unfinished: orders.InPlace | None = None
        # Data is only ever read through these. Those of earlier orders last while some program reads them.
        self._leases: dict[Order, weakref.ref[Lease]] = {}

    @staticmethod
    def of(array: Array) -> Store:
        """The store of these elements. A new one has a copy of them."""
        dtype, order = dtypes.from_numpy(array.dtype), orders.original(array.size)
        if is_sub_byte(dtype):
            return Store.holding(stored_copy(array, dtype), dtype, order)
        flat = array.reshape(-1)
        with _lock:
            key, store = _find(flat, dtype, order)
            return store or _STORES.put(key, Store(stored_copy(flat, dtype), dtype, order))

    @staticmethod
    def holding(data: Array, dtype: DType, order: Order) -> Store:
        """The store of the elements that `laid_out(order)` gave as this data, which it takes as its own."""
        with _lock:
            key, store = _find(data, dtype, order)
            if store and not store._leased(order):
                store._latest = data, order
            return store or _STORES.put(key, Store(data, dtype, order))

    @property
    def order(self) -> Order:
        return self._latest[1]

    def read(self, order: Order) -> Array:
        """Some array whose row-major order is this one. It is a view where it can be."""
        if self.check:
            self.check()
        with _lock:
            self._finish()
            lease = self._leased(order) or self._lease()
        return orders.reordered(_elements(lease.array(), self.dtype, self.size), lease.order, order)

    def laid_out(self, order: Order) -> Array:
        """The data, flat and aligned, in this order. The store then gives up its hold on any other."""
        if self.check:
            self.check()
        return self.unchecked(order)

    def unchecked(self, order: Order) -> Array:
        """Like `laid_out`, for a caller that will call `check` before anything reads the array."""
        with _lock:
            self._finish()
            if lease := self._leased(order):
                self._latest = lease.data, order
            elif self._can_rearrange_in_place(order):
                self._unfinished = orders.InPlace(self._latest[0], order)
                self._finish()
            elif order != self.order:
                self._latest = stored_copy(self.read(order), self.dtype), order
            return self._lease().array()

    def _can_rearrange_in_place(self, order: Order) -> bool:
        """A copy would be the peak of memory, for a model whose embedding is much of its weights."""
        data, present = self._latest
        is_unread = data.flags.writeable and not self._leased(present)
        is_plain = present == orders.original(self.size) and not is_sub_byte(self.dtype)
        return is_unread and is_plain and orders.keeps_blocks(order)

    def _finish(self) -> None:
        """Ctrl-C may have stopped a rearrangement halfway."""
        if self._unfinished:
            self._latest = self._unfinished.finish()
            self._unfinished = None

    def _leased(self, order: Order) -> Lease | None:
        reference = self._leases.get(order)
        return reference() if reference else None

    def _lease(self) -> Lease:
        data, order = self._latest
        lease = self._leased(order) or Lease(self, order, data)
        self._leases[order] = weakref.ref(lease)
        return lease


class Lease:
    """The base of an array that a store has laid out. It keeps the store alive, for equal weights to find."""

    def __init__(self, store: Store, order: Order, data: Array) -> None:
        self.store, self.order, self.data = store, order, data
        self.__array_interface__ = {
            "version": 3,
            "shape": (data.nbytes,),
            "typestr": "|u1",
            "data": (data.ctypes.data, True),
        }

    def array(self) -> Array:
        return np.asarray(self).view(self.data.dtype)

    @staticmethod
    def behind(array: Array) -> Lease | None:
        """If the array is all of some store's data, as it lies."""
        base: object = array
        while isinstance(base, np.ndarray):
            base = base.base
        if not isinstance(base, Lease):
            return None
        return base if array.flags.c_contiguous and array.nbytes == base.data.nbytes else None


def aligned_bytes(nbytes: int) -> Array:
    try:
        owner = np.empty(nbytes + ALIGNMENT, np.uint8)
    except MemoryError:
        raise OutOfMemory(f"out of memory: could not allocate {nbytes:,} bytes") from None
    return owner[-owner.ctypes.data % ALIGNMENT :][:nbytes]


def as_data(raw: Array, dtype: DType) -> Array:
    return raw if is_sub_byte(dtype) else raw.view(dtype.numpy)


def stored_copy(array: Array, dtype: DType) -> Array:
    data = as_data(aligned_bytes(sub_byte.stored_bytes(dtype, array.size)), dtype)
    if is_sub_byte(dtype):
        sub_byte.encode(array, dtype, data)
    else:
        orders.as_bits(data).reshape(array.shape)[...] = orders.as_bits(array)
    return data


def _elements(data: Array, dtype: DType, size: int) -> Array:
    return sub_byte.decode(data, dtype, size) if is_sub_byte(dtype) else data


def _find(data: Array, dtype: DType, order: Order) -> tuple[Hashable, Store | None]:
    """The store with the same elements, or else the key that a new one should take."""
    size = math.prod(orders.counts(order))
    flat, places = _elements(data, dtype, size), np.arange(_SAMPLES) * (size - 1) // (_SAMPLES - 1)
    sample = dtype, size, orders.restored(flat, order).flat[places].tobytes()
    number = 0
    while store := _STORES.get((sample, number)):
        if _have_equal_bits(store.read(order).reshape(-1), flat):
            break
        number += 1
    return (sample, number), store


def _have_equal_bits(first: Array, second: Array) -> bool:
    x, y = (np.ascontiguousarray(each).view(np.uint8) for each in (first, second))
    pieces = (slice(start, start + _COMPARED_AT_ONCE) for start in range(0, x.size, _COMPARED_AT_ONCE))
    return all(np.array_equal(x[piece], y[piece]) for piece in pieces)
