"""What the back ends share whose code LLVM makes: device bitcode, and the functions in it."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from hlow.backends.c.shipment import Shipment, ShippedFunction, ShippingBackend, Variant
from hlow.backends.gpu.backend import DeviceModule, GpuBackend
from hlow.backends.gpu.device import Device, opened
from hlow.backends.gpu.module_api import ModuleApiDevice
from hlow.backends.gpu.program import GpuProgram
from hlow.backends.interface import Availability, Export, Options
from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.target.gpu import CHIPS, Gpu
from hlow.target.names import Target
from hlow.toolchain import tools
from hlow.toolchain.tools import Piece

if TYPE_CHECKING:
    from hlow.kernel.grid import GridLaunch

File = str | os.PathLike[str]

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class LlvmGpuBackend(GpuBackend, ShippingBackend):
    """`link_bitcode` names files of LLVM bitcode or text, whose functions custom calls may then name."""

    stages = ("plan", "kernels", "llvm", "linked", "asm", "embedded", "launches")
    features: ClassVar[tuple[str, ...]] = ("sim", "check")
    hardware: ClassVar[type[ModuleApiDevice]]
    simulated_chip: ClassVar[str]  # where the target names none
    vendor_prefix: ClassVar[str]  # of the functions in `vendor_bitcode`

    def __init__(self, target: Target, device: int = 0, link_bitcode: File | Iterable[File] = ()) -> None:
        self.is_simulated = "sim" in target.features
        if self.is_simulated and not target.chip:
            target = target._replace(chip=self.simulated_chip)
        super().__init__(target, device)
        if "check" in target.features and not self.is_simulated:
            raise HlowError(f"+check is a mode of the simulator: add +sim to {str(target)!r}")
        files = [link_bitcode] if isinstance(link_bitcode, str | os.PathLike) else link_bitcode
        try:
            self._bitcode = [os.path.abspath(os.fsdecode(file)) for file in files]
            self._digests = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in self._bitcode]
        except (TypeError, ValueError):
            raise HlowError(f"the option link_bitcode takes paths, not {link_bitcode!r}") from None
        except OSError as error:
            raise HlowError(f"cannot read the bitcode {error.filename}: {error.strerror}") from None

    @abstractmethod
    def vendor_bitcode(self, gpu: Gpu) -> list[Path]:
        """Raises an error that says how to get it."""

    @abstractmethod
    def binary(self, module: DeviceModule) -> bytes:
        """What the driver loads."""

    @classmethod
    def survey(cls, kind: str) -> Iterator[Availability]:
        yield from super().survey(kind)
        chips = ", ".join(CHIPS[kind])
        yield Availability(f"{kind}:CHIP+sim", True, f"slowly, on a simulated {chips}; +check finds races")

    def open_device(self) -> Device:
        """The simulated chip is the last that the target names."""
        if not self.is_simulated:
            return opened(self.hardware, self.device_number)
        from hlow.backends.gpu.simulator.device import Simulator

        return opened(Simulator, self._gpus[-1], "check" in self.target.features)

    def serialise(self, module: DeviceModule) -> bytes:
        return str(module).encode() if self.is_simulated else self.binary(module)

    def ship(self, shipment: Shipment, options: Options, request: Export) -> Mapping[str, Iterable[Piece]]:
        from hlow.backends.gpu.library import ship

        if self.is_simulated or request.freestanding or request.suffix == ".wasm":
            raise HlowError(
                f"a library for {self.target.kind} calls the real driver, so it cannot be simulated, "
                "freestanding or WebAssembly"
            )
        if shipment.has_weights_file:
            raise HlowError(f"a library for {self.target.kind} cannot have its weights in a separate file")
        newest_first = CHIPS[self.target.kind][::-1]

        def lower(function: ShippedFunction, variant: Variant) -> list[GpuProgram]:
            in_place = replace(options, donated=list(function.pinned.values()), pinned=function.pinned)
            programs = self._programs(variant.module, in_place)
            return sorted(programs, key=lambda each: newest_first.index(each.chip))

        return ship(shipment, lower, self.machine, self.hardware.names, request)

    def fingerprint(self) -> str:
        return " ".join(self._digests)

    @functools.cached_property
    def _user_functions(self) -> list[str]:
        if not self._bitcode:
            return []
        return json.loads(tools.for_gpu(self.machine, "", "library functions", self._bitcode))

    def _is_device_function(self, node: Node) -> bool:
        if node.op is not ops.CUSTOM_CALL or not _IDENTIFIER.fullmatch(name := node.attrs["target"]):
            return False
        return name.startswith(self.vendor_prefix) or name in self._user_functions

    def supports(self, node: Node) -> bool:
        return self._is_device_function(node) or super().supports(node)

    def render(self, launches: Sequence[GridLaunch], gpu: Gpu) -> str:
        from hlow.kernel.render import llvm_gpu

        return llvm_gpu.render(launches, gpu)

    def link(self, module: DeviceModule) -> DeviceModule:
        """The user's files may call the vendor's library, which is needed only if something does."""
        text, gpu = module.text, module.gpu
        if self._bitcode:
            text = tools.for_gpu(gpu, text, "text", self._bitcode).decode()
        if any(name.startswith(self.vendor_prefix) for name in _undefined(text)):
            text = tools.for_gpu(gpu, text, "text", self.vendor_bitcode(gpu)).decode()
        if missing := _undefined(text):
            raise HlowError(f"no bitcode for {gpu.kind}:{gpu.chip} defines {', '.join(missing)}")
        return DeviceModule(gpu, text)

    def assembly(self, module: DeviceModule) -> str:
        return tools.for_gpu(module.gpu, module.text, "assembly").decode()


def _undefined(text: str) -> list[str]:
    """LLVM itself answers __nvvm_reflect."""
    return re.findall(r"^declare .*?@(?!llvm\.|__nvvm_reflect)(.+?)\(", text, re.MULTILINE)
