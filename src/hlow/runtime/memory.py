"""Recycles large blocks, because writing to fresh pages can take several times as long as a kernel."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hlow.errors import OutOfMemory
from hlow.finalisers import Finalised
from hlow.hlo.shapes import ArrayShape
from hlow.runtime import limits
from hlow.runtime.recycling import Recycler

LARGE_BYTES = 1 << 15  # malloc does well enough below this
_ALIGNMENT = 64
_DROPPED_PLACES = 1024

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class HostMemory(NamedTuple):
    owner: np.ndarray[Any, Any]
    address: int
    nbytes: int


@functools.cache
def physical_bytes() -> int:
    """As much of the machine's memory as this process may use."""
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), limits.memory_limit()))


def check_fits(nbytes: int, purpose: str) -> None:
    if nbytes > physical_bytes():
        raise OutOfMemory(
            f"this program needs {nbytes:,} bytes for {purpose}, but the process may use only "
            f"{physical_bytes():,}"
        )


def _drain(blocks: list[HostMemory] | deque[HostMemory | None]) -> Iterator[HostMemory]:
    """Other threads may pop from the same list or deque, and each block goes to only one of them."""
    for _ in range(len(blocks)):
        try:
            block = blocks.pop()
        except IndexError:
            return
        if block:
            yield block


def _return_pages(block: HostMemory) -> None:
    """Freeing it is not enough: malloc keeps the pages of all but its largest blocks."""
    start = block.address + -block.address % mmap.PAGESIZE
    pages = (block.address + block.nbytes - start) // mmap.PAGESIZE
    if pages > 0:
        _madvise(start, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)


class _Spares(Recycler):
    """Blocks come back from finalisers, at any moment and on any thread, so this uses no lock."""

    def __init__(self) -> None:
        self._recent: dict[int, list[HostMemory]] = {}  # by size
        self._stale: dict[int, list[HostMemory]] = {}  # those that were spare at the last sweep
        self._owned: dict[int, tuple[int, object]] = {}  # by address: a size, and what removes the entry
        self.nbytes = 0  # Races may put this out, until the next allocation counts again.
        self.limit = min(physical_bytes() // 16, 1 << 32)
        # What finalisers have returned since the last `take`. They cannot count, so a block takes places in
        # proportion to its size, and the oldest are pushed out and freed once there is `limit` of them.
        self._dropped: deque[HostMemory | None] = deque(maxlen=_DROPPED_PLACES)
        super().__init__()

    def giver(self, block: HostMemory) -> Callable[[], None]:
        """Like `give`, for a finaliser."""
        places = min(block.nbytes * _DROPPED_PLACES // self.limit, _DROPPED_PLACES)
        return functools.partial(self._dropped.extend, (block,) + (None,) * places)

    def take(self, nbytes: int) -> HostMemory:
        grain = 1 << max(nbytes.bit_length() - 4, 0)  # Sizes within an eighth of each other share blocks.
        nbytes = -(-nbytes // grain) * grain
        while self._dropped:
            try:
                dropped = self._dropped.pop()
            except IndexError:  # Another thread took the last.
                break
            if dropped and dropped.nbytes == nbytes and not self._dropped:  # as in a steady loop
                return dropped
            if dropped:
                self.give(dropped)
        # The recent go first, so that those which a busy program can do without stay stale.
        try:
            block = (self._recent.get(nbytes) or self._stale[nbytes]).pop()
        except (KeyError, IndexError):
            return self._allocate(nbytes)
        self.nbytes -= nbytes
        return block

    def give(self, block: HostMemory) -> None:
        if self.nbytes + block.nbytes <= self.limit:
            self.nbytes += block.nbytes
            self._recent.setdefault(block.nbytes, []).append(block)

    def owned_bytes(self) -> int:
        return sum(nbytes for nbytes, _ in self._owned.copy().values())

    def sweep(self) -> None:
        for block in _drain(self._dropped):
            self.give(block)
        unused, self._stale, self._recent = self._stale, self._recent, {}
        for spares in list(unused.values()):
            for block in _drain(spares):
                self.nbytes -= block.nbytes
                _return_pages(block)

    def release(self) -> None:
        self.sweep()
        self.sweep()

    def after_fork(self) -> None:
        """A child would copy a spare page as it wrote to it, and would keep those that its parent frees."""
        super().after_fork()
        self.release()

    def _allocate(self, nbytes: int) -> HostMemory:
        lists = [item for by_size in (self._stale, self._recent) for item in by_size.copy().items()]
        self.nbytes = sum(size * len(spares) for size, spares in lists)
        for size, spares in lists:
            if self.nbytes + nbytes > self.limit:
                self.nbytes -= size * len(spares)
                spares.clear()
        try:
            owner = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemory(f"out of memory: could not allocate {nbytes:,} bytes") from None
        address = -(-owner.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        forget = functools.partial(self._owned.pop, address)  # a built-in: see `finalisers`
        self._owned[address] = nbytes, weakref.ref(owner, forget)
        self.watch()
        return HostMemory(owner, address, nbytes)


spares = _Spares()


@functools.lru_cache(maxsize=256)
def _lease_type(nbytes: int) -> Any:
    """A lease is the base of a result and of all its views, so it ends only when they have."""
    return type("Lease", (ctypes.c_char * nbytes, Finalised), {})


def large_array(shape: ArrayShape) -> np.ndarray[Any, Any]:
    block = spares.take(shape.nbytes)
    lease = _lease_type(block.nbytes).from_address(block.address)
    lease.on_drop = spares.giver(block)
    return np.ndarray(shape.dims, shape.dtype.numpy, lease)


def aligned(data: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Dense, and on a cache line if it is large."""
    if data.nbytes < LARGE_BYTES or data.flags.c_contiguous and data.ctypes.data % _ALIGNMENT == 0:
        return np.require(data, requirements=["C", "A"])
    owner = np.empty(data.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(data.shape, data.dtype, owner, -owner.ctypes.data % _ALIGNMENT)
    copy[...] = data
    return copy
