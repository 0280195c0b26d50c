"""Device memory, which is recycled because drivers are slow to allocate and to free."""

from __future__ import annotations

import functools
import heapq
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hlow.backends.gpu.device import Address, Device, OutOfDeviceMemory
from hlow.errors import HlowError
from hlow.finalisers import Finalised
from hlow.runtime.recycling import Recycler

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


class Pool(Recycler):
    def __init__(self, device: Device) -> None:
        self._lock = threading.RLock()
        self.returned: list[tuple[Address, int, bool]] = []  # Finalisers add to it, at any moment.
        self._device = weakref.proxy(device)
        self._spares: dict[int, list[Address]] = {}
        self._spare_bytes = self._owned_bytes = 0
        self._stale: set[Address] = set()  # those that have been spare ever since the last sweep
        self._sweeps_due = 0
        super().__init__()

    @contextmanager
    def held(self) -> Iterator[None]:
        """The pool and its device are used only inside this."""
        with self._lock, self._device.current():
            yield

    def take(self, nbytes: int) -> Allocation:
        self._collect()
        if self._sweeps_due:
            self._sweep_now()
        if self._device.is_pooled:
            nbytes = _size_class(nbytes)
        else:
            nbytes = max(nbytes, 1)
            self._release_spares()
        if spares := self._spares.get(nbytes):
            self._spare_bytes -= nbytes
            # The lowest first, so that equal calls get equal addresses, which recorded work needs.
            address = heapq.heappop(spares)
            self._stale.discard(address)
            return Allocation(self, address, nbytes)
        if self._spare_bytes > _SPARE_BYTES:
            self._release_spares()
        try:
            address = self._device.allocate(nbytes)
        except OutOfDeviceMemory:
            self._release_spares()
            address = self._device.allocate(nbytes)
        self._owned_bytes += nbytes
        allocation = Allocation(self, address, nbytes)
        self.watch()
        return allocation

    def owned_bytes(self) -> int:
        return self._owned_bytes

    def sweep(self) -> None:
        self._ask_for_sweeps(1)

    def release(self) -> None:
        self._ask_for_sweeps(2)

    def after_fork(self) -> None:
        super().after_fork()
        self._lock = threading.RLock()

    def _ask_for_sweeps(self, count: int) -> None:
        """A call may hold the device for any time, so a busy pool sweeps in its next `take` instead."""
        self._sweeps_due = max(self._sweeps_due, count)
        if not (self.returned or self._spare_bytes) or not self._lock.acquire(blocking=False):
            return
        try:
            with suppress(HlowError), self.held():  # The next call reports a device that has failed.
                self._collect()
                self._sweep_now()
        except ReferenceError:  # The device has gone, and its memory with it.
            self._owned_bytes = 0
        finally:
            self._lock.release()

    def _sweep_now(self) -> None:
        count, self._sweeps_due = self._sweeps_due, 0
        for _ in range(count):
            if self._stale:
                self._free(self._stale)
            self._stale = self._spare_addresses()

    def _collect(self) -> None:
        returned = [self.returned.pop() for _ in range(len(self.returned))]
        if any(is_lent for _, _, is_lent in returned):
            self._device.synchronise_others()
        for address, nbytes, _ in returned:
            heapq.heappush(self._spares.setdefault(nbytes, []), address)
            self._spare_bytes += nbytes

    def _spare_addresses(self) -> set[Address]:
        return set().union(*self._spares.values())

    def _release_spares(self) -> None:
        self._free(self._spare_addresses())

    def _free(self, addresses: set[Address]) -> None:
        self._device.synchronise()
        self._stale = set()
        for nbytes, spares in list(self._spares.items()):
            unwanted = addresses.intersection(spares)
            if kept := sorted(set(spares) - unwanted):  # A sorted list is a heap.
                self._spares[nbytes] = kept
            else:
                del self._spares[nbytes]
            self._spare_bytes -= nbytes * len(unwanted)
            self._owned_bytes -= nbytes * len(unwanted)
            for address in unwanted:
                self._device.free(address)


_POOLS: weakref.WeakKeyDictionary[Device, Pool] = weakref.WeakKeyDictionary()


def pool_of(device: Device) -> Pool:
    return _POOLS.get(device) or _POOLS.setdefault(device, Pool(device))
