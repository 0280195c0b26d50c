"""Device memory, which is recycled because drivers are slow to allocate and to free."""

from __future__ import annotations

import functools
import heapq
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.backends.gpu.device import Address, Device, OutOfDeviceMemory
from hlow.finalisers import Finalised

_SPARE_BYTES = 1 << 30


def _size_class(nbytes: int) -> int:
    """Rounded up by at most an eighth, and to a multiple of 256, so that near sizes share their spares."""
    grain = max(2 ** nbytes.bit_length() // 16, 256)
    return max(-(-nbytes // grain), 1) * grain


class Allocation(Finalised):
    """Goes back to its pool when nothing refers to it."""

    def __init__(self, pool: Pool, address: Address, nbytes: int) -> None:
        self.address, self.is_lent = address, False
        self._returned, self._nbytes = pool.returned, nbytes
        self.on_drop = functools.partial(self._returned.append, (address, nbytes, False))

    def lend(self) -> None:
        """To another library, which may still have work queued on it when it goes back."""
        self.is_lent = True
        self.on_drop = functools.partial(self._returned.append, (self.address, self._nbytes, True))


class Pool:
    def __init__(self, device: Device) -> None:
        self._lock = threading.RLock()
        self.returned: list[tuple[Address, int, bool]] = []  # Finalisers add to it, at any moment.
        self._device = weakref.proxy(device)
        self._spares: dict[int, list[Address]] = {}
        self._spare_bytes = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """The pool and its device are used only inside this."""
        with self._lock, self._device.current():
            yield

    def take(self, nbytes: int) -> Allocation:
        self._collect()
        if self._device.is_pooled:
            nbytes = _size_class(nbytes)
        else:
            nbytes = max(nbytes, 1)
            self._release_spares()
        if spares := self._spares.get(nbytes):
            self._spare_bytes -= nbytes
            # The lowest first, so that equal calls get equal addresses, which recorded work needs.
            return Allocation(self, heapq.heappop(spares), nbytes)
        if self._spare_bytes > _SPARE_BYTES:
            self._release_spares()
        try:
            return Allocation(self, self._device.allocate(nbytes), nbytes)
        except OutOfDeviceMemory:
            self._release_spares()
        return Allocation(self, self._device.allocate(nbytes), nbytes)

    def _collect(self) -> None:
        returned = [self.returned.pop() for _ in range(len(self.returned))]
        if any(is_lent for _, _, is_lent in returned):
            self._device.synchronise_others()
        for address, nbytes, _ in returned:
            heapq.heappush(self._spares.setdefault(nbytes, []), address)
            self._spare_bytes += nbytes

    def _release_spares(self) -> None:
        self._device.synchronise()
        while self._spares:
            for address in self._spares.popitem()[1]:
                self._device.free(address)
        self._spare_bytes = 0


_POOLS: weakref.WeakKeyDictionary[Device, Pool] = weakref.WeakKeyDictionary()


def pool_of(device: Device) -> Pool:
    return _POOLS.get(device) or _POOLS.setdefault(device, Pool(device))
