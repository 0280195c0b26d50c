"""The one way to drive LLVM: `run` parses, links, optimises and emits as a `LlvmRequest` says.

It imports nothing of hlow, so that a worker process (`llvm_worker.py`) starts quickly.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import llvmlite.binding as llvm

# llvmlite's own, so that none of its other users sees our options, and a fork has one lock to take.
LOCK = llvm.ffi.lib._lock

Output = Literal["object", "assembly", "text", "library functions"]  # The last is a list of names, in JSON.
# Nothing, locals into registers, dropping what nothing reaches, or LLVM's own pipeline.
Passes = Literal["none", "locals", "prune", "standard"]
Flag = tuple[str, bool]  # one of LLVM's global options, and the opposite of its default
Repair = tuple[str, str]  # a regular expression for a line of IR, and what replaces it


class Processor(NamedTuple):
    triple: str
    chip: str
    features: str
    level: int = 2  # of optimisation, in code generation
    relocation: str = "pic"
    abi: str = ""


class LlvmRequest(NamedTuple):
    """Plain data. With the content of its libraries it decides the result, and it leaves no state behind."""

    processor: Processor
    text: str
    output: Output
    passes: Passes = "none"
    flags: tuple[Flag, ...] = ()
    libraries: tuple[str, ...] = ()  # paths of bitcode or text to link in
    repairs: tuple[Repair, ...] = ()  # made after the passes


def run(request: LlvmRequest) -> bytes:
    with LOCK, _flags_set(request.flags):
        if request.output == "library functions":
            names = [name for path in request.libraries for name in _public_functions(_library(path))]
            return json.dumps(names).encode()
        machine = _target_machine(request.processor)
        module = llvm.parse_assembly(request.text)
        module.triple = module.triple or request.processor.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        if request.libraries:
            _link(module, request.libraries)
        if request.passes != "none":
            _optimise(module, machine, request)
        if request.repairs:
            module = _repaired(module, request.repairs)
        if request.output == "object":
            return machine.emit_object(module)
        return (machine.emit_assembly(module) if request.output == "assembly" else str(module)).encode()


@contextmanager
def _flags_set(flags: Sequence[Flag]) -> Iterator[None]:
    try:
        for name, value in flags:
            llvm.set_option("hlow", f"-{name}={int(value)}")
        yield
    finally:
        for name, value in flags:
            llvm.set_option("hlow", f"-{name}={int(not value)}")


@functools.cache
def _target_machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    triple, chip, features, level, relocation, abi = processor
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(chip, features, level, relocation, codemodel="small", abiname=abi)


def _library(path: str) -> llvm.ModuleRef:
    with open(path, "rb") as file:
        data = file.read()
    try:
        if data.startswith((b"BC\xc0\xde", b"\xde\xc0\x17\x0b")):
            return llvm.parse_bitcode(data)
        return llvm.parse_assembly(data.decode("utf-8-sig"))
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(f"{path} is neither LLVM bitcode nor LLVM text: {error}") from None


def _public_functions(module: llvm.ModuleRef) -> dict[str, str]:
    """The type of each, by name."""
    return {
        function.name: str(function.global_value_type)
        for function in module.functions
        if not function.is_declaration and function.linkage.name not in ("internal", "private")
    }


def _link(module: llvm.ModuleRef, libraries: Sequence[str]) -> None:
    """What the libraries define becomes internal, so that pruning keeps only what the kernels reach."""
    kernels = _public_functions(module)
    wanted = {x.name: str(x.global_value_type) for x in module.functions if x.is_declaration}
    for path in libraries:
        library = _library(path)
        if library.triple.partition("-")[0] not in ("", module.triple.partition("-")[0]):
            raise RuntimeError(f"{path} is for {library.triple}, not {module.triple}")
        for name, type in _public_functions(library).items():
            if wanted.get(name, type) != type:
                raise RuntimeError(f"{name} is {type} in {path}, but is called as {wanted[name]}")
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
    for value in (*module.functions, *module.global_variables):
        if not (value.is_declaration or value.name in kernels or value.name.startswith("llvm.")):
            value.linkage = "internal"


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine, request: LlvmRequest) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    is_standard = request.passes == "standard"
    passes = builder.getModulePassManager() if is_standard else llvm.create_new_module_pass_manager()
    if request.passes == "prune":
        passes.add_global_dead_code_eliminate_pass()
    elif request.passes == "locals":
        if " alwaysinline " in request.text:
            passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, builder)


def _repaired(module: llvm.ModuleRef, repairs: Sequence[Repair]) -> llvm.ModuleRef:
    text = str(module)
    for pattern, replacement in repairs:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return llvm.parse_assembly(text)
