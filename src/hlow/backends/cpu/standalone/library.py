"""The files of a C library: the code in the form that was asked for, its header, and maybe its weights."""

from __future__ import annotations

from collections.abc import Iterable

from hlow.backends.c import sidecar
from hlow.backends.c.implicit import seed_definition, seed_function
from hlow.backends.c.names import function_prefixes
from hlow.backends.c.shipment import Shipment
from hlow.backends.c.state import StateBlock
from hlow.backends.cpu.standalone import amx_request
from hlow.backends.cpu.standalone.entries import Entry
from hlow.backends.cpu.standalone.header import header
from hlow.backends.cpu.standalone.program import Standalone
from hlow.backends.interface import Export, Options
from hlow.backends.weights_file import WEIGHTS_SUFFIX
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, Function
from hlow.target.machine import Machine
from hlow.toolchain import linking
from hlow.toolchain.tools import Piece

_MOST_WASM_PARAMETERS = 1000  # that engines take


def library_files(module: Module, machine: Machine, options: Options, request: Export) -> dict[str, bytes]:
    files = ship(Shipment.of(module), machine, options, request)
    return {suffix: b"".join(pieces) for suffix, pieces in files.items()}


def ship(
    shipment: Shipment, machine: Machine, options: Options, request: Export
) -> dict[str, Iterable[Piece]]:
    """By suffix. No weight is copied, and a linker runs only when its output is read."""
    name, suffix = request.name, request.suffix
    _check_suffix(machine, suffix)
    prefixes = function_prefixes(name, [function.name for function in shipment.functions])
    program = Standalone(machine, options, request.freestanding, shipment.has_weights_file)
    block = StateBlock(shipment.state, program.overread_bytes)
    entries = [Entry(program, function, block) for function in shipment.functions]
    most_parameters = max(len(entry.parameter_types) for entry in entries)
    if machine.triple.startswith("wasm") and most_parameters > _MOST_WASM_PARAMETERS:
        raise HlowError(
            f"a WebAssembly function takes at most {_MOST_WASM_PARAMETERS - 2} arrays: bake some in"
        )
    exported = [entry.emit(prefix) for entry, prefix in zip(entries, prefixes)]
    definitions: dict[str, str] = {}
    files: dict[str, Iterable[Piece]] = {}
    if program.unit.uses_amx:
        definitions |= amx_request.DEFINITIONS
    if shipment.takes_seed:
        exported.append(seed_function(program.unit, name))
        definitions |= seed_definition(name)
    if shipment.state:
        exported.append(block.reset_function(program.unit, program.data, name))
    if shipment.has_weights_file:
        exported.append(sidecar.use_function(program.unit, program.weights_file, program.word, name))
        if program.has_c_library:
            exported.append(sidecar.open_function(program.unit, exported[-1], name))
        definitions |= sidecar.DEFINITION
        files[WEIGHTS_SUFFIX] = program.weights_file.pieces()
    if suffix == ".wasm":
        exported += _for_javascript(program, block, name)
    text = header(name, prefixes, shipment, program, block)
    code = program.object_file(exported, definitions)
    library = linking.library(machine, code, [function.name for function in exported], suffix)
    return {suffix: library, ".h": [text], **files}


def _check_suffix(machine: Machine, suffix: str) -> None:
    is_wasm = machine.triple.startswith("wasm")
    if suffix == ".wasm" and not is_wasm:
        raise HlowError("a .wasm file needs the target wasm32")
    if suffix == ".so" and is_wasm:
        raise HlowError("the target wasm32 writes .wasm, .o or .a, not .so")
    if suffix in (".so", ".wasm"):
        linking.linker(machine, suffix)


def _for_javascript(program: Standalone, block: StateBlock, name: str) -> list[Function]:
    """It cannot read the header."""
    if program.lapack_symbols:
        raise HlowError(
            f"this program calls LAPACK ({', '.join(program.lapack_symbols)}), which a .wasm file cannot "
            "hold: write a .o file, and link it with a LAPACK for WebAssembly"
        )
    numbers = {"workspace_bytes": program.workspace_bytes}
    if block.arrays:
        numbers["state_bytes"] = block.nbytes
    functions = []
    for what, number in numbers.items():
        b = Builder(program.unit, "size", [], I32)
        b.return_(number)
        functions.append(b.function.named(f"{name}_{what}"))
    return functions
