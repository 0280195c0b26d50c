"""Arrays as a .safetensors file in which each starts on a cache line, so that a program reads them mapped.

The file lies beside a library or a .hlow file, or is the end of a .hlow file. The arrays are as the kernels
want them, so their names and shapes mean nothing to other programs.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator

from hlow.backends.artifact import Array, as_blob
from hlow.errors import HlowError
from hlow.hlo.weight_store import ALIGNMENT

WEIGHTS_SUFFIX = ".safetensors"
_HEADER_LENGTH = struct.Struct("<Q")
_OPENING = b'{"__metadata__": {"hlow_stamp": '


class WeightsFile:
    def __init__(self, arrays: Iterable[Array]) -> None:
        self._blobs = list(map(as_blob, arrays))
        self.checksum = 0  # of all that follows the header
        for piece in self._data():
            self.checksum = zlib.crc32(piece, self.checksum)
        # The format allows no gaps, so each tensor is bytes that include their padding.
        tensors, starts, end = {}, [], 0
        for number, blob in enumerate(self._blobs):
            size = blob.size + -blob.size % ALIGNMENT
            tensors[f"weight.{number}"] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
            starts.append(end)
            end += size
        self.stamp = f"{self.checksum:08x}{zlib.crc32(repr(starts).encode()):08x}"
        text = json.dumps({"__metadata__": {"hlow_stamp": self.stamp}, **tensors}).encode()
        text += b" " * (-(_HEADER_LENGTH.size + len(text)) % ALIGNMENT)
        self.header = _HEADER_LENGTH.pack(len(text)) + text
        self.stamp_offset = self.header.index(self.stamp.encode())
        self.offsets = [len(self.header) + start for start in starts]
        self.nbytes = len(self.header) + end

    def pieces(self) -> Iterator[bytes | memoryview]:
        """The file's content, with no copy of any array."""
        yield self.header
        yield from self._data()

    def _data(self) -> Iterator[bytes | memoryview]:
        for blob in self._blobs:
            yield blob.data
            yield bytes(-blob.size % ALIGNMENT)


def check_replaceable(path: str) -> None:
    """The user named only the file beside it, and may have weights of their own under this name."""
    if not os.path.isfile(path):
        return
    try:
        with open(path, "rb") as file:
            start = file.read(_HEADER_LENGTH.size + len(_OPENING))
    except OSError as error:
        raise HlowError(f"cannot read {path}, which would be replaced: {error.strerror}") from None
    if start and not start.endswith(_OPENING):
        raise HlowError(f"cannot write {path}: a file that hlow did not write has that name")
