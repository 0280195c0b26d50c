"""The `cpu` target. The compiler is imported only when there is something to compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from hlow.backends.artifact import Artifact, as_blob
from hlow.backends.cpu import loader
from hlow.backends.interface import Availability, Backend, Export, Options, Runner, Signature
from hlow.codegen.kernels import External
from hlow.errors import HlowError
from hlow.hlo.custom_calls import unsupported_targets
from hlow.hlo.ir import Module
from hlow.runtime import memory, user_calls
from hlow.runtime.image import Image, Static, StepInfo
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
        return _pack(build_image(module, self.machine, options))

    def export(self, module: Module, options: Options, request: Export) -> Mapping[str, bytes]:
        from hlow.backends.cpu.standalone.library import library_files

        return library_files(module, self.machine, options, request)

    def load(self, artifact: Artifact, signature: Signature, options: Options) -> Runner:
        image = _unpack(artifact)
        return loader.LoadedImage(
            image, runtime(options), signature.parameters, signature.results, options.threads
        )


def _pack(image: Image) -> Artifact:
    blobs = [as_blob(image.code), as_blob(image.table)]
    statics: list[Any] = []
    for static in image.statics:
        if isinstance(static, np.ndarray):
            statics.append(len(blobs))
            blobs.append(as_blob(memory.aligned(static)))  # so that loading it takes no second copy
        else:
            statics.append(static)
    header = {
        "statics": statics,
        "arena_bytes": int(image.arena_bytes),
        "is_parallel": image.is_parallel,
        "donations": list(image.donations.items()),
        "steps": [[n, x.name, int(x.flops), int(x.nbytes), x.sources] for n, x in image.steps.items()],
    }
    return Artifact(header, blobs)


def _unpack(artifact: Artifact) -> Image:
    """Constants come back as plain bytes, which is all that kernels see."""
    header, blobs = artifact

    def static(entry: Any) -> Static:
        if isinstance(entry, int):
            return blobs[entry]
        return entry if isinstance(entry, str) else External(*entry)

    return Image(
        blobs[0].tobytes(),
        blobs[1].view(np.int64),
        [static(entry) for entry in header["statics"]],
        header["arena_bytes"],
        header["is_parallel"],
        dict(header["donations"]),
        {n: StepInfo(name, flops, size, tuple(lines)) for n, name, flops, size, lines in header["steps"]},
    )
