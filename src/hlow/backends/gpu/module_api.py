"""A device behind CUDA's driver API or HIP's module API, which differ in little but their names."""

from __future__ import annotations

import ctypes
import functools
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hlow.backends.gpu.device import Address, Bytes, DriverDevice, Entry, OutOfDeviceMemory
from hlow.errors import HlowError
from hlow.finalisers import Finalised


class DriverNames(NamedTuple):
    """The driver's functions in C. Those of one name here have the same parameters in both APIs."""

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
    wait: str  # for a stream
    wait_for_all: str
    allocate: str
    free: str
    multiprocessor_count: int  # the attribute's number
    # For the header
    link_flags: str
    status_type: str
    where: str


class Handle(Finalised):
    """Something of the driver's. It is destroyed at the first synchronisation after it is dropped.

    `destroy` names the function for that. Until then `source` stays alive, since HIP may read it again.
    """

    def __init__(self, device: ModuleApiDevice, value: Any, destroy: str, source: bytes = b"") -> None:
        self.value = value
        self.on_drop = functools.partial(device.garbage.append, (destroy, value, source))


class _Kernel(NamedTuple):
    module: Handle
    function: Any
    blocks: int


class ModuleApiDevice(DriverDevice):
    names: ClassVar[DriverNames]
    queue: Any  # the stream that work goes to
    multiprocessors: int

    def __init__(self) -> None:
        super().__init__()
        self.garbage: list[tuple[str, Any, bytes]] = []

    @abstractmethod
    def call(self, function: str, *arguments: Any) -> Any:
        """Raises if the function fails. Its result is what C would get through its first parameter."""

    def allocate(self, nbytes: int) -> Address:
        with suppress(OutOfDeviceMemory):
            if nbytes < 1 << 63:
                return int(self.call(self.names.allocate, nbytes))
        raise OutOfDeviceMemory(f"out of memory on {self.name}: cannot allocate {nbytes:,} bytes")

    def free(self, address: Address) -> None:
        self.call(self.names.free, address)

    def write(self, target: Address, data: Bytes) -> None:
        self.call(self.names.write, target, data.ctypes.data, data.size, self.queue)
        self.call(self.names.wait, self.queue)

    def read(self, source: Address, data: Bytes) -> None:
        self.call(self.names.read, data.ctypes.data, source, data.size, self.queue)
        self.call(self.names.wait, self.queue)

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        self.call(self.names.copy, target, source, nbytes, self.queue)

    def load(self, binary: bytes, entries: Sequence[Entry]) -> list[_Kernel]:
        self.synchronise()
        image = binary + b"\0"  # PTX must end in a zero.
        module = Handle(self, self.call(self.names.load, image), self.names.unload, image)
        kernels = []
        for entry in entries:
            function = self.call(self.names.function, module.value, entry.name.encode())
            blocks = entry.blocks
            if entry.cooperative:
                on_each = self.call(self.names.occupancy, function, entry.threads, 0)
                blocks = min(blocks, on_each * self.multiprocessors)
                if not blocks:
                    raise HlowError(f"no block of the kernel {entry.name} fits on {self.name}")
            kernels.append(_Kernel(module, function, blocks))
        return kernels

    def launch(self, kernel: _Kernel, entry: Entry, arguments: Sequence[Address]) -> None:
        values = (ctypes.c_uint64 * len(arguments))(*arguments)
        pointers = np.arange(len(arguments), dtype=np.uint64) * 8 + ctypes.addressof(values)
        shape = kernel.blocks, 1, 1, entry.threads, 1, 1
        common = kernel.function, *shape, 0, self.queue, pointers.ctypes.data
        if entry.cooperative:
            self.call(self.names.cooperative_launch, *common)
        else:
            self.call(self.names.launch, *common, 0)

    def synchronise(self) -> None:
        self.call(self.names.wait, self.queue)
        while self.garbage:
            destroy, value, _source = self.garbage.pop()
            with suppress(HlowError):
                self.call(destroy, value)

    def synchronise_others(self) -> None:
        self.call(self.names.wait_for_all)
