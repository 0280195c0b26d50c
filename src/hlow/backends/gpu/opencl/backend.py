"""The `opencl` target. It embeds OpenCL C, which the driver compiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from hlow.backends.gpu.backend import GpuBackend
from hlow.backends.gpu.device import opened
from hlow.backends.gpu.opencl.device import OpenClDevice, devices, full_name
from hlow.errors import HlowError
from hlow.target.gpu import Gpu, opencl

if TYPE_CHECKING:
    from hlow.kernel.grid import GridLaunch

_GENERIC = "generic"


class OpenClBackend(GpuBackend):
    """The chip `generic` needs no device. Any other is part of the name of a device or its platform."""

    stages = ("plan", "kernels", "asm", "embedded", "launches")

    def open_device(self) -> OpenClDevice:
        chip, present = self.target.chip, devices()
        matches = [x for x in present if chip == _GENERIC or chip.lower() in full_name(x).lower()]
        if self.device_number >= len(matches):
            names = ", ".join(map(full_name, present))
            raise HlowError(f"{self.target} has no device {self.device_number}; the devices are {names}")
        return opened(OpenClDevice, matches[self.device_number])

    def describe(self, chip: str) -> Gpu:
        """Code is never shaped for more than the modest device, since every kernel must fit."""
        gpu = opencl()
        if chip == _GENERIC:
            return gpu
        info = self.open_device().info
        return replace(
            gpu,
            multiprocessors=info.max_compute_units,
            shared_bytes=min(gpu.shared_bytes, info.local_mem_size),
            max_threads=min(gpu.max_threads, 1 << info.max_work_group_size.bit_length() - 1),
            has_f64="cl_khr_fp64" in info.extensions.split(),
        )

    def render(self, launches: Sequence[GridLaunch], gpu: Gpu) -> str:
        from hlow.kernel.render.opencl import render

        return render(launches, gpu)
