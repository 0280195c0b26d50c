"""An OpenCL device, through pyopencl."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from hlow.backends.gpu.device import Address, Bytes, DriverDevice, Entry, OutOfDeviceMemory
from hlow.errors import HlowError

_OFFSET_BITS = 48  # OpenCL has no addresses, so ours are a memory object's number and an offset.


def _pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise HlowError("running on opencl needs pyopencl: install hlow's extra `opencl`") from None
    return pyopencl


def devices() -> list[Any]:
    """Those that can compile our code, GPUs first."""
    cl, found = _pyopencl(), []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += [x for x in platform.get_devices() if x.compiler_available and x.endian_little]
    if not found:
        raise HlowError("there is no OpenCL device: install your GPU's OpenCL driver, or PoCL for the CPU")
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def full_name(device: Any) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


class OpenClDevice(DriverDevice):
    chip = "generic"

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.info, self.name = device, full_name(device)
        self.is_pooled = "Oclgrind" not in self.name  # It finds stray accesses by the sizes of buffers.
        self._cl = cl = _pyopencl()
        with self.current():
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        self._buffers: dict[int, Any] = {}
        self._numbers = itertools.count(1)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.check_process()
        try:
            yield
        except self._cl.MemoryError as error:
            raise OutOfDeviceMemory(f"out of memory on {self.name}: {error}") from None
        except self._cl.Error as error:
            raise HlowError(f"OpenCL failed on {self.name}: {' '.join(str(error).split())[:800]}") from None

    def _place(self, address: Address) -> tuple[Any, int]:
        return self._buffers[address >> _OFFSET_BITS], address & (1 << _OFFSET_BITS) - 1

    def allocate(self, nbytes: int) -> Address:
        cl, most = self._cl, self.info.max_mem_alloc_size
        # Drivers allocate on first use, and some then crash if they cannot.
        room = min(most, self.info.global_mem_size - sum(buffer.size for buffer in self._buffers.values()))
        if nbytes > room:
            raise OutOfDeviceMemory(
                f"out of memory on {self.name}: cannot allocate {nbytes:,} bytes, only {max(room, 0):,}"
            )
        number = next(self._numbers)
        with self.current():  # which turns the driver's refusal into OutOfDeviceMemory
            self._buffers[number] = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
        return number << _OFFSET_BITS

    def free(self, address: Address) -> None:
        self._buffers.pop(address >> _OFFSET_BITS).release()

    def write(self, target: Address, data: Bytes) -> None:
        buffer, offset = self._place(target)
        self._cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset, is_blocking=True)

    def read(self, source: Address, data: Bytes) -> None:
        buffer, offset = self._place(source)
        self._cl.enqueue_copy(self._queue, data, buffer, src_offset=offset, is_blocking=True)

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        (new, start), (old, offset) = self._place(target), self._place(source)
        self._cl.enqueue_copy(self._queue, new, old, byte_count=nbytes, src_offset=offset, dst_offset=start)

    def load(self, binary: bytes, entries: Sequence[Entry]) -> list[Any]:
        cl, options = self._cl, ["-cl-std=CL1.2", "-w"]
        if self.info.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program = cl.Program(self._context, binary.decode()).build(options, cache_dir=False)
        return [cl.Kernel(program, entry.name) for entry in entries]

    def launch(self, kernel: Any, entry: Entry, arguments: Sequence[Address]) -> None:
        for n, (buffer, offset) in enumerate(map(self._place, arguments)):
            kernel.set_arg(2 * n, buffer)
            kernel.set_arg(2 * n + 1, np.uint64(offset))
        self._cl.enqueue_nd_range_kernel(
            self._queue, kernel, (entry.blocks * entry.threads,), (entry.threads,)
        )

    def synchronise(self) -> None:
        self._queue.finish()
