"""Gives a section of an ELF object file new content, which goes at the end and so need never be in memory."""

from __future__ import annotations

import struct
from typing import NamedTuple

from hlow.target.machine import Machine

X86_64_LARGE = 0x10000000  # a section's flag: the linker keeps it from between code and ordinary data


class _Layout(NamedTuple):
    word: str  # an address, for `struct`
    table: int  # where the file's header says where the sections' headers are
    counts: int  # and where it gives their size and number


_LAYOUTS = {1: _Layout("I", 0x20, 0x2E), 2: _Layout("Q", 0x28, 0x3A)}  # by the file's class
_CLASS, _BYTE_ORDER = 4, 5  # bytes of the file's header
_KIND = 4  # in a section's header, where its flags, its address, its offset and its size follow
_PROGRAM_DATA = 1  # the kind


def is_used_by(machine: Machine) -> bool:
    return not any(word in machine.triple for word in ("wasm", "apple", "darwin", "windows"))


def move_section(code: bytearray, old_offset: int, offset: int, nbytes: int, flags: int = 0) -> None:
    """The section that starts at `old_offset` of the file is now at `offset`, and has these flags too."""
    layout, order = _LAYOUTS[code[_CLASS]], "<" if code[_BYTE_ORDER] == 1 else ">"
    (table,) = struct.unpack_from(order + layout.word, code, layout.table)
    step, count = struct.unpack_from(order + "2H", code, layout.counts)
    fields = struct.Struct(order + "I" + 4 * layout.word)
    for place in range(table + _KIND, table + count * step, step):
        kind, old_flags, address, start, size = fields.unpack_from(code, place)
        if kind == _PROGRAM_DATA and start == old_offset and size:
            return fields.pack_into(code, place, kind, old_flags | flags, address, offset, nbytes)
    raise AssertionError(f"no section starts at {old_offset}")
