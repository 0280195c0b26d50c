"""LLVM IR to an object file, and an object file to addresses in this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import llvmlite.binding as llvm

from hlow.finalisers import Finalised
from hlow.target.machine import Machine

# llvmlite's own, so that none of its other users sees our options, and a fork has one lock to take.
LOCK = llvm.ffi.lib._lock
_LIBRARY_NUMBERS = itertools.count()
# These wait for the next load, since their own finalisers are Python.
_dropped: list[llvm.ResourceTracker] = []


@functools.cache
def _target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = {f"+{name}" for name in machine.features}
    if machine.chip == llvm.get_host_cpu_name() and machine.triple.startswith("x86"):
        # A virtual machine may hide features that the chip's name implies.
        features |= {f"-{name}" for name, present in llvm.get_host_cpu_features().items() if not present}
    target = llvm.Target.from_triple(machine.triple)
    listed = ",".join(sorted(features, reverse=True))
    reloc = "static" if machine.triple.startswith("wasm") else "pic"
    abi = "lp64d" if machine.triple.startswith("riscv64") and machine.has("d") else ""
    return target.create_target_machine(machine.chip, listed, 2, reloc, codemodel="small", abiname=abi)


def _optimised(text: str, machine: Machine) -> llvm.ModuleRef:
    """Kernels arrive vectorised, hoisted and free of repeats, so they need only their locals in registers."""
    target = _target_machine(machine)
    module = llvm.parse_assembly(text)
    module.data_layout = str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    if " alwaysinline " in text:
        passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=2)))
    return module


@contextmanager
def _lean_code_generation() -> Iterator[None]:
    """LLVM's options are global, so they are set only for as long as we need them.

    Its schedulers undo our interleaving, and strength reduction takes a third of the time for no gain.
    """
    with LOCK:
        for option in ("-disable-lsr=true", "-disable-post-ra=true", "-enable-misched=false"):
            llvm.set_option("hlow", option)
        try:
            yield
        finally:
            for option in ("-disable-lsr=false", "-disable-post-ra=false", "-enable-misched=true"):
                llvm.set_option("hlow", option)


def to_object(text: str, machine: Machine) -> bytes:
    with _lean_code_generation():
        return _target_machine(machine).emit_object(_optimised(text, machine))


def to_optimised_text(text: str, machine: Machine) -> str:
    with LOCK:
        return str(_optimised(text, machine))


def to_assembly(text: str, machine: Machine) -> str:
    with _lean_code_generation():
        return _target_machine(machine).emit_assembly(_optimised(text, machine))


@functools.cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The default linker maps each section alone, and aborts if two land more than 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library(Finalised):
    """Loaded code, which stays mapped for as long as this object lives."""

    def __init__(self, code: bytes, symbols: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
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
