"""An NVIDIA GPU, through the driver API."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hlow.backends.gpu import dlpack
from hlow.backends.gpu.device import OutOfDeviceMemory
from hlow.backends.gpu.module_api import DriverNames, Handle, ModuleApiDevice
from hlow.errors import HlowError

_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "no NVIDIA GPU is visible",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the NVIDIA driver is too old for this chip's PTX",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the NVIDIA library and kernel driver differ in version",
}


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise HlowError("running on cuda needs cuda-bindings: install hlow's extra `cuda`") from None
    try:
        answer = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise HlowError("running on cuda needs NVIDIA's driver, and libcuda.so.1 cannot be loaded") from None
    _checked("cuInit", *answer)
    return driver


def _checked(name: str, status: Any, *results: Any) -> Any:
    if status:
        kind = OutOfDeviceMemory if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else HlowError
        advice = f": {_ADVICE[status.name]}" if status.name in _ADVICE else ""
        raise kind(f"{name} failed with {status.name}{advice}")
    return results[0] if results else None


class CudaDevice(ModuleApiDevice):
    """Works in the primary context, which the runtime API uses too, on a stream of its own."""

    names = DriverNames(
        load="cuModuleLoadData",
        unload="cuModuleUnload",
        function="cuModuleGetFunction",
        device="cuCtxGetDevice",
        attribute="cuDeviceGetAttribute",
        occupancy="cuOccupancyMaxActiveBlocksPerMultiprocessor",
        write="cuMemcpyHtoDAsync_v2",
        read="cuMemcpyDtoHAsync_v2",
        copy="cuMemcpyDtoDAsync_v2",
        launch="cuLaunchKernel",
        cooperative_launch="cuLaunchCooperativeKernel",
        wait="cuStreamSynchronize",
        wait_for_all="cuCtxSynchronize",
        allocate="cuMemAlloc_v2",
        free="cuMemFree_v2",
        multiprocessor_count=16,
        link_flags="-lcuda",
        status_type="CUresult",
        where="the calling thread's current context, which cudaSetDevice or cuCtxSetCurrent chooses",
    )

    def __init__(self, number: int) -> None:
        super().__init__()
        if number >= (count := self.call("cuDeviceGetCount")):
            raise HlowError(f"there is no cuda device {number}: the driver sees {count}")
        device = self.call("cuDeviceGet", number)

        def attribute(name: str) -> int:
            which = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return self.call("cuDeviceGetAttribute", which, device)

        self.name = self.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")
        self.chip = f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}"
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.has_cooperative_launch = bool(attribute("COOPERATIVE_LAUNCH"))
        self.dlpack = dlpack.CUDA, number
        self._context = self.call("cuDevicePrimaryCtxRetain", device)
        with self.current():
            flags = int(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
            # Other threads may order their work before the first stream, so nothing is captured on it.
            self.queue, self._capturing_stream = (self.call("cuStreamCreate", flags) for _ in range(2))
        self.stream = int(self.queue)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.check_process()
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _driver().cuCtxPopCurrent()

    def call(self, function: str, *arguments: Any) -> Any:
        name = function.removesuffix("_v2")  # cuda-bindings picks the version itself.
        return _checked(name, *getattr(_driver(), name)(*arguments))

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        driver, stream = _driver(), self.queue
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.call("cuStreamBeginCapture", self._capturing_stream, mode)
        try:
            self.queue = self._capturing_stream
            work()
        finally:
            self.queue = stream
            ended = driver.cuStreamEndCapture(self._capturing_stream)
        graph = Handle(self, _checked("cuStreamEndCapture", *ended), "cuGraphDestroy")
        ready = Handle(self, self.call("cuGraphInstantiate", graph.value, 0), "cuGraphExecDestroy")
        return lambda: self.call("cuGraphLaunch", ready.value, stream)
