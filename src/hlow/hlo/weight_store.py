"""Holds each large constant once, in the order that was last asked for.

Equal constants find one `Store`, wherever they were read from, so the functions and the variants of a program
share their weights without knowing of each other. What a store holds now never affects a compiler's decision.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np

from hlow.errors import HlowError
from hlow.hlo import orders
from hlow.hlo.orders import Array, Order

ALIGNMENT = 64  # a cache line
_SAMPLES = 32
_COMPARED_AT_ONCE = 1 << 20  # bytes

# By a sample of their elements, and a number that tells apart those whose samples are equal.
_STORES: WeakValueDictionary[Hashable, Store] = WeakValueDictionary()


class Store:
    def __init__(self, data: Array, order: Order, check: Callable[[], None] | None = None) -> None:
        """`data` is flat and aligned, and nobody writes to it. `check` raises if its file is damaged."""
        self.dtype, self.size, self.check = data.dtype, data.size, check
        self._latest = data, order
        self._copies = WeakValueDictionary({order: data})  # Earlier ones last while some program reads them.

    @staticmethod
    def of(array: Array, order: Order | None = None) -> Store:
        """The store of these elements. With an `order` it takes the array itself, and otherwise a copy."""
        flat, lies = array.reshape(-1), order or orders.original(array.size)
        places = np.arange(_SAMPLES) * (array.size - 1) // (_SAMPLES - 1)
        sample = array.dtype, array.size, orders.restored(flat, lies).flat[places].tobytes()
        for key in zip(itertools.repeat(sample), itertools.count()):
            if (store := _STORES.get(key)) is None:
                break
            if _have_equal_bits(store.read(lies).reshape(-1), flat):
                if order and order not in store._copies:
                    store._move(flat, order)
                return store
        store = _STORES[key] = Store(flat if order else _aligned_copy(flat), lies)
        return store

    @property
    def order(self) -> Order:
        return self._latest[1]

    def read(self, order: Order) -> Array:
        """Some array whose row-major order is this one. It is a view where it can be."""
        if self.check:
            self.check()
        data = self._copies.get(order)
        return orders.reordered(*self._latest, order) if data is None else data

    def laid_out(self, order: Order) -> Array:
        """The elements, flat and aligned, in this order. The store then gives up its hold on any other."""
        if self.check:
            self.check()
        return self.unchecked(order)

    def unchecked(self, order: Order) -> Array:
        """Like `laid_out`, for a caller that will call `check` before anything reads the array."""
        data = self._copies.get(order)
        if data is None:
            data = _aligned_copy(self.read(order))
        self._move(data, order)
        return np.asarray(Lease(self, order, data)).view(self.dtype)

    def _move(self, data: Array, order: Order) -> None:
        self._copies[order] = data
        self._latest = data, order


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

    @staticmethod
    def behind(array: Array) -> Lease | None:
        """If the array is all of some store's elements, as they lie."""
        base: object = array
        while isinstance(base, np.ndarray):
            base = base.base
        is_whole = isinstance(base, Lease) and array.flags.c_contiguous and array.nbytes == base.data.nbytes
        return base if is_whole and isinstance(base, Lease) else None


def aligned_bytes(nbytes: int) -> Array:
    try:
        owner = np.empty(nbytes + ALIGNMENT, np.uint8)
    except MemoryError:
        raise HlowError(f"out of memory: could not allocate {nbytes:,} bytes") from None
    return owner[-owner.ctypes.data % ALIGNMENT :][:nbytes]


def _aligned_copy(array: Array) -> Array:
    copy = aligned_bytes(array.nbytes).view(array.dtype)
    bits = f"u{array.itemsize}" if array.itemsize <= 8 else array.dtype  # NumPy moves its own types fastest.
    copy.view(bits).reshape(array.shape)[...] = array.view(bits)
    copy.flags.writeable = False
    return copy


def _have_equal_bits(first: Array, second: Array) -> bool:
    x, y = (np.ascontiguousarray(each).view(np.uint8) for each in (first, second))
    pieces = (slice(start, start + _COMPARED_AT_ONCE) for start in range(0, x.size, _COMPARED_AT_ONCE))
    return all(np.array_equal(x[piece], y[piece]) for piece in pieces)
