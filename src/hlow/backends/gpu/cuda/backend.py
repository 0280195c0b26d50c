"""The `cuda` target. It embeds PTX, which the driver compiles, or with `+cubin` what ptxas makes of that."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from hlow.backends.gpu.backend import DeviceModule
from hlow.backends.gpu.cuda import toolkit
from hlow.backends.gpu.cuda.device import CudaDevice
from hlow.backends.gpu.device import Device, opened
from hlow.backends.gpu.llvm_backend import LlvmGpuBackend
from hlow.errors import HlowError
from hlow.target.gpu import CHIPS, Gpu, nvidia


def capability(chip: str) -> int:
    return int(chip.removeprefix("sm_"))


class CudaBackend(LlvmGpuBackend):
    features = (*LlvmGpuBackend.features, "cubin")
    simulated_chip = "sm_90"
    vendor_prefix = "__nv_"
    hardware = CudaDevice

    def describe(self, chip: str) -> Gpu:
        if chip:
            return nvidia(chip)
        device = opened(CudaDevice, self.device_number)
        known = [chip for chip in CHIPS["cuda"] if self.preference(chip, device) is not None]
        if not known:
            raise HlowError(f"{device.name} is {device.chip}, and hlow knows {', '.join(CHIPS['cuda'])}")
        return replace(
            nvidia(max(known, key=capability)),
            multiprocessors=device.multiprocessors,
            has_cooperative_launch=device.has_cooperative_launch,
        )

    def preference(self, chip: str, device: Device) -> int | None:
        """PTX runs on any later chip, and a cubin on those of its own major version."""
        wanted, present = capability(chip), capability(device.chip)
        is_stale = "cubin" in self.target.features and wanted // 10 != present // 10
        return None if wanted > present or is_stale else wanted

    def vendor_bitcode(self, gpu: Gpu) -> list[Path]:
        return [toolkit.find("nvvm/libdevice/libdevice.10.bc")]

    def binary(self, module: DeviceModule) -> bytes:
        ptx = self.assembly(module)
        return toolkit.assemble(ptx, module.gpu.chip)[0] if "cubin" in self.target.features else ptx.encode()
