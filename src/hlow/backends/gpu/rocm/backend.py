"""The `rocm` target. It embeds an HSA code object."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from pathlib import Path

from hlow.backends.gpu.backend import DeviceModule
from hlow.backends.gpu.device import opened
from hlow.backends.gpu.llvm_backend import LlvmGpuBackend
from hlow.backends.gpu.rocm.device import HipDevice, rocm_path
from hlow.errors import HlowError
from hlow.target.gpu import Gpu, amd
from hlow.toolchain import tools

_OCML_SETTINGS = ("daz_opt_off", "finite_only_off", "unsafe_math_off", "correctly_rounded_sqrt_on")


class RocmBackend(LlvmGpuBackend):
    simulated_chip = "gfx942"
    vendor_prefix = "__ocml_"
    hardware = HipDevice

    def describe(self, chip: str) -> Gpu:
        if chip:
            return amd(chip)
        device = opened(HipDevice, self.device_number)
        return replace(amd(device.chip), multiprocessors=device.multiprocessors)

    def vendor_bitcode(self, gpu: Gpu) -> list[Path]:
        folder = Path(os.environ.get("HIP_DEVICE_LIB_PATH") or f"{rocm_path()}/amdgcn/bitcode")
        if not (folder / "ocml.bc").is_file():
            raise HlowError(
                f"there is no ocml.bc in {folder}: install rocm-device-libs, and set HIP_DEVICE_LIB_PATH to "
                "its folder amdgcn/bitcode"
            )
        width = f"wavefrontsize64_{'on' if gpu.warp == 64 else 'off'}"
        settings = [
            folder / f"oclc_{name}.bc" for name in (f"isa_version_{gpu.chip[3:]}", width, *_OCML_SETTINGS)
        ]
        return [folder / "ocml.bc", *filter(Path.is_file, settings)]  # Each release has fewer settings.

    def binary(self, module: DeviceModule) -> bytes:
        from hlow.toolchain.linking import find_lld

        lld = find_lld(module.gpu) or shutil.which("ld.lld", path=f"{rocm_path()}/llvm/bin")
        if lld is None:
            raise HlowError(
                "code for rocm needs the linker ld.lld, which is not on PATH or in ROCm: install lld"
            )
        code = tools.for_gpu(module.gpu, module.text, "object")
        return tools.convert(lld, ["-shared", "--no-undefined", "--threads=1", "input"], {"input": code})[0]
