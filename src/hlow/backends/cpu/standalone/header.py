"""The header of a CPU's library."""

from __future__ import annotations

import re

from hlow.backends.c.header import array_parameters, comment, header_file
from hlow.backends.c.implicit import implicit_declarations
from hlow.backends.c.names import comment_text
from hlow.backends.cpu.standalone.program import Standalone
from hlow.backends.interface import Signature
from hlow.hlo.ir import Implicit
from hlow.target.machine import Machine

_X86_EXTENSIONS = re.compile(r"sse4\.2|avx.*|fma|f16c|bmi2|gfni")


def _processor(machine: Machine) -> str:
    features = sorted(machine.features)
    if machine.triple.startswith("x86"):
        features = list(filter(_X86_EXTENSIONS.fullmatch, features))
    chip = f"{machine.chip} with {' '.join(features)}" if features else machine.chip
    return f"{machine.triple} ({chip})"


def _declarations(name: str, signature: Signature, program: Standalone) -> list[str]:
    overread = program.overread_bytes
    threads = (
        "At most `threads` threads work on a call, the caller's included, and their number changes no "
        "result. Pass the number of cores for speed, or 1 to start no thread. Workers start on first need, "
        "sleep when idle, and last until the process ends."
        if program.is_parallel
        else "All the work is done on the caller's thread, so `threads` is ignored."
    )
    lines = [
        *comment(
            "Runs the program. Returns 0, or 1 if a custom call failed.",
            "Arrays are dense, row-major and aligned to their element; 64-byte alignment is faster. Inputs "
            "are only read. No output may overlap an input, another output or the workspace.",
            f"The {overread} bytes after each array must be readable." if overread else "",
            f"`workspace` points to {name.upper()}_WORKSPACE_BYTES(threads) bytes, of any alignment and "
            "content. The function allocates no memory and keeps no pointer. Calls may overlap if each has "
            "its own workspace.",
            threads,
        ),
        f"int {name}_run(",
        *array_parameters(signature),
        "    void *workspace,\n    int threads);",
    ]
    for symbol, target in program.user_symbols.items():
        lines += [
            "",
            f"/* Yours to define: the custom call {comment_text(target)}. Return 0, or the run stops. */",
            f"int {symbol}(const void *const *operands, void *const *results);",
        ]
    return lines


def header(name: str, signature: Signature, implicit: Implicit, program: Standalone) -> bytes:
    flags, notes = [], []
    if program.lapack_symbols:
        flags += ["-llapack", "-lblas"]
        notes.append(f"It calls LAPACK and BLAS with 32-bit integers: {', '.join(program.lapack_symbols)}.")
    if program.has_threads:
        flags += ["-lm", "-lpthread"]
    if not flags:
        notes.append("It needs only what the C compiler does: memcpy, memset and its runtime.")
    extra, extra_threads = program.bytes_per_extra_thread, "(threads) > 1 ? (threads) - 1 : 0"
    return header_file(
        name,
        signature,
        processor=_processor(program.machine),
        link_flags=" ".join(flags),
        notes=notes,
        definitions=[
            "/* The size of the workspace for a call with this many threads. */",
            f"#define {name.upper()}_WORKSPACE_BYTES(threads) \\",
            f"    ((size_t){program.workspace_bytes} + (size_t){extra} * (size_t)({extra_threads}))",
        ],
        declarations=_declarations(name, signature, program) + implicit_declarations(name, implicit),
    )
