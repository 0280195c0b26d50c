"""The files of a C library that embeds its kernels and launches them itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hlow.backends.c import data, entry, statuses
from hlow.backends.c.header import comment, header_file
from hlow.backends.c.implicit import check_statuses, seed_declaration, seed_definition, seed_function
from hlow.backends.c.names import function_prefixes
from hlow.backends.c.shipment import Shipment
from hlow.backends.gpu.entries import Entries, Lower
from hlow.backends.gpu.module_api import DriverNames
from hlow.backends.interface import Export
from hlow.kernel.ir import I64, Unit
from hlow.kernel.render import llvm
from hlow.target import cpu
from hlow.target.gpu import Gpu
from hlow.toolchain import linking, native
from hlow.toolchain.tools import Piece


def ship(
    shipment: Shipment, lower: Lower, gpu: Gpu, names: DriverNames, request: Export
) -> dict[str, Iterable[Piece]]:
    name = request.name
    prefixes = function_prefixes(name, [function.name for function in shipment.functions])
    machine = cpu.named("x86-64") if cpu.host().triple.startswith("x86") else cpu.host()
    entries = Entries(Unit(machine), names, gpu, shipment, lower)
    functions = {f"{name}_load": entries.load(), f"{name}_unload": entries.unload()}
    functions |= {f"{prefix}_run": entries.run(x) for prefix, x in zip(prefixes, shipment.functions)}
    if shipment.state:
        functions[f"{name}_reset"] = entries.reset()
    exported = [function.named(symbol) for symbol, function in functions.items()]
    definitions = {data.SYMBOL: entries.embedded.data.definition(machine)}
    if shipment.takes_seed:
        exported.append(seed_function(entries.unit, name))
        definitions |= seed_definition(name)
    code = native.to_object(llvm.render(exported, machine, definitions), machine)
    pieces = data.filled_in(code, machine, [entries.embedded.data])
    library = linking.library(machine, pieces, [function.name for function in exported], request.suffix)
    return {request.suffix: library, ".h": [_header(name, prefixes, shipment, entries)]}


def _header(name: str, prefixes: Sequence[str], shipment: Shipment, entries: Entries) -> bytes:
    upper, names = name.upper(), entries.names
    definitions, prototypes = [], []
    for prefix, function in zip(prefixes, shipment.functions):
        definitions += entry.definitions(prefix, function)
        prototypes += [
            f"int {prefix}_run(",
            f"    const {name}_program *program,",
            *entry.prototype_lines(function, entries.block),
            "    void *workspace,\n    void *stream);",
            *check_statuses(prefix, function.implicit),
            "",
        ]
    if shipment.takes_sizes:
        definitions += [*statuses.definition(name, statuses.Status.BAD_SIZE), ""]
    if shipment.state:
        definitions += entries.block.definitions(name)
    return header_file(
        name,
        shipment.title,
        processor=", ".join(entries.chips),
        link_flags=names.link_flags,
        notes=[
            f"Each function returns 0, or the {names.status_type} of the first call that failed. They "
            f"work on {names.where}. Arrays are in device memory of yours. A stream may be NULL."
        ],
        definitions=[
            *definitions,
            f"#define {upper}_CONSTANT_BYTES ((size_t){entries.embedded.constant_bytes})",
            f"#define {upper}_WORKSPACE_BYTES ((size_t){entries.workspace_bytes})",
            "",
            f"typedef struct {{ uint64_t opaque[{entries.program_bytes // I64.nbytes}]; }} {name}_program;",
        ],
        declarations=[
            *_load_declaration(name),
            *(_reset_declaration(name) if shipment.state else ()),
            *_about_running(name, shipment),
            *prototypes,
            "/* Call this when all runs have finished, and also after a load that failed. */",
            f"int {name}_unload({name}_program *program);",
            *(seed_declaration(name) if shipment.takes_seed else ()),
        ],
    )


def _load_declaration(name: str) -> list[str]:
    about = (
        f"Loads the kernels that suit the device best, and fills `constants`: {name.upper()}_CONSTANT_BYTES "
        "bytes that belong to the program until it is unloaded. Waits for the stream."
    )
    return [*comment(about), f"int {name}_load({name}_program *program, void *constants, void *stream);", ""]


def _reset_declaration(name: str) -> list[str]:
    about = (
        f"Queues the filling of a state with its first values. A state is {name.upper()}_STATE_BYTES bytes "
        "of device memory, aligned to 16 bytes. Runs update it in place, and a copy of its bytes is another. "
        "A run whose check fails leaves it as it was."
    )
    return [*comment(about), f"int {name}_reset(void *state, void *stream);", ""]


def _about_running(name: str, shipment: Shipment) -> list[str]:
    upper = name.upper()
    varying = (
        "Each `size_` gives the size of that name, and one outside its bounds gives "
        f"{upper}_BAD_SIZE. A `size_` pointer, which is the host's, gets a size that depends on the data. "
        "An array whose shape varies is dense for the sizes of the call, but needs room for its MAX_BYTES: "
        "the rest of an input may hold anything, and the rest of an output is overwritten."
    )
    return comment(
        "Queues a run on the stream. It waits only for a seed, a size or a check, and where a loop or a "
        "branch depends on the data.",
        "Arrays are dense and row-major, and like `constants` and `workspace` are aligned to 16 bytes. "
        "Inputs are only read. No output may overlap an input, another output or the workspace.",
        varying if shipment.takes_sizes or shipment.gives_sizes else "",
        f"`workspace` is {upper}_WORKSPACE_BYTES bytes of any content. Runs of one loaded program must "
        "follow each other, as on one stream; load it twice for runs that overlap.",
    )
