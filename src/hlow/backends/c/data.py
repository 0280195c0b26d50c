"""Constant data in an object file. It never passes through LLVM, which would be slow."""

from __future__ import annotations

import hashlib

import numpy as np

from hlow.backends.artifact import Array, as_blob
from hlow.errors import HlowError

SYMBOL = "hlow.data"
ALIGNMENT = 64
_MAX_BYTES = 2_000_000_000  # Code reaches its data through 32-bit offsets.
# LLVM emits this and then zeros. The data takes their place, whatever the format of the object file.
_PLACEHOLDER = hashlib.sha256(SYMBOL.encode()).digest()


class Data:
    def __init__(self) -> None:
        self._pieces: list[Array] = []
        self.nbytes = 0

    def place(self, content: bytes | Array) -> int:
        """Its offset from `SYMBOL`."""
        start, blob = self.nbytes, as_blob(content)
        padding = np.zeros(-blob.size % ALIGNMENT, np.uint8)
        self._pieces += [blob, padding]
        self.nbytes += blob.size + padding.size
        return start

    def joined(self) -> Array:
        return np.concatenate(self._pieces)

    def definition(self) -> str:
        """For LLVM, once everything has been placed."""
        if self.nbytes > _MAX_BYTES:
            raise HlowError(
                f"the constants take {self.nbytes:,} bytes, and a library holds at most "
                f"{_MAX_BYTES:,}: pass some as arguments"
            )
        head, rest = f"[{len(_PLACEHOLDER)} x i8]", f"[{self.nbytes - len(_PLACEHOLDER)} x i8]"
        return (
            f"@{SYMBOL} = internal constant <{{{head}, {rest}}}> "
            f'<{{{head} c"\\{_PLACEHOLDER.hex(chr(92))}", {rest} zeroinitializer}}>, align {ALIGNMENT}'
        )

    def filled_in(self, code: bytes) -> bytes:
        start, view = code.index(_PLACEHOLDER), memoryview(code)
        return b"".join([view[:start], *(x.data for x in self._pieces), view[start + self.nbytes :]])
