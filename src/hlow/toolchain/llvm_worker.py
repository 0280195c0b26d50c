"""LLVM's part in making device code, as a program of its own: a request on standard input, in JSON.

LLVM ends the process over what it cannot compile, and a user's bitcode may hold anything. Its options are
global, too, and the CPU back end changes them. This file imports nothing of hlow, so that it starts quickly.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import llvmlite.binding as llvm


def _library(path: str) -> llvm.ModuleRef:
    with open(path, "rb") as file:
        data = file.read()
    try:
        if data.startswith((b"BC\xc0\xde", b"\xde\xc0\x17\x0b")):
            return llvm.parse_bitcode(data)
        return llvm.parse_assembly(data.decode("utf-8-sig"))
    except (RuntimeError, ValueError) as error:
        sys.exit(f"{path} is neither LLVM bitcode nor LLVM text: {error}")


def _is_public(function: llvm.ValueRef) -> bool:
    return not function.is_declaration and function.linkage.name not in ("internal", "private")


def functions(machine: llvm.TargetMachine, libraries: list[str]) -> str:
    defined = (function for path in libraries for function in _library(path).functions)
    return json.dumps([function.name for function in defined if _is_public(function)])


def link(machine: llvm.TargetMachine, text: str, libraries: list[str]) -> str:
    """Of the libraries, only what the kernels reach is kept."""
    module = _parsed(machine, text)
    kernels = {function.name for function in module.functions if _is_public(function)}
    wanted = {x.name: str(x.global_value_type) for x in module.functions if x.is_declaration}
    for path in libraries:
        library = _library(path)
        if library.triple.partition("-")[0] not in ("", module.triple.partition("-")[0]):
            sys.exit(f"{path} is for {library.triple}, not {module.triple}")
        for function in filter(_is_public, library.functions):
            if wanted.get(function.name, type := str(function.global_value_type)) != type:
                sys.exit(f"{function.name} is {type} in {path}, but is called as {wanted[function.name]}")
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
    for value in (*module.functions, *module.global_variables):
        if not (value.is_declaration or value.name in kernels or value.name.startswith("llvm.")):
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, _pass_builder(machine))
    return str(module)


def assembly(machine: llvm.TargetMachine, text: str) -> str:
    return machine.emit_assembly(_optimised(machine, text))


def object_file(machine: llvm.TargetMachine, text: str) -> bytes:
    return machine.emit_object(_optimised(machine, text))


def _parsed(machine: llvm.TargetMachine, text: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    return module


def _pass_builder(machine: llvm.TargetMachine) -> llvm.PassBuilder:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_interleaving = False
    return llvm.create_pass_builder(machine, options)


def _optimised(machine: llvm.TargetMachine, text: str) -> llvm.ModuleRef:
    module, builder = _parsed(machine, text), _pass_builder(machine)
    builder.getModulePassManager().run(module, builder)
    return module


_TASKS: dict[str, Any] = {task.__name__: task for task in (functions, link, assembly, object_file)}


def _serve(task: str, triple: str, chip: str, features: str, **arguments: Any) -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        chip, features, opt=2, reloc="pic", codemodel="small"
    )
    try:
        result = _TASKS[task](machine, **arguments)
    except (RuntimeError, OSError) as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(result.encode() if isinstance(result, str) else result)


if __name__ == "__main__":
    _serve(**json.load(sys.stdin.buffer))
