"""Object files into an archive, a shared library, a WebAssembly module or an executable."""

from __future__ import annotations

import os
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hlow.errors import HlowError
from hlow.target import cpu
from hlow.target.machine import Machine

_NEWEST_LLD, _OLDEST_LLD = 26, 14
_WASM_STACK_BYTES = 1 << 20
_ARCHIVE_MAGIC = b"!<arch>\n"
_MACH_O_MAGIC = b"\xcf\xfa\xed\xfe"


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


def _link(program: str, options: Sequence[str], objects: Sequence[bytes], script: str = "") -> bytes:
    with tempfile.TemporaryDirectory(prefix="hlow-") as folder:
        names = [f"{n}.o" for n in range(len(objects))]
        for name, content in zip([*names, "exports"], [*objects, script.encode()]):
            Path(folder, name).write_bytes(content)
        done = subprocess.run(
            [os.path.abspath(program), "-o", "linked", *names, *options],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            cause = " ".join(done.stderr.decode(errors="replace").split())[:400]
            raise HlowError(f"{program} failed with status {done.returncode}: {cause}")
        return Path(folder, "linked").read_bytes()


def shared_library(machine: Machine, objects: Sequence[bytes], *entries: str) -> bytes:
    """It is never unloaded, because the pool's workers stay in its code."""
    program = linker(machine, ".so")
    options = ["-znodelete", "--version-script=exports"]
    if os.path.basename(program) == "cc":
        is_apple = sys.platform == "darwin"
        options = ["-Wl," + ",".join(["-undefined,dynamic_lookup"] if is_apple else options), "-lpthread"]
    return _link(
        program,
        ["-shared", *options],
        objects,
        f"{{ global: {'; '.join(entries)}; hlow_pool_*; local: *; }};",
    )


def executable(machine: Machine, objects: Sequence[bytes], entries: Sequence[str]) -> bytes:
    """A WebAssembly module that exports the entries, or a static program that starts at the first."""
    if not machine.triple.startswith("wasm"):
        return _link(linker(machine, "static"), ["-static", "--threads=1", f"--entry={entries[0]}"], objects)
    options = ["--no-entry", "--threads=1", "--stack-first", "-z", f"stack-size={_WASM_STACK_BYTES}"]
    exports = [f"--export={name}" for name in (*entries, "__heap_base")]
    return _link(linker(machine, ".wasm"), [*options, *exports], objects)


def archive(code: bytes, *entries: str) -> bytes:
    """One member, after the index of symbols that linkers look in. The index holds the member's offset."""
    if code.startswith(_MACH_O_MAGIC):
        index, member = _darwin_index, _darwin_member("model.o", code)
    else:
        index, member = _gnu_index, _member("model.o/", code)
    offset = len(_ARCHIVE_MAGIC) + len(index(entries, 0))
    return b"".join([_ARCHIVE_MAGIC, index(entries, offset), member])


def _member(name: str, content: bytes) -> bytes:
    head = f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n"
    return b"".join([head.encode(), content, b"\n" * (len(content) % 2)])


def _gnu_index(entries: Sequence[str], offset: int) -> bytes:
    offsets = struct.pack(f">{1 + len(entries)}I", len(entries), *[offset] * len(entries))
    return _member("/", offsets + "".join(f"{name}\0" for name in entries).encode())


def _darwin_member(name: str, content: bytes) -> bytes:
    """The name follows the 60-byte head. Apple's linker wants each member's content on a multiple of 8."""
    return _member("#1/12", b"".join([name.encode().ljust(12, b"\0"), content, bytes(-len(content) % 8)]))


def _darwin_index(entries: Sequence[str], offset: int) -> bytes:
    """BSD's ranlib table: the places of each name and of its member. Mach-O puts `_` before a C name."""
    table, names = b"", b""
    for name in entries:
        table += struct.pack("<2I", len(names), offset)
        names += f"_{name}\0".encode()
    names += bytes(-len(names) % 8)
    return _darwin_member("__.SYMDEF", b"".join(struct.pack("<I", len(x)) + x for x in (table, names)))
