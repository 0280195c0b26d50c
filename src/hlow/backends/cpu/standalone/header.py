"""The header of a library for a CPU."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hlow.backends.c import entry, sidecar, statuses
from hlow.backends.c.header import comment, header_file
from hlow.backends.c.implicit import check_statuses, seed_declaration
from hlow.backends.c.names import comment_text
from hlow.backends.c.shipment import Shipment
from hlow.backends.c.state import StateBlock
from hlow.backends.cpu.standalone.program import Standalone
from hlow.target.machine import Machine

_X86_EXTENSIONS = re.compile(r"sse4\.2|avx.*|fma|f16c|bmi2|gfni|amx.*")


def header(
    name: str, prefixes: Sequence[str], shipment: Shipment, program: Standalone, block: StateBlock
) -> bytes:
    functions = list(zip(prefixes, shipment.functions))
    definitions, declarations = [], []
    for prefix, function in functions:
        definitions += entry.definitions(prefix, function)
    if shipment.takes_sizes:
        definitions += [*statuses.definition(name, statuses.Status.BAD_SIZE), ""]
    if program.unit.uses_amx:
        definitions += [*statuses.definition(name, statuses.Status.NO_AMX), ""]
    if shipment.has_weights_file:
        definitions += sidecar.definitions(name, program.weights_file)
        declarations += sidecar.declarations(name, program.has_c_library)
    if shipment.state:
        definitions += block.definitions(name)
        declarations += block.declarations(name)
    extra, extra_threads = program.bytes_per_extra_thread, "(threads) > 1 ? (threads) - 1 : 0"
    definitions += [
        "/* The size of the workspace for a call with this many threads. */",
        f"#define {name.upper()}_WORKSPACE_BYTES(threads) \\",
        f"    ((size_t){program.workspace_bytes} + (size_t){extra} * (size_t)({extra_threads}))",
    ]
    declarations += _about_running(name, shipment, program)
    for n, (prefix, function) in enumerate(functions):
        declarations += [""] * (n > 0)
        declarations += [f"int {prefix}_run(", *entry.prototype_lines(function, block)]
        declarations += ["    void *workspace,", "    int threads);"]
        declarations += check_statuses(prefix, function.implicit)
    for symbol, target in program.user_symbols.items():
        declarations += [
            "",
            f"/* Yours to define: the custom call {comment_text(target)}. Return 0, or the run stops. */",
            f"int {symbol}(const void *const *operands, void *const *results);",
        ]
    if shipment.takes_seed:
        declarations += seed_declaration(name)
    flags, notes = _linking(program)
    return header_file(
        name,
        shipment.title,
        processor=_processor(program.machine),
        link_flags=" ".join(flags),
        notes=notes,
        definitions=definitions,
        declarations=declarations,
    )


def _processor(machine: Machine) -> str:
    features = sorted(machine.features)
    if machine.triple.startswith("x86"):
        features = list(filter(_X86_EXTENSIONS.fullmatch, features))
    chip = f"{machine.chip} with {' '.join(features)}" if features else machine.chip
    return f"{machine.triple} ({chip})"


def _linking(program: Standalone) -> tuple[list[str], list[str]]:
    """The flags, and notes on them."""
    flags, notes = [], []
    if program.lapack_symbols:
        flags += ["-llapack", "-lblas"]
        notes.append(f"It calls LAPACK and BLAS with 32-bit integers: {', '.join(program.lapack_symbols)}.")
    if program.has_c_library:
        flags += ["-lm", "-lpthread"]
    if not flags:
        notes.append("It needs only what the C compiler does: memcpy, memset and its runtime.")
    if program.unit.uses_amx:
        notes.append("Its first run asks Linux for AMX's state, with the system call arch_prctl.")
    return flags, notes


def _about_running(name: str, shipment: Shipment, program: Standalone) -> list[str]:
    overread = program.overread_bytes
    given = (
        "Each `size_` gives the size of that name, and the arrays are dense for those sizes: they need no "
        f"room for the bounds. A size outside its bounds gives {name.upper()}_BAD_SIZE."
    )
    found = (
        "A `size_` pointer gets a size that depends on the data. An output that has one needs room for that "
        "size's upper bound, and comes back dense."
    )
    state = (
        "No array may overlap the state. A run whose check fails leaves it as it was. After a custom call "
        "has failed, its values mean nothing."
    )
    threads = (
        "At most `threads` threads work on a call, the caller's included, and their number changes no "
        "result. Pass the number of cores for speed, or 1 to start no thread. Workers start on first need, "
        "sleep when idle, and last until the process ends."
        if program.is_parallel
        else "All the work is done on the caller's thread, so `threads` is ignored."
    )
    return comment(
        "Runs the program. Returns 0, or 1 if a custom call failed.",
        "Arrays are dense, row-major and aligned to their element; 64-byte alignment is faster. Inputs "
        "are only read. No output may overlap an input, another output or the workspace.",
        given if shipment.takes_sizes else "",
        found if shipment.gives_sizes else "",
        state if shipment.state else "",
        f"The {overread} bytes after each array must be readable." if overread else "",
        f"`workspace` points to {name.upper()}_WORKSPACE_BYTES(threads) bytes, of any alignment and "
        "content. The function allocates no memory and keeps no pointer. Calls may overlap if each has "
        "its own workspace.",
        threads,
    )
