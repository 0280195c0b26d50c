"""A device behind CUDA's driver API or HIP's module API, which differ in little but their names."""

from __future__ import annotations

import ctypes
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hlow.backends.gpu.device import Address, Bytes, DriverDevice, Entry, OutOfDeviceMemory
from hlow.errors import HlowError
from hlow.finalisers import Finalised


class DriverNames(NamedTuple):
    """What a C library calls. Functions of one name here have the same parameters in both APIs."""

    load: str
    unload: str
    function: str
    device: str
    attribute: str
    occupancy: str
    write: str
    read: str
    copy: str
    launch: str
    cooperative_launch: str
    wait: str
    multiprocessor_count: int  # the attribute's number
    # For the header
    link_flags: str
    status_type: str
    where: str


class Handle(Finalised):
    """Something of the driver's. It is destroyed at the first synchronisation after it is dropped."""

    def __init__(self, device: ModuleApiDevice, value: Any, destroy: Callable[[Any], object]) -> None:
        self.value = value
        self.on_drop = functools.partial(device.garbage.append, functools.partial(destroy, value))


class _Kernel:
    def __init__(self, module: Handle, function: Any, blocks: int) -> None:
        self.module, self.function, self.blocks = module, function, blocks


class ModuleApiDevice(DriverDevice):
    # The functions that queue a copy to the device, from it and within it, and that wait for the stream.
    WRITE: ClassVar[str]
    READ: ClassVar[str]
    COPY: ClassVar[str]
    WAIT: ClassVar[str]
    multiprocessors: int

    def __init__(self) -> None:
        super().__init__()
        self.garbage: list[Callable[[], object]] = []

    @abstractmethod
    def on_stream(self, function: str, *arguments: int) -> None:
        """Calls a function of the driver whose last parameter is the stream."""

    @abstractmethod
    def reserve(self, nbytes: int) -> Address:
        """`allocate`, for a size that fits the driver's integers."""

    @abstractmethod
    def load_module(self, binary: bytes) -> Handle: ...

    @abstractmethod
    def find_function(self, module: Any, name: bytes) -> Any: ...

    @abstractmethod
    def resident_blocks(self, function: Any, threads: int) -> int:
        """On each multiprocessor."""

    @abstractmethod
    def start(self, function: Any, shape: Sequence[int], parameters: int, cooperative: bool) -> None:
        """`shape` is the grid's three sizes and the block's. `parameters` is the address of a void **."""

    def allocate(self, nbytes: int) -> Address:
        with suppress(OutOfDeviceMemory):
            if nbytes < 1 << 63:
                return self.reserve(nbytes)
        raise OutOfDeviceMemory(f"out of memory on {self.name}: cannot allocate {nbytes:,} bytes")

    def write(self, target: Address, data: Bytes) -> None:
        self.on_stream(self.WRITE, target, data.ctypes.data, data.size)
        self.on_stream(self.WAIT)

    def read(self, source: Address, data: Bytes) -> None:
        self.on_stream(self.READ, data.ctypes.data, source, data.size)
        self.on_stream(self.WAIT)

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        self.on_stream(self.COPY, target, source, nbytes)

    def load(self, binary: bytes, entries: Sequence[Entry]) -> list[_Kernel]:
        self.synchronise()
        module, kernels = self.load_module(binary), []
        for entry in entries:
            function, blocks = self.find_function(module.value, entry.name.encode()), entry.blocks
            if entry.cooperative:
                blocks = min(blocks, self.resident_blocks(function, entry.threads) * self.multiprocessors)
                if not blocks:
                    raise HlowError(f"no block of the kernel {entry.name} fits on {self.name}")
            kernels.append(_Kernel(module, function, blocks))
        return kernels

    def launch(self, kernel: _Kernel, entry: Entry, arguments: Sequence[Address]) -> None:
        values = (ctypes.c_uint64 * len(arguments))(*arguments)
        pointers = np.arange(len(arguments), dtype=np.uint64) * 8 + ctypes.addressof(values)
        shape = kernel.blocks, 1, 1, entry.threads, 1, 1
        self.start(kernel.function, shape, pointers.ctypes.data, entry.cooperative)

    def synchronise(self) -> None:
        self.on_stream(self.WAIT)
        while self.garbage:
            self.garbage.pop()()
