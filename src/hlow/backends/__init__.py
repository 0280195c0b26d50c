"""What a back end is written against. See docs/backends.md."""

from typing import TYPE_CHECKING

from hlow.lazy import lazy_names

if TYPE_CHECKING:
    from hlow.backends.artifact import Artifact as Artifact
    from hlow.backends.artifact import as_blob as as_blob
    from hlow.backends.cpu.c_program import CProgram as CProgram
    from hlow.backends.cpu.standalone.library import library_files as library_files
    from hlow.backends.gpu.backend import GpuBackend as GpuBackend
    from hlow.backends.gpu.device import Device as Device
    from hlow.backends.gpu.device import OutOfDeviceMemory as OutOfDeviceMemory
    from hlow.backends.gpu.simulator.device import Simulator as Simulator
    from hlow.backends.interface import Availability as Availability
    from hlow.backends.interface import Backend as Backend
    from hlow.backends.interface import Export as Export
    from hlow.backends.interface import Runner as Runner
    from hlow.backends.interface import Signature as Signature
    from hlow.hlo.build import instruction as instruction
    from hlow.hlo.rewrite import rewrite_module as rewrite_module
    from hlow.kernel.ir import If as If
    from hlow.kernel.ir import Loop as Loop
    from hlow.kernel.render.llvm_gpu import LlvmDialect as LlvmDialect
    from hlow.kernel.render.scalarise import scalarise as scalarise
    from hlow.passes.pipeline import Pass as Pass
    from hlow.target.gpu import Gpu as Gpu
    from hlow.target.machine import Machine as Machine
else:  # The same names, loaded on first use, so that a program from the cache waits for no compiler.
    __all__, __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "hlow.backends.artifact": ["Artifact", "as_blob"],
            "hlow.backends.cpu.c_program": ["CProgram"],
            "hlow.backends.cpu.standalone.library": ["library_files"],
            "hlow.backends.gpu.backend": ["GpuBackend"],
            "hlow.backends.gpu.device": ["Device", "OutOfDeviceMemory"],
            "hlow.backends.interface": ["Availability", "Backend", "Export", "Runner", "Signature"],
            "hlow.backends.gpu.simulator.device": ["Simulator"],
            "hlow.hlo.build": ["instruction"],
            "hlow.hlo.rewrite": ["rewrite_module"],
            "hlow.kernel.ir": ["If", "Loop"],
            "hlow.kernel.render.llvm_gpu": ["LlvmDialect"],
            "hlow.kernel.render.scalarise": ["scalarise"],
            "hlow.passes.pipeline": ["Pass"],
            "hlow.target.gpu": ["Gpu"],
            "hlow.target.machine": ["Machine"],
        },
    )
