"""Recycles large blocks, because writing to fresh pages can take several times as long as a kernel."""

from __future__ import annotations

import ctypes
import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hlow.errors import HlowError
from hlow.finalisers import Finalised
from hlow.hlo.shapes import ArrayShape
from hlow.runtime import limits

LARGE_BYTES = 1 << 15  # malloc does well enough below this
_ALIGNMENT = 64
_DROPPED_PLACES = 1024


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
        raise HlowError(
            f"this program needs {nbytes:,} bytes for {purpose}, but the process may use only "
            f"{physical_bytes():,}"
        )


class _Spares:
    """Blocks come back from finalisers, at any moment and on any thread, so this uses no lock."""

    def __init__(self) -> None:
        self.by_size: dict[int, list[HostMemory]] = {}
        self.nbytes = 0  # Races may put this out, until the next allocation counts again.
        self.limit = min(physical_bytes() // 16, 1 << 32)
        # What finalisers have returned since the last `take`. They cannot count, so a block takes places in
        # proportion to its size, and the oldest are pushed out and freed once there is `limit` of them.
        self._dropped: deque[HostMemory | None] = deque(maxlen=_DROPPED_PLACES)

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
        try:
            block = self.by_size[nbytes].pop()
        except (KeyError, IndexError):
            return self._allocate(nbytes)
        self.nbytes -= nbytes
        return block

    def give(self, block: HostMemory) -> None:
        if self.nbytes + block.nbytes <= self.limit:
            self.nbytes += block.nbytes
            self.by_size.setdefault(block.nbytes, []).append(block)

    def _allocate(self, nbytes: int) -> HostMemory:
        lists = list(self.by_size.items())
        self.nbytes = sum(size * len(spares) for size, spares in lists)
        for size, spares in lists:
            if self.nbytes + nbytes > self.limit:
                self.nbytes -= size * len(spares)
                self.by_size.pop(size, None)
        try:
            owner = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except MemoryError:
            raise HlowError(f"out of memory: could not allocate {nbytes:,} bytes") from None
        return HostMemory(owner, -(-owner.ctypes.data // _ALIGNMENT) * _ALIGNMENT, nbytes)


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
