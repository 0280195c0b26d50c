"""What a back end makes, and its file: a version, a checksum, JSON, then blobs that start on cache lines."""

from __future__ import annotations

import io
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hlow.errors import HlowError
from hlow.hlo import dtypes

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


def place_of(array: Array) -> tuple[int, int]:
    """Equal for two dense arrays over the same memory, for as long as they live."""
    return array.ctypes.data, array.nbytes


def pack(record: object) -> Artifact:
    """Takes dataclasses and named tuples. Each array becomes a blob, and each container [kind, *members]."""
    blobs: dict[int, tuple[int, Array]] = {}  # by identity, so that shared data is stored once
    header = {"record": _encoded(record, blobs)}
    return Artifact(header, [blob for _, blob in blobs.values()])


def _encoded(x: Any, blobs: dict[int, tuple[int, Array]]) -> Any:
    if x is None or isinstance(x, (str, int, float)):
        return x
    if isinstance(x, np.generic):
        return x.item()
    if isinstance(x, (bytes, np.ndarray)):
        number, _ = blobs.setdefault(id(x), (len(blobs), as_blob(x)))
        return ["bytes" if isinstance(x, bytes) else "blob", number]
    if isinstance(x, Artifact):  # Its header is a back end's own, and nothing looks inside a JSON object.
        return ["artifact", {"header": x.header}, _encoded(list(x.blobs), blobs)]
    if isinstance(x, dtypes.DType):
        return ["dtype", x.name]
    if is_dataclass(x):
        members = [getattr(x, field.name) for field in fields(x)]
    else:
        assert isinstance(x, (list, tuple, dict)), f"cannot store a {type(x).__name__}"
        members = list(x.items() if isinstance(x, dict) else x)
    return [type(x).__name__, *(_encoded(member, blobs) for member in members)]


def unpack(artifact: Artifact, classes: Iterable[type]) -> Any:
    """The inverse, given the records' classes. Arrays come back as bytes, which is all that kernels see."""
    makers: dict[str, Callable[..., object]] = {
        "blob": lambda number: artifact.blobs[number],
        "bytes": lambda number: artifact.blobs[number].tobytes(),
        "artifact": lambda wrapped, blobs: Artifact(wrapped["header"], blobs),
        "dtype": lambda name: dtypes.BY_NAME[name],
        "list": lambda *members: list(members),
        "tuple": lambda *members: members,
        "dict": lambda *items: dict(items),
    }
    return _decoded(artifact.header["record"], makers | {each.__name__: each for each in classes})


def _decoded(container: list[Any], makers: dict[str, Callable[..., object]]) -> Any:
    kind, *members = container
    return makers[kind](*[_decoded(x, makers) if isinstance(x, list) else x for x in members])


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
