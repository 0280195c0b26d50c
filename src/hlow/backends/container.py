"""An artifact's file: a version, a checksum, JSON, blobs that start on cache lines, and then the weights.

The checksum covers all but the weights, which are a `WeightsFile` with a checksum of its own. Large weights
are mapped, and checked whenever they are used. Version 1 had no weights, and no `_END`. Version 2
gave a whole byte to each element of 2 or 4 bits.
"""

from __future__ import annotations

import io
import json
import mmap
import os
import struct
import zlib
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hlow.backends.artifact import Array, Artifact, as_blob
from hlow.backends.weights_file import WEIGHTS_SUFFIX, WeightsFile
from hlow.errors import HlowError
from hlow.finalisers import Finalised
from hlow.hlo import dtypes
from hlow.hlo.sub_byte import is_sub_byte, stored_bytes
from hlow.hlo.weight_store import ALIGNMENT, Lease, Store, aligned_bytes, as_data, stored_copy

VERSION = 3
MAGIC = b"\x89HLOW\r\n\x1a"
MAPPED_FROM_BYTES = 1 << 24  # Fewer weights are read and checked within some ten milliseconds.
_PREFIX = struct.Struct("<8sIIQ")  # magic, version, CRC-32 of what follows the checksum, length of the JSON
_END = struct.Struct("<Q")  # of the blobs, and of what the checksum covers
_CHECKED_FROM = 16


class Beside(NamedTuple):
    """A file for the weights, in the same folder."""

    name: str
    file: BinaryIO


def _seed(version: int) -> int:
    """Of the checksum, so that a damaged version cannot pass for an older one with another layout."""
    return version if version >= 3 else 0


def write(file: BinaryIO, artifact: Artifact, beside: Beside | None = None) -> None:
    """A blob is a weight if a `Store` laid it out. Each is written once, however many blobs it is."""
    leases: dict[Lease, int] = {}  # the number of each
    entries: list[int | dict[str, int]] = []  # for each blob, its size or its number among the weights
    blobs = []
    for blob in artifact.blobs:
        if lease := Lease.behind(blob):
            number = leases.setdefault(lease, len(leases))
            entries.append({"weight": number})
        else:
            entries.append(blob.size)
            blobs.append(blob)
    weights, table = None, None
    if leases or beside:
        for check in {lease.store.check for lease in leases if lease.store.check}:
            check()
        weights = WeightsFile(lease.data for lease in leases)
        table = _table(weights, list(leases), beside)
    text = json.dumps([artifact.header, entries, table]).encode()
    parts: list[Any] = [text]
    end = _PREFIX.size + _END.size + len(text)
    for blob in [*blobs, as_blob(b"")]:
        parts += [bytes(-end % ALIGNMENT), blob.data]
        end += -end % ALIGNMENT + blob.size
    parts.insert(0, _END.pack(end))
    checksum = zlib.crc32(_PREFIX.pack(MAGIC, VERSION, 0, len(text))[_CHECKED_FROM:], _seed(VERSION))
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    file.writelines([_PREFIX.pack(MAGIC, VERSION, checksum, len(text)), *parts])
    if weights:
        (beside.file if beside else file).writelines(weights.pieces())


def _table(weights: WeightsFile, leases: list[Lease], beside: Beside | None) -> dict[str, Any]:
    return {
        "file": beside.name if beside else None,
        "nbytes": weights.nbytes,
        "header": [len(weights.header), zlib.crc32(weights.header)],
        "checksum": weights.checksum,
        "arrays": [
            [lease.store.dtype.name, lease.store.size, lease.order, offset]
            for lease, offset in zip(leases, weights.offsets)
        ],
    }


class _Front(NamedTuple):
    """All that the file's own checksum covers."""

    header: dict[str, Any]
    entries: list[Any]  # as in `write`
    table: dict[str, Any] | None  # of the weights
    data: Array
    blobs_start: int
    version: int


def _size(file: io.BufferedReader) -> int:
    return file.seek(0, os.SEEK_END)


def _read_front(file: io.BufferedReader) -> _Front:
    path, size = file.name, _size(file)
    file.seek(0)
    start = file.read(min(size, _PREFIX.size + _END.size))
    if len(start) < _PREFIX.size or not start.startswith(MAGIC):
        raise HlowError(f"{path} is not a file that hlow wrote")
    _, version, checksum, length = _PREFIX.unpack_from(start)
    if not 1 <= version <= VERSION:
        raise HlowError(f"{path} has format version {version}, and this hlow reads up to version {VERSION}")
    if version == 1:
        text_start, end = _PREFIX.size, size
    else:
        text_start, end = _PREFIX.size + _END.size, int.from_bytes(start[_PREFIX.size :], "little")
    data = _read_bytes(file, 0, min(end, size))
    if data.size < max(end, len(start)) or zlib.crc32(data[_CHECKED_FROM:].data, _seed(version)) != checksum:
        raise _damaged(path)
    header, entries, *table = json.loads(data[text_start : text_start + length].tobytes())
    return _Front(header, entries, table[0] if table else None, data, text_start + length, version)


def read(file: io.BufferedReader, may_map: bool = False) -> Artifact:
    """With `may_map`, whoever uses a weight must first call its store's `check`."""
    header, entries, table, data, position, version = _read_front(file)
    weights = []
    if table and not table["file"]:
        weights = _read_weights(file, data.size, table, version, may_map)
    elif _size(file) != data.size:
        raise _damaged(file.name)
    elif table:
        with open(_find_beside(file.name, table), "rb") as beside:
            weights = _read_weights(beside, 0, table, version, may_map)
    blobs = []
    for entry in entries:
        if isinstance(entry, dict):
            blobs.append(weights[entry["weight"]])
        else:
            start = position + -position % ALIGNMENT
            position = start + entry
            blobs.append(data[start:position])
    return Artifact(header, blobs)


def from_bytes(data: bytes, name: str) -> Artifact:
    """Errors call the data by `name`."""
    stream = io.BytesIO(data)
    stream.name = name
    return read(io.BufferedReader(stream))


def weights_path(file: io.BufferedReader) -> str | None:
    """If its weights lie in another file."""
    table = _read_front(file).table
    return _find_beside(file.name, table) if table and table["file"] else None


def _damaged(path: str) -> HlowError:
    return HlowError(f"{path} is damaged: its checksum is wrong")


def _read_bytes(file: io.BufferedReader, start: int, count: int) -> Array:
    data = aligned_bytes(count)
    file.seek(start)
    return data[: file.readinto(data.data)]


def _find_beside(owner: str, table: dict[str, Any]) -> str:
    """The two files may have been renamed together, and the owner may be reached through a link."""
    name, real = os.path.basename(table["file"]), os.path.realpath(owner)
    paths = [os.path.join(os.path.dirname(each), name) for each in (owner, real)]
    paths += [each + WEIGHTS_SUFFIX for each in (owner, real)]
    problems = []
    for path in paths:
        try:
            with open(path, "rb") as file:
                if _has_header(file, 0, table):
                    return path
            problems.append(f"{path} is damaged, or does not hold the weights that were saved with {owner}")
        except OSError as error:
            problems.append(f"cannot read {path}, which holds the weights of {owner}: {error.strerror}")
    raise HlowError(problems[0])


def _has_header(file: io.BufferedReader, start: int, table: dict[str, Any]) -> bool:
    length, checksum = table["header"]
    return bool(zlib.crc32(_read_bytes(file, start, length).data) == checksum)


def _read_weights(
    file: io.BufferedReader, start: int, table: dict[str, Any], version: int, may_map: bool
) -> list[Array]:
    nbytes = table["nbytes"]
    if _size(file) != start + nbytes or not _has_header(file, start, table):
        raise _damaged(file.name)
    is_mapped = may_map and nbytes >= MAPPED_FROM_BYTES
    header_bytes, check = table["header"][0], None
    if is_mapped:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8, offset=start)
        check = _MappedCheck(file, data[header_bytes:], table["checksum"])
    else:
        data = _read_bytes(file, start, nbytes)
        data.flags.writeable = False
        if zlib.crc32(data[header_bytes:].data) != table["checksum"]:
            raise _damaged(file.name)
    blobs = []
    for type_name, size, loops, offset in table["arrays"]:
        dtype, order = dtypes.BY_NAME[type_name], tuple(map(tuple, loops))
        if version == 2 and is_sub_byte(dtype):
            array = stored_copy(data[offset : offset + size], dtype)
        else:
            array = as_data(data[offset : offset + stored_bytes(dtype, size)], dtype)
        # To look for an equal store would be to read the weights.
        store = Store(array, dtype, order, check) if is_mapped else Store.holding(array, dtype, order)
        blobs.append(as_blob(store.unchecked(order)))
    return blobs


class _MappedCheck(Finalised):
    """Raises unless mapped data is as it was saved. It reads it once, and again only if the file changes.

    A mapping shows what is later written into its file, and reading beyond a new end kills the process.
    """

    def __init__(self, file: io.BufferedReader, data: Array, checksum: int) -> None:
        self._path, self._data, self._checksum = file.name, data, checksum
        self._descriptor = os.dup(file.fileno())
        self.on_drop = partial(os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size
        self._times_when_whole: tuple[int, int] | None = None

    def __call__(self) -> None:
        status = os.fstat(self._descriptor)
        times = status.st_mtime_ns, status.st_ctime_ns
        if status.st_size == self._size and times == self._times_when_whole:
            return
        if status.st_size != self._size or zlib.crc32(self._data.data) != self._checksum:
            raise HlowError(
                f"{self._path} is damaged, or was overwritten after it was loaded: its checksum is wrong"
            )
        self._times_when_whole = times
