"""Constant data in an object file. It never passes through LLVM, which would be slow, and is never joined."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from hlow.backends.artifact import Array, as_blob
from hlow.errors import HlowError
from hlow.target.machine import Machine
from hlow.toolchain import elf
from hlow.toolchain.tools import Piece

SYMBOL = "hlow.data"
ALIGNMENT = 64
_MOST_NEAR_BYTES = 2_000_000_000  # Code reaches ordinary data through 32-bit offsets.
_LEAST_FAR_BYTES = 1 << 28  # Less stays ordinary, for the linker scripts that know nothing else.


class Data:
    """`may_be_far` promises that code reaches it only through whole addresses, which lie in other data."""

    def __init__(self, symbol: str = SYMBOL, may_be_far: bool = False) -> None:
        self.symbol, self._may_be_far = symbol, may_be_far
        # LLVM emits this, and the data takes its place.
        self.placeholder = hashlib.sha256(symbol.encode()).digest()
        self._pieces: list[Array] = []
        self.nbytes = 0

    def place(self, content: bytes | Array) -> int:
        """Its offset from the symbol."""
        start, blob = self.nbytes, as_blob(content)
        padding = np.zeros(-blob.size % ALIGNMENT, np.uint8)
        self._pieces += [blob, padding]
        self.nbytes += blob.size + padding.size
        return start

    def joined(self) -> Array:
        return np.concatenate(self._pieces)

    def pieces(self) -> list[Piece]:
        return [piece.data for piece in self._pieces]

    def is_far(self, machine: Machine) -> bool:
        has_large_sections = machine.triple.startswith("x86_64") and elf.is_used_by(machine)
        return self._may_be_far and has_large_sections and self.nbytes >= _LEAST_FAR_BYTES

    def definition(self, machine: Machine) -> str:
        """For LLVM, once everything has been placed. LLVM is told not to trust what it sees there."""
        if self.nbytes > _MOST_NEAR_BYTES and not self.is_far(machine):
            advice = "put them in a safetensors file" if self._may_be_far else "pass some as arguments"
            raise HlowError(
                f"the constants take {self.nbytes:,} bytes, and this library holds at most "
                f"{_MOST_NEAR_BYTES:,}: {advice}"
            )
        start = f"@{self.symbol} = internal externally_initialized constant"
        head, text = f"[{len(self.placeholder)} x i8]", f'c"\\{self.placeholder.hex(chr(92))}"'
        if elf.is_used_by(machine):
            section = f"{'.lrodata' if self.is_far(machine) else '.rodata'}.{self.symbol}"
            return f'{start} {head} {text}, section "{section}", align {ALIGNMENT}'
        rest = f"[{self.nbytes - len(self.placeholder)} x i8]"
        return f"{start} <{{{head}, {rest}}}> <{{{head} {text}, {rest} zeroinitializer}}>, align {ALIGNMENT}"


def filled_in(code: bytes, machine: Machine, blocks: Sequence[Data]) -> list[Piece]:
    """The object file, with each block's content in place of what `definition` had LLVM emit."""
    places = sorted(((code.index(x.placeholder), x) for x in blocks), key=lambda pair: pair[0])
    pieces: list[Piece] = []
    if not elf.is_used_by(machine):
        view, end = memoryview(code), 0
        for start, block in places:
            pieces += [view[end:start], *block.pieces()]
            end = start + block.nbytes
        return [*pieces, view[end:]]
    head = bytearray(code + bytes(-len(code) % ALIGNMENT))
    end = len(head)
    for start, block in places:
        elf.move_section(head, start, end, block.nbytes, elf.X86_64_LARGE * block.is_far(machine))
        pieces += block.pieces()
        end += block.nbytes
    return [bytes(head), *pieces]
