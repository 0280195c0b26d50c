"""What a back end makes, and its file: a version, a checksum, JSON, then blobs that start on cache lines."""

from __future__ import annotations

import io
import json
import os
import struct
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hlow.errors import HlowError

Array = np.ndarray[Any, Any]

VERSION = 1
MAGIC = b"\x89HLOW\r\n\x1a"
_PREFIX = struct.Struct("<8sIIQ")  # magic, version, CRC-32 of all that follows the checksum, header length
_CHECKED_FROM = 16
_ALIGNMENT = 64


class Artifact(NamedTuple):
    """A compiled program as plain data."""

    header: dict[str, Any]  # what JSON can hold
    blobs: Sequence[Array]  # of bytes: see `as_blob`


def as_blob(data: bytes | Array) -> Array:
    if isinstance(data, bytes):
        return np.frombuffer(data, np.uint8)
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def write(file: BinaryIO, artifact: Artifact) -> None:
    text = json.dumps([artifact.header, [blob.size for blob in artifact.blobs]]).encode()
    parts: list[Any] = [text]
    end = _PREFIX.size + len(text)
    for blob in artifact.blobs:
        parts += [bytes(-end % _ALIGNMENT), blob.data]
        end += -end % _ALIGNMENT + blob.size
    checksum = zlib.crc32(_PREFIX.pack(MAGIC, VERSION, 0, len(text))[_CHECKED_FROM:])
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    file.writelines([_PREFIX.pack(MAGIC, VERSION, checksum, len(text)), *parts])


def read(file: io.BufferedReader) -> Artifact:
    path, size = file.name, os.fstat(file.fileno()).st_size
    owner = np.empty(size + _ALIGNMENT, np.uint8)
    data = owner[-owner.ctypes.data % _ALIGNMENT :][:size]
    data = data[: file.readinto(data.data)]
    if data.size < _PREFIX.size or data[: len(MAGIC)].tobytes() != MAGIC:
        raise HlowError(f"{path} is not a file that hlow wrote")
    _, version, checksum, length = _PREFIX.unpack_from(data.data)
    if version != VERSION:
        raise HlowError(f"{path} has format version {version}, and this hlow reads version {VERSION}")
    if zlib.crc32(data[_CHECKED_FROM:].data) != checksum:
        raise HlowError(f"{path} is damaged: its checksum is wrong")
    end = _PREFIX.size + length
    header, sizes = json.loads(data[_PREFIX.size : end].tobytes())
    blobs = []
    for size in sizes:
        end += -end % _ALIGNMENT + size
        blobs.append(data[end - size : end])
    return Artifact(header, blobs)
