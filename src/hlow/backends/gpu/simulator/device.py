"""The device behind `+sim`. Its memory is the host's, and its binaries are LLVM IR."""

from __future__ import annotations

import bisect
import ctypes
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from hlow.backends.gpu.device import Address, Bytes, Device, Entry, OutOfDeviceMemory
from hlow.backends.gpu.simulator.program import CheckedMemory, SimulatedModule
from hlow.backends.gpu.simulator.scheduler import POISON
from hlow.target.gpu import Gpu

_ALIGNMENT = 256
# A cooperative kernel must work with any number of blocks. Few are quick, and a prime shows up assumptions.
_RESIDENT_BLOCKS = 11


class Simulator(Device):
    def __init__(self, gpu: Gpu, checked: bool = False) -> None:
        self.name, self.chip = f"simulated {gpu.chip}", gpu.chip
        self._warp, self._checked = gpu.warp, checked
        self._allocations: dict[Address, Bytes] = {}
        self._memories: dict[Address, CheckedMemory] = {}

    def allocate(self, nbytes: int) -> Address:
        try:
            storage = np.full(nbytes + _ALIGNMENT, POISON, np.uint8)
            address = storage.ctypes.data + -storage.ctypes.data % _ALIGNMENT
            if self._checked:
                self._memories[address] = CheckedMemory.of("", address, nbytes)
        except (MemoryError, ValueError):
            raise OutOfDeviceMemory(f"the {self.name} cannot allocate {nbytes} bytes") from None
        self._allocations[address] = storage
        return address

    def free(self, address: Address) -> None:
        self._memories.pop(address, None)
        del self._allocations[address]

    def write(self, target: Address, data: Bytes) -> None:
        ctypes.memmove(target, data.ctypes.data, data.nbytes)

    def read(self, source: Address, data: Bytes) -> None:
        ctypes.memmove(data.ctypes.data, source, data.nbytes)

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def load(self, binary: bytes, entries: Sequence[Entry]) -> Sequence[SimulatedModule]:
        return [SimulatedModule(binary.decode(), self._warp, self._checked)] * len(entries) if entries else []

    def launch(self, kernel: SimulatedModule, entry: Entry, arguments: Sequence[Address]) -> None:
        self._run(kernel, entry, arguments, [sys.maxsize] * len(arguments))

    def launch_within(
        self, kernel: SimulatedModule, entry: Entry, arguments: Sequence[Address], sizes: Sequence[int]
    ) -> None:
        if self._checked:
            self._run(kernel, entry, arguments, sizes)
        else:
            self.launch(kernel, entry, arguments)

    def _run(
        self, kernel: SimulatedModule, entry: Entry, arguments: Sequence[Address], sizes: Sequence[int]
    ) -> None:
        blocks = min(entry.blocks, _RESIDENT_BLOCKS) if entry.cooperative else entry.blocks
        buffers = list(self._buffers(arguments, sizes)) if self._checked else ()
        kernel.launch(entry.name, blocks, entry.threads, arguments, entry.cooperative, buffers)

    def _buffers(self, arguments: Sequence[Address], sizes: Sequence[int]) -> Iterator[CheckedMemory]:
        """Arguments that overlap share their allocation's shadow."""
        memories = self._memories.copy()
        starts = sorted(memories)
        for number, (address, size) in enumerate(zip(arguments, sizes)):
            whole = memories[starts[bisect.bisect(starts, address) - 1]]
            if 0 <= (offset := address - whole.start) < whole.nbytes:
                size = min(size, whole.nbytes - offset)
                yield CheckedMemory(
                    f"argument {number}", address, size, whole.space, whole.shadow[2 * offset :]
                )

    def synchronise(self) -> None:
        """Launches have finished when they return."""
