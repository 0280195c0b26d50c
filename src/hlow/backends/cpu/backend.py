"""The `cpu` target. The compiler is imported only when there is something to compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from hlow.backends.artifact import Artifact, as_blob
from hlow.backends.cpu import image_format, loader
from hlow.backends.interface import Availability, Backend, Export, Options, Runner, Signature
from hlow.errors import HlowError
from hlow.hlo.custom_calls import unsupported_targets
from hlow.hlo.ir import Module
from hlow.runtime import user_calls
from hlow.target import cpu
from hlow.target.machine import Machine

_loaded_runtime: list[Callable[..., int]] = []


def runtime(options: Options) -> Callable[..., int]:
    """The native code that every program is entered through."""
    if not _loaded_runtime:
        key = f"runtime for {cpu.host().description()}"
        stored = options.cached(key, lambda: Artifact({}, [as_blob(loader.runtime_code())]))
        _loaded_runtime.append(loader.load_runtime(stored.blobs[0].tobytes()))
    return _loaded_runtime[0]


class CpuBackend(Backend):
    stages = ("plan", "kernels", "llvm", "llvm-optimised", "asm")

    @classmethod
    def survey(cls, kind: str) -> Iterator[Availability]:
        host = cpu.host()
        yield Availability(kind, True, f"this machine: {host.chip}, {8 * host.vector_bytes}-bit vectors")
        if older := [chip for chip, features in cpu.X86_CHIPS.items() if features <= host.features]:
            yield Availability(f"{kind}:CHIP", True, f"held to one of {', '.join(older)}")

    @property
    def machine(self) -> Machine:
        return cpu.named(self.target.chip) if self.target.chip else cpu.host()

    def compile(self, module: Module, options: Options) -> Artifact:
        from hlow.backends.cpu.build import build_image

        if unknown := unsupported_targets(module, user_calls.registered_targets()):
            raise HlowError(
                f"unknown custom calls: {', '.join(map(repr, unknown))}; see hlow.register_custom_call"
            )
        if options.tune:
            from hlow.backends.cpu.tuning import tuned

            module = tuned(module, self.machine, runtime(options), options.threads)
        return image_format.pack(build_image(module, self.machine, options))

    def export(self, module: Module, options: Options, request: Export) -> Mapping[str, bytes]:
        from hlow.backends.cpu.standalone.library import library_files

        return library_files(module, self.machine, options, request)

    def load(self, artifact: Artifact, signature: Signature, options: Options) -> Runner:
        image = image_format.unpack(artifact)
        return loader.LoadedImage(
            image, runtime(options), signature.parameters, signature.results, options.threads
        )
