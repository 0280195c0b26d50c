"""Object files into an archive, a shared library, a WebAssembly module or an executable."""

from __future__ import annotations

import os
import shutil
import struct
import sys
from collections.abc import Iterable, Sequence

from hlow.errors import HlowError
from hlow.target import cpu
from hlow.target.machine import Machine
from hlow.toolchain import builtins, tools
from hlow.toolchain.tools import Piece

_NEWEST_LLD, _OLDEST_LLD = 26, 14
_WASM_STACK_BYTES = 1 << 20
_ARCHIVE_MAGIC = b"!<arch>\n"
_MOST_MEMBER_BYTES = 10**10 - 1  # Its head has ten digits for that.
_MACH_O_MAGIC = b"\xcf\xfa\xed\xfe"


def is_small(machine: Machine) -> bool:
    """Whether it has 32-bit addresses. Such a target has one thread, and no C library is assumed."""
    return machine.triple.startswith(("hexagon", "wasm32"))


def lld_name(machine: Machine) -> str:
    return "wasm-ld" if machine.triple.startswith("wasm") else "ld.lld"


def find_lld(machine: Machine) -> str | None:
    """Debian adds the version to the name."""
    endings = ["", *(f"-{version}" for version in range(_NEWEST_LLD, _OLDEST_LLD - 1, -1))]
    return next(filter(None, (shutil.which(lld_name(machine) + ending) for ending in endings)), None)


def linker(machine: Machine, suffix: str) -> str:
    """The program that makes a file of this kind: the C compiler for this host's libraries, or else LLD."""
    is_native = suffix == ".so" and machine.triple == cpu.host().triple
    if found := is_native and shutil.which("cc") or find_lld(machine):
        return found
    wanted = f"cc (a C compiler) or {lld_name(machine)}" if is_native else lld_name(machine)
    raise HlowError(f"a {suffix} file needs the linker {wanted}, which is not on PATH: install lld")


def library(machine: Machine, code: Sequence[Piece], entries: Sequence[str], suffix: str) -> Iterable[Piece]:
    """An object file in the form that the suffix names."""
    match suffix:
        case ".a":
            return _archive(code, entries)
        case ".so":
            return _shared_library(machine, code, entries)
        case ".wasm":
            return executable(machine, code, entries)
    return code


def _shared_library(machine: Machine, code: Sequence[Piece], entries: Sequence[str]) -> Iterable[Piece]:
    """It is never unloaded, because the pool's workers stay in its code."""
    program = linker(machine, ".so")
    options = ["-znodelete", "--version-script=exports"]
    if os.path.basename(program) == "cc":
        is_apple = sys.platform == "darwin"
        options = ["-Wl," + ",".join(["-undefined,dynamic_lookup"] if is_apple else options), "-lpthread"]
    objects = _with_builtins(machine, code) if is_small(machine) else {"model.o": code}
    exports = f"{{ global: {'; '.join(entries)}; hlow_pool_*; local: *; }};"
    return tools.converted(
        program, [*objects, "-shared", *options], objects | {"exports": [exports.encode()]}
    )


def executable(machine: Machine, code: Sequence[Piece], entries: Sequence[str]) -> Iterable[Piece]:
    """A WebAssembly module that exports the entries, or a static program that starts at the first."""
    if machine.triple.startswith("wasm"):
        program = linker(machine, ".wasm")
        options = ["--no-entry", "--stack-first", "-z", f"stack-size={_WASM_STACK_BYTES}"]
        options += [f"--export={name}" for name in (*entries, "__heap_base")]
    else:
        program = linker(machine, "static")
        options = ["-static", f"--entry={entries[0]}"]
    objects = _with_builtins(machine, code)
    return tools.converted(program, [*objects, "--threads=1", *options], objects)


def _with_builtins(machine: Machine, code: Sequence[Piece]) -> dict[str, Sequence[Piece]]:
    return {"model.o": code, "builtins.o": [builtins.object_file(machine)]}


def _archive(code: Sequence[Piece], entries: Sequence[str]) -> list[Piece]:
    """One member, after the index of symbols that linkers look in. The index holds the member's offset."""
    if code[0][: len(_MACH_O_MAGIC)] == _MACH_O_MAGIC:
        index, member = _darwin_index, _darwin_member("model.o", code)
    else:
        index, member = _gnu_index, _member("model.o/", code)
    offset = len(_ARCHIVE_MAGIC) + _length(index(entries, 0))
    return [_ARCHIVE_MAGIC, *index(entries, offset), *member]


def _length(content: Sequence[Piece]) -> int:
    return sum(map(len, content))


def _member(name: str, content: Sequence[Piece]) -> list[Piece]:
    if (length := _length(content)) > _MOST_MEMBER_BYTES:
        raise HlowError(f"a .a file holds at most {_MOST_MEMBER_BYTES:,} bytes: write a .o or .so file")
    head = f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{length:<10}`\n"
    return [head.encode(), *content, b"\n" * (length % 2)]


def _gnu_index(entries: Sequence[str], offset: int) -> list[Piece]:
    offsets = struct.pack(f">{1 + len(entries)}I", len(entries), *[offset] * len(entries))
    return _member("/", [offsets, "".join(f"{name}\0" for name in entries).encode()])


def _darwin_member(name: str, content: Sequence[Piece]) -> list[Piece]:
    """The name follows the 60-byte head. Apple's linker wants each member's content on a multiple of 8."""
    return _member("#1/12", [name.encode().ljust(12, b"\0"), *content, bytes(-_length(content) % 8)])


def _darwin_index(entries: Sequence[str], offset: int) -> list[Piece]:
    """BSD's ranlib table: the places of each name and of its member. Mach-O puts `_` before a C name."""
    table, names = b"", b""
    for name in entries:
        table += struct.pack("<2I", len(names), offset)
        names += f"_{name}\0".encode()
    names += bytes(-len(names) % 8)
    return _darwin_member("__.SYMDEF", [struct.pack("<I", len(x)) + x for x in (table, names)])
