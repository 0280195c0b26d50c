"""LLVM IR to an object file, and an object file to addresses in this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import llvmlite.binding as llvm

from hlow.finalisers import Finalised
from hlow.target.machine import Machine
from hlow.toolchain.llvm_driver import LOCK, LlvmRequest, Output, Processor, run

# LLVM's schedulers undo our interleaving, and strength reduction takes a third of the time for no gain.
_LEAN_CODE_GENERATION = (("disable-lsr", True), ("disable-post-ra", True), ("enable-misched", False))

_LIBRARY_NUMBERS = itertools.count()
# These wait for the next load, since their own finalisers are Python.
_dropped: list[llvm.ResourceTracker] = []


@functools.cache
def processor(machine: Machine) -> Processor:
    features = {f"+{name}" for name in machine.features}
    if machine.chip == llvm.get_host_cpu_name() and machine.triple.startswith("x86"):
        # A virtual machine may hide features that the chip's name implies.
        features |= {f"-{name}" for name, present in llvm.get_host_cpu_features().items() if not present}
    return Processor(
        machine.triple,
        machine.chip,
        ",".join(sorted(features, reverse=True)),
        relocation="static" if machine.triple.startswith("wasm") else "pic",
        abi="lp64d" if machine.triple.startswith("riscv64") and machine.has("d") else "",
    )


def request(text: str, machine: Machine, output: Output, is_cold: bool = False) -> LlvmRequest:
    """Kernels arrive vectorised, hoisted and free of repeats, so they need only their locals in registers."""
    # For other processors, level 0 is another code generator, which has not been tried.
    level = 0 if is_cold and machine.triple.startswith("x86") else 2
    return LlvmRequest(
        processor(machine)._replace(level=level), text, output, "locals", _LEAN_CODE_GENERATION
    )


def to_object(text: str, machine: Machine) -> bytes:
    return run(request(text, machine, "object"))


def to_optimised_text(text: str, machine: Machine) -> str:
    return run(request(text, machine, "text")).decode()


def to_assembly(text: str, machine: Machine) -> str:
    return run(request(text, machine, "assembly")).decode()


@functools.cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The default linker maps each section alone, and aborts if two land more than 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library(Finalised):
    """Loaded code, which stays mapped for as long as this object lives."""

    def __init__(
        self, code: bytes | Sequence[bytes], symbols: Iterable[str], imports: Mapping[str, int] | None = None
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for each in [code] if isinstance(code, bytes) else code:
            builder.add_object_img(each)
        for symbol, address in (imports or {}).items():
            builder.import_symbol(symbol, address)
        for symbol in symbols:
            builder.export_symbol(symbol)
        with LOCK:
            _dropped.clear()
            self._tracker = builder.link(_jit(), f"hlow{next(_LIBRARY_NUMBERS)}")
        self.on_drop = functools.partial(_dropped.append, self._tracker)

    def address(self, symbol: str) -> int:
        return self._tracker[symbol]
