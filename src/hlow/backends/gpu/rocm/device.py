"""An AMD GPU, through HIP's module API."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from hlow.backends.gpu import dlpack
from hlow.backends.gpu.device import Address, Entry, OutOfDeviceMemory
from hlow.backends.gpu.module_api import DriverNames, ModuleApiDevice
from hlow.errors import HlowError

_MULTIPROCESSOR_COUNT = 63  # of hipDeviceAttribute_t
_OUT_OF_MEMORY, _NO_DEVICE, _NON_BLOCKING = 2, 100, 1
_NAME_BYTES = 256

# A function that gives something does so through its first parameter.
_NEW_INT, _NEW_HANDLE = ctypes.POINTER(c_int), ctypes.POINTER(c_void_p)
_COPY = [c_void_p, c_void_p, c_size_t, c_void_p]
_LAUNCH = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p]
_PARAMETERS: dict[str, Sequence[Any]] = {
    "hipInit": [c_uint],
    "hipGetDeviceCount": [_NEW_INT],
    "hipGetDevice": [_NEW_INT],
    "hipSetDevice": [c_int],
    "hipGetDevicePropertiesR0600": [c_void_p, c_int],
    "hipDeviceGetAttribute": [_NEW_INT, c_int, c_int],
    "hipDeviceSynchronize": [],
    "hipStreamCreateWithFlags": [_NEW_HANDLE, c_uint],
    "hipStreamSynchronize": [c_void_p],
    "hipMalloc": [_NEW_HANDLE, c_size_t],
    "hipFree": [c_void_p],
    "hipMemcpyHtoDAsync": _COPY,
    "hipMemcpyDtoHAsync": _COPY,
    "hipMemcpyDtoDAsync": _COPY,
    "hipModuleLoadData": [_NEW_HANDLE, c_char_p],
    "hipModuleUnload": [c_void_p],
    "hipModuleGetFunction": [_NEW_HANDLE, c_void_p, c_char_p],
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor": [_NEW_INT, c_void_p, c_int, c_size_t],
    "hipModuleLaunchKernel": [*_LAUNCH, c_void_p],
    "hipModuleLaunchCooperativeKernel": _LAUNCH,
}


def rocm_path() -> str:
    return os.environ.get("ROCM_PATH") or "/opt/rocm"


@functools.cache
def _library() -> ctypes.CDLL:
    """A copy that another package has loaded comes first: two HIP runtimes do not share their streams."""
    plain = "libamdhip64.so"
    names = [plain, f"{plain}.7", f"{plain}.6"]
    attempts = [(name, os.RTLD_NOLOAD) for name in names]
    attempts += [(name, ctypes.DEFAULT_MODE) for name in (*names, f"{rocm_path()}/lib/{plain}")]
    for name, mode in attempts:
        with suppress(OSError):
            library = ctypes.CDLL(name, mode)
            library.hipGetErrorName.restype = c_char_p
            return library
    raise HlowError(f"running on rocm needs ROCm's HIP runtime, and {plain} cannot be loaded: set ROCM_PATH")


@functools.cache
def _function(name: str) -> Any:
    if not hasattr(_library(), name):
        raise HlowError(f"this HIP runtime has no {name}: hlow needs ROCm 6 or later")
    return ctypes.CFUNCTYPE(c_int, *_PARAMETERS[name])((name, _library()))


class HipDevice(ModuleApiDevice):
    names = DriverNames(
        load="hipModuleLoadData",
        unload="hipModuleUnload",
        function="hipModuleGetFunction",
        device="hipGetDevice",
        attribute="hipDeviceGetAttribute",
        occupancy="hipModuleOccupancyMaxActiveBlocksPerMultiprocessor",
        write="hipMemcpyHtoDAsync",
        read="hipMemcpyDtoHAsync",
        copy="hipMemcpyDtoDAsync",
        launch="hipModuleLaunchKernel",
        cooperative_launch="hipModuleLaunchCooperativeKernel",
        wait="hipStreamSynchronize",
        wait_for_all="hipDeviceSynchronize",
        allocate="hipMalloc",
        free="hipFree",
        multiprocessor_count=_MULTIPROCESSOR_COUNT,
        link_flags="-lamdhip64",
        status_type="hipError_t",
        where="the calling thread's current device, which hipSetDevice chooses",
    )

    def __init__(self, number: int) -> None:
        super().__init__()
        self.call("hipInit", 0)
        if number >= (count := self.call("hipGetDeviceCount")):
            raise HlowError(f"there is no rocm device {number}: HIP sees {count}")
        # hipDeviceProp_t starts with the name. Where it has gcnArchName depends on the version.
        properties = ctypes.create_string_buffer(8192)
        self.call("hipGetDevicePropertiesR0600", properties, number)
        self.name = properties.value.decode(errors="replace")
        chip = re.search(rb"gfx[0-9a-f]+", properties.raw[_NAME_BYTES:])
        self.chip = chip[0].decode() if chip else "unknown"
        self.multiprocessors = self.call("hipDeviceGetAttribute", _MULTIPROCESSOR_COUNT, number)
        self.dlpack, self._number = (dlpack.ROCM, number), number
        with self.current():
            self.stream = self.queue = self.call("hipStreamCreateWithFlags", _NON_BLOCKING)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.check_process()
        before = self.call("hipGetDevice")
        self.call("hipSetDevice", self._number)
        try:
            yield
        finally:
            _function("hipSetDevice")(before)

    def call(self, function: str, *arguments: Any) -> Any:
        results = [x._type_() for x in _PARAMETERS[function][:1] if x in (_NEW_INT, _NEW_HANDLE)]
        if status := _function(function)(*results, *arguments):
            advice = ": no AMD GPU is visible" if status == _NO_DEVICE or function == "hipInit" else ""
            kind = OutOfDeviceMemory if status == _OUT_OF_MEMORY else HlowError
            raise kind(f"{function} failed with {_library().hipGetErrorName(status).decode()}{advice}")
        return results[0].value if results else None

    def launch(self, kernel: Any, entry: Entry, arguments: Sequence[Address]) -> None:
        if (threads := kernel.blocks * entry.threads) >= 1 << 32:
            raise HlowError(f"HIP launches fewer than 2**32 threads, and a kernel needs {threads:,}")
        super().launch(kernel, entry, arguments)
