"""The pipeline that every GPU back end runs. The compiler is imported only when there is work for it."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from hlow.backends.artifact import Artifact, pack, unpack
from hlow.backends.gpu.device import Device
from hlow.backends.gpu.executor import Executor
from hlow.backends.gpu.program import STORED_CLASSES, GpuProgram
from hlow.backends.interface import Availability, Backend, Observer, Options, Runner, Signature
from hlow.errors import HlowError
from hlow.hlo.ir import Module, Node
from hlow.target.gpu import Gpu
from hlow.target.names import Target

if TYPE_CHECKING:
    from hlow.kernel.grid import GridLaunch
    from hlow.passes.pipeline import Pass


class DeviceModule:
    """Source for one chip."""

    def __init__(self, gpu: Gpu, text: str) -> None:
        self.gpu, self.text = gpu, text

    def __str__(self) -> str:
        gpu, comment = self.gpu, "//" if self.gpu.kind == "opencl" else ";"
        features = " ".join(f"+{name}" for name in sorted(gpu.features)) or "none"
        target = f"kind {gpu.kind}, triple {gpu.triple}, chip {gpu.chip}, features {features}"
        return f"{comment} {target}\n{self.text}"


class GpuBackend(Backend):
    """A target may name several chips, with commas. `device` numbers the device to run on."""

    def __init__(self, target: Target, device: int = 0) -> None:
        super().__init__(target)
        if type(device) is not int or not 0 <= device < 1 << 31:
            raise HlowError(f"the option device must be a number from 0 on, not {device!r}")
        self.device_number = device

    # What a kind of GPU supplies

    @abstractmethod
    def open_device(self) -> Device:
        """The same object each time, so that arrays pass from one program to another."""

    @abstractmethod
    def describe(self, chip: str) -> Gpu:
        """With no chip, the device that is here."""

    @abstractmethod
    def render(self, launches: Sequence[GridLaunch], gpu: Gpu) -> str:
        """Source that defines each launch's function."""

    def link(self, module: DeviceModule) -> DeviceModule:
        """The module with the library functions that it calls."""
        return module

    def assembly(self, module: DeviceModule) -> str:
        """The text of the stage "asm"."""
        return str(module)

    def serialise(self, module: DeviceModule) -> bytes:
        """What `Device.load` takes."""
        return self.assembly(module).encode()

    def preference(self, chip: str, device: Device) -> int | None:
        """The higher, the better code for `chip` suits the device. None if it cannot run there."""
        return 0 if chip == device.chip else None

    # The rest is shared

    @classmethod
    def survey(cls, kind: str) -> Iterator[Availability]:
        try:
            yield Availability(kind, True, cls(Target(kind)).open_device().name)
        except HlowError as error:
            yield Availability(kind, False, str(error))

    @functools.cached_property
    def _gpus(self) -> list[Gpu]:
        chips = self.target.chip.split(",")
        if len(chips) > 1 and not all(chips):
            raise HlowError(f"unknown target {str(self.target)!r}: a chip's name is missing")
        return [self.describe(chip) for chip in dict.fromkeys(chips)]

    @property
    def machine(self) -> Gpu:
        """The passes run once, for the least able chip."""
        return min(self._gpus, key=lambda gpu: (gpu.has_tensor_cores, gpu.shared_bytes, -gpu.warp))

    def passes(self, standard: list[Pass]) -> list[Pass]:
        from hlow.passes.pipeline import grid_passes

        return grid_passes(standard)

    def supports(self, node: Node) -> bool:
        from hlow.schedule.simt.support import supports

        return supports(node, self.machine)

    def compile(self, module: Module, options: Options) -> Artifact:
        return pack(self._programs(module, options))

    def _programs(self, module: Module, options: Options) -> list[GpuProgram]:
        """One for each chip."""
        from hlow.backends.gpu.launches import LaunchLowering
        from hlow.codegen.generator import Generator
        from hlow.kernel.printer import Listing
        from hlow.plan.planner import make_plan

        signature, show = Signature.of(module), functools.partial(self._show, options.observe)
        generators: list[Generator[GridLaunch]] = [Generator(gpu) for gpu in self._gpus]
        plans = [
            make_plan(module, x.schedules.of, options.donated, options.may_share, options.pinned)
            for x in generators
        ]
        show("plan", lambda n: plans[n])
        lowerings = [LaunchLowering(plan, x.kernel, signature) for plan, x in zip(plans, generators)]
        coded = [[launch for launch in each.launches if launch.threads] for each in lowerings]
        show("kernels", lambda n: Listing([launch.function for launch in coded[n]]))

        modules = [DeviceModule(gpu, self.render(each, gpu)) for gpu, each in zip(self._gpus, coded)]
        show("llvm", lambda n: modules[n])
        linked = list(map(self.link, modules))
        show("linked", lambda n: linked[n])
        show("asm", lambda n: self.assembly(linked[n]))
        binaries = [self.serialise(code) if each else b"" for code, each in zip(linked, coded)]
        show("embedded", lambda n: _summary(binaries[n], lowerings[n].launches))

        lowered = [x.program(gpu.chip, binary) for x, gpu, binary in zip(lowerings, self._gpus, binaries)]
        show("launches", lambda n: lowered[n].listing(len(signature.parameters), len(signature.results)))
        return lowered

    def _show(self, observe: Observer, stage: str, make: Callable[[int], object]) -> None:
        def every_chip() -> _ByChip:
            return _ByChip({gpu.chip: make(n) for n, gpu in enumerate(self._gpus)})

        if stage in self.stages:
            observe(stage, every_chip if len(self._gpus) > 1 else lambda: make(0))

    def load(self, artifact: Artifact, signature: Signature, options: Options) -> Runner:
        device, choices = self.open_device(), unpack(artifact, STORED_CLASSES)
        ranks = {each: rank for each in choices if (rank := self.preference(each.chip, device)) is not None}
        if not ranks:
            chips = ", ".join(each.chip for each in choices)
            raise HlowError(
                f"code for {chips} cannot run on {device.name}: compile for {self.target.kind}:{device.chip}"
            )
        return Executor(max(ranks, key=ranks.__getitem__), device, signature, options.donated)


class _ByChip(dict[str, object]):
    def __str__(self) -> str:
        return "\n".join(f"==== {chip}\n{stage}" for chip, stage in self.items())


def _summary(binary: bytes, launches: Sequence[GridLaunch]) -> str:
    lines = [f"{len(binary)} bytes of {'ELF' if binary[1:4] == b'ELF' else 'text'}, with these kernels:"]
    for launch in launches:
        lines.append(
            f"  {launch.function.name}: {len(launch.buffers)} buffers, {launch.shared_bytes} shared bytes"
        )
    return "\n".join(lines)
