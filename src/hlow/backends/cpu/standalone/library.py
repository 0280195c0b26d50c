"""The files of a C library: the code in the form that was asked for, and its header."""

from __future__ import annotations

import re

from hlow.backends.c.header import array_parameters, comment, header_file
from hlow.backends.c.implicit import implicit_declarations, next_seed, seed_definition, seed_function
from hlow.backends.c.names import comment_text
from hlow.backends.cpu.standalone.program import Standalone
from hlow.backends.interface import Export, Options, Signature, as_called
from hlow.errors import HlowError
from hlow.hlo.ir import Implicit, Module
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, POINTER, Function
from hlow.passes.plain import from_plain
from hlow.target.machine import Machine
from hlow.toolchain import linking

_MOST_WASM_ARRAYS = 998  # Engines take 1,000 parameters.
_X86_EXTENSIONS = re.compile(r"sse4\.2|avx.*|fma|f16c|bmi2|gfni")


def _entry(program: Standalone, signature: Signature, implicit: Implicit, name: str) -> Function:
    count = len(signature.parameters)
    b = Builder(program.unit, "entry", [POINTER] * (count + len(signature.results) + 1) + [I32], I32)
    *arrays, workspace, threads = b.parameters
    arguments, results = arrays[:count], arrays[count:]
    if implicit.takes_seed:
        arguments.append(next_seed(b))
    if implicit.complaints:
        results.append(b.local(I32))
    status = program.run(b, arguments, results, workspace, threads)
    if implicit.complaints:
        status = b.select(status.eq(0), b.load(I32, results[-1]), status)
    b.return_(status)
    return b.function.named(f"{name}_run")


def _workspace_size(program: Standalone, name: str) -> Function:
    """For JavaScript, which cannot read the header."""
    b = Builder(program.unit, "size", [], I32)
    b.return_(program.workspace_bytes)
    return b.function.named(f"{name}_workspace_bytes")


def _check(machine: Machine, signature: Signature, suffix: str) -> None:
    is_wasm = machine.triple.startswith("wasm")
    if suffix == ".wasm" and not is_wasm:
        raise HlowError("a .wasm file needs the target wasm32")
    if suffix == ".so" and is_wasm:
        raise HlowError("the target wasm32 writes .wasm, .o or .a, not .so")
    if is_wasm and len(signature.parameters) + len(signature.results) > _MOST_WASM_ARRAYS:
        raise HlowError(f"a WebAssembly function takes at most {_MOST_WASM_ARRAYS} arrays: bake some in")
    if suffix in (".so", ".wasm"):
        linking.linker(machine, suffix)


def library_files(module: Module, machine: Machine, options: Options, request: Export) -> dict[str, bytes]:
    name, suffix, implicit = request.name, request.suffix, module.implicit
    signature = as_called(Signature.of(module), implicit)
    _check(machine, signature, suffix)
    program = Standalone(from_plain(module), machine, options, request.freestanding)
    entries = [_entry(program, signature, implicit, name)]
    if implicit.takes_seed:
        entries.append(seed_function(program.unit, name))
    if suffix == ".wasm":
        if program.lapack_symbols:
            raise HlowError(
                f"this program calls LAPACK ({', '.join(program.lapack_symbols)}), which a .wasm file cannot "
                "hold: write a .o file, and link it with a LAPACK for WebAssembly"
            )
        entries.append(_workspace_size(program, name))
    code = program.object_file(entries, seed_definition(name) if implicit.takes_seed else None)
    code = linking.library(machine, code, [entry.name for entry in entries], suffix)
    return {suffix: code, ".h": _header(name, signature, implicit, program)}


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


def _header(name: str, signature: Signature, implicit: Implicit, program: Standalone) -> bytes:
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
