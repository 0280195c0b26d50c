"""An AMD GPU, through HIP's module API."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from hlow.backends.gpu import dlpack
from hlow.backends.gpu.device import Address, OutOfDeviceMemory
from hlow.backends.gpu.module_api import Handle, ModuleApiDevice
from hlow.errors import HlowError

MULTIPROCESSOR_COUNT = 63  # of hipDeviceAttribute_t
_OUT_OF_MEMORY, _NO_DEVICE, _NON_BLOCKING = 2, 100, 1
_NAME_BYTES = 256

_COPY = [c_void_p, c_void_p, c_size_t, c_void_p]
_LAUNCH = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p]
_PARAMETERS: dict[str, Sequence[Any]] = {
    "hipInit": [c_uint],
    "hipGetDeviceCount": [c_void_p],
    "hipGetDevice": [c_void_p],
    "hipSetDevice": [c_int],
    "hipGetDevicePropertiesR0600": [c_void_p, c_int],
    "hipDeviceGetAttribute": [c_void_p, c_int, c_int],
    "hipDeviceSynchronize": [],
    "hipStreamCreateWithFlags": [c_void_p, c_uint],
    "hipStreamSynchronize": [c_void_p],
    "hipMalloc": [c_void_p, c_size_t],
    "hipFree": [c_void_p],
    "hipMemcpyHtoDAsync": _COPY,
    "hipMemcpyDtoHAsync": _COPY,
    "hipMemcpyDtoDAsync": _COPY,
    "hipModuleLoadData": [c_void_p, c_char_p],
    "hipModuleUnload": [c_void_p],
    "hipModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor": [c_void_p, c_void_p, c_int, c_size_t],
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


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        advice = ": no AMD GPU is visible" if status == _NO_DEVICE or name == "hipInit" else ""
        kind = OutOfDeviceMemory if status == _OUT_OF_MEMORY else HlowError
        raise kind(f"{name} failed with {_library().hipGetErrorName(status).decode()}{advice}")


def _get(name: str, type: Any, *arguments: Any) -> int:
    """Calls a function whose first parameter is its result."""
    result = type()
    _call(name, byref(result), *arguments)
    return result.value


class HipDevice(ModuleApiDevice):
    WRITE, READ, COPY = "hipMemcpyHtoDAsync", "hipMemcpyDtoHAsync", "hipMemcpyDtoDAsync"
    WAIT = "hipStreamSynchronize"

    def __init__(self, number: int) -> None:
        super().__init__()
        _call("hipInit", 0)
        if number >= (count := _get("hipGetDeviceCount", c_int)):
            raise HlowError(f"there is no rocm device {number}: HIP sees {count}")
        # hipDeviceProp_t starts with the name. Where it has gcnArchName depends on the version.
        properties = ctypes.create_string_buffer(8192)
        _call("hipGetDevicePropertiesR0600", properties, number)
        self.name = properties.value.decode(errors="replace")
        chip = re.search(rb"gfx[0-9a-f]+", properties.raw[_NAME_BYTES:])
        self.chip = chip[0].decode() if chip else "unknown"
        self.multiprocessors = _get("hipDeviceGetAttribute", c_int, MULTIPROCESSOR_COUNT, number)
        self.dlpack, self._number = (dlpack.ROCM, number), number
        with self.current():
            self.stream = _get("hipStreamCreateWithFlags", c_void_p, _NON_BLOCKING)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.check_process()
        before = _get("hipGetDevice", c_int)
        _call("hipSetDevice", self._number)
        try:
            yield
        finally:
            _function("hipSetDevice")(before)

    def on_stream(self, function: str, *arguments: int) -> None:
        _call(function, *arguments, self.stream)

    def reserve(self, nbytes: int) -> Address:
        return _get("hipMalloc", c_void_p, nbytes)

    def free(self, address: Address) -> None:
        _call("hipFree", address)

    def load_module(self, binary: bytes) -> Handle:
        def unload(module: int, image: bytes = binary) -> None:
            """Until now, HIP may read the image again."""
            _function("hipModuleUnload")(module)

        return Handle(self, _get("hipModuleLoadData", c_void_p, binary), unload)

    def find_function(self, module: Any, name: bytes) -> Any:
        return _get("hipModuleGetFunction", c_void_p, module, name)

    def resident_blocks(self, function: Any, threads: int) -> int:
        return _get("hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", c_int, function, threads, 0)

    def start(self, function: Any, shape: Sequence[int], parameters: int, cooperative: bool) -> None:
        if shape[0] * shape[3] >= 1 << 32:
            raise HlowError(
                f"HIP launches fewer than 2**32 threads, and a kernel needs {shape[0] * shape[3]:,}"
            )
        if cooperative:
            _call("hipModuleLaunchCooperativeKernel", function, *shape, 0, self.stream, parameters)
        else:
            _call("hipModuleLaunchKernel", function, *shape, 0, self.stream, parameters, None)

    def synchronise_others(self) -> None:
        _call("hipDeviceSynchronize")
