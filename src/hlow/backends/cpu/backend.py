"""The `cpu` target. The compiler is imported only when there is something to compile."""

from __future__ import annotations

from collections.abc import Iterator

from hlow.backends.artifact import Artifact, pack, unpack
from hlow.backends.cpu.loader import LoadedImage
from hlow.backends.cpu.standalone.backend import LibraryBackend
from hlow.backends.interface import Availability, Options, Runner, Signature
from hlow.hlo.custom_calls import user_targets
from hlow.hlo.ir import Module
from hlow.runtime import user_calls
from hlow.runtime.image import STORED_CLASSES
from hlow.target import cpu
from hlow.target.machine import Machine


class CpuBackend(LibraryBackend):
    stages = ("plan", "kernels", "llvm", "llvm-optimised", "asm")

    @classmethod
    def survey(cls, kind: str) -> Iterator[Availability]:
        host = cpu.host()
        words = f"{host.chip}, {8 * host.vector_bytes}-bit vectors, {host.arrangement()}"
        yield Availability(kind, True, f"this machine: {words}")
        if older := [chip for chip, features in cpu.X86_CHIPS.items() if features <= host.features]:
            yield Availability(f"{kind}:CHIP", True, f"held to one of {', '.join(older)}")

    @property
    def machine(self) -> Machine:
        return cpu.named(self.target.chip) if self.target.chip else cpu.host()

    def compile(self, module: Module, options: Options) -> Artifact:
        from hlow.backends.cpu.build import build_image

        user_calls.require(user_targets(module))
        if options.tune and not module.varying:  # A time at the bounds says nothing about real sizes.
            from hlow.backends.cpu.tuning import tuned

            module = tuned(module, self.machine, options)
        image = build_image(module, self.machine, options)
        image.align_constants()  # so that loading it takes no second copy
        return pack(image)

    def load(self, artifact: Artifact, signature: Signature, options: Options) -> Runner:
        return LoadedImage(unpack(artifact, STORED_CLASSES), signature, options)
