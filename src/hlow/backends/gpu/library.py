"""The files of a C library that embeds its kernels and launches them itself."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.backends.c import data
from hlow.backends.c.header import array_parameters, comment, header_file, shape_constants
from hlow.backends.c.implicit import check_statuses, seed_declaration, seed_definition, seed_function
from hlow.backends.gpu.host_code import HostCode
from hlow.backends.gpu.module_api import DriverNames
from hlow.backends.gpu.program import GpuProgram
from hlow.backends.interface import Export, Signature
from hlow.hlo.ir import Module
from hlow.kernel.ir import Unit
from hlow.kernel.render import llvm
from hlow.target import cpu
from hlow.target.gpu import Gpu
from hlow.toolchain import linking, native


def library_files(
    programs: Sequence[GpuProgram], module: Module, gpu: Gpu, names: DriverNames, request: Export
) -> dict[str, bytes]:
    """The programs come in the order in which to try them."""
    machine = cpu.named("x86-64") if cpu.host().triple.startswith("x86") else cpu.host()
    host = HostCode(Unit(machine), names, programs, module, gpu)
    functions = {"load": host.load(), "run": host.run(), "unload": host.unload()}
    entries = [function.named(f"{request.name}_{verb}") for verb, function in functions.items()]
    definitions = {data.SYMBOL: host.data.definition(machine)}
    if module.implicit.takes_seed:
        entries.append(seed_function(host.unit, request.name))
        definitions |= seed_definition(request.name)
    code = native.to_object(llvm.render(entries, machine, definitions), machine)
    pieces = data.filled_in(code, machine, [host.data])
    library = linking.library(machine, pieces, [entry.name for entry in entries], request.suffix)
    return {request.suffix: b"".join(library), ".h": _header(request.name, host)}


def _header(name: str, host: HostCode) -> bytes:
    upper, names = name.upper(), host.names
    return header_file(
        name,
        host.signature.name,
        processor=", ".join(program.chip for program in host.programs),
        link_flags=names.link_flags,
        notes=[
            f"Each function returns 0, or the {names.status_type} of the first call that failed. They "
            f"work on {names.where}. Arrays are in device memory of yours. A stream may be NULL."
        ],
        definitions=[
            *shape_constants(name, host.signature),
            f"#define {upper}_CONSTANT_BYTES ((size_t){host.constant_bytes})",
            f"#define {upper}_WORKSPACE_BYTES ((size_t){host.workspace_bytes})",
            "",
            f"typedef struct {{ uint64_t opaque[{host.state_words}]; }} {name}_program;",
        ],
        declarations=[
            *_declarations(name, host.signature),
            *check_statuses(name, host.implicit),
            *(seed_declaration(name) if host.implicit.takes_seed else ()),
        ],
    )


def _declarations(name: str, signature: Signature) -> list[str]:
    upper = name.upper()
    return [
        *comment(
            f"Loads the kernels that suit the device best, and fills `constants`: {upper}_CONSTANT_BYTES "
            "bytes that belong to the program until it is unloaded. Waits for the stream."
        ),
        f"int {name}_load({name}_program *program, void *constants, void *stream);",
        "",
        *comment(
            "Queues a run on the stream. It waits only for a seed or a check, and where a loop or a branch "
            "depends on the data.",
            "Arrays are dense and row-major, and like `constants` and `workspace` are aligned to 16 bytes. "
            "Inputs are only read. No output may overlap an input, another output or the workspace.",
            f"`workspace` is {upper}_WORKSPACE_BYTES bytes of any content. Runs of one loaded program must "
            "follow each other, as on one stream; load it twice for runs that overlap.",
        ),
        f"int {name}_run(",
        f"    const {name}_program *program,",
        *array_parameters(signature),
        "    void *workspace,\n    void *stream);",
        "",
        "/* Call this when all runs have finished, and also after a load that failed. */",
        f"int {name}_unload({name}_program *program);",
    ]
