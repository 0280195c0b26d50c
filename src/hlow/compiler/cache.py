"""The disk cache. It only saves time: whatever goes wrong here, the caller builds afresh."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import stat
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress

import llvmlite
import ml_dtypes
import numpy as np

from hlow.backends import container
from hlow.backends.artifact import Artifact
from hlow.backends.interface import Store
from hlow.compiler.files import remove_abandoned, replacing
from hlow.errors import HlowError

LIMIT_BYTES = 1 << 30
_BLOCK_BYTES = 4096  # the least that a file takes on disk
_ENTRY = re.compile(r"[0-9a-f]{64}\.hlow-cache")


def directory() -> str | None:
    chosen = os.environ.get("HLOW_CACHE_DIR")
    if chosen is not None:
        return os.path.expanduser(chosen) or None
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return os.path.join(base, "hlow") if os.path.isabs(base) else None


@functools.cache
def source_digest(package: str) -> str:
    """Stands for a package's version, and also tells apart two checkouts of one version."""
    module, digest = sys.modules[package], hashlib.sha256()
    paths = [] if hasattr(module, "__path__") else [getattr(module, "__file__", None) or os.devnull]
    for root in getattr(module, "__path__", ()):
        for folder, folders, names in os.walk(root):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            paths += [os.path.join(folder, name) for name in sorted(names)]
    for path in filter(os.path.isfile, paths):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            digest.update(os.fsencode(os.path.basename(path)) + file.read())
    return digest.hexdigest()


def _installation() -> bytes:
    versions = (sys.version, llvmlite.__version__, np.__version__, ml_dtypes.__version__)
    return repr((versions, source_digest("hlow"))).encode()


def _key(options: object, content: str | bytes) -> str:
    digest = hashlib.sha256(_installation() + repr(options).encode())
    digest.update(content.encode(errors="surrogatepass") if isinstance(content, str) else content)
    return digest.hexdigest()


def fetch(options: object, content: str | bytes, build: Callable[[], Artifact]) -> Artifact:
    """What `build` gives, or gave before. The `repr` of `options` is part of the key."""
    if (path := _entry_path(options, content)) is None:
        return build()
    if found := _read(path):
        return found
    _write(path, built := build())
    return built


class DiskStore(Store):
    def find(self, key: str) -> Artifact | None:
        path = _entry_path("store", key)
        return None if path is None else _read(path)

    def keep(self, key: str, artifact: Artifact) -> None:
        if path := _entry_path("store", key):
            _write(path, artifact)


def _entry_path(options: object, content: str | bytes) -> str | None:
    if (folder := directory()) is None or not _is_usable(folder):
        return None
    return os.path.join(folder, f"{_key(options, content)}.hlow-cache")


def _key_at(path: str) -> str:
    return os.path.basename(path).removesuffix(".hlow-cache")


def _write(path: str, artifact: Artifact) -> None:
    if sum(blob.size for blob in artifact.blobs) <= LIMIT_BYTES // 2:
        with suppress(OSError):
            with replacing(path, is_private=True) as file:
                header = {"key": _key_at(path), "header": artifact.header}
                container.write(file, Artifact(header, artifact.blobs))
            if _is_time_to_trim(path):
                _trim(os.path.dirname(path))


def _others_can_write(status: os.stat_result) -> bool:
    return status.st_uid not in (os.geteuid(), 0) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _is_usable(folder: str) -> bool:
    """Entries hold machine code, so whoever can write one can act as this user."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        is_shared = _others_can_write(os.stat(folder))
    except OSError:
        return False
    if is_shared:
        warnings.warn(
            f"the disk cache is off, because others can write to {folder}. "
            "Set HLOW_CACHE_DIR to a folder of your own, with mode 700",
            stacklevel=1,
        )
    return not is_shared


def _read(path: str) -> Artifact | None:
    """An entry holds its key, since a checksum cannot tell that a whole file is under the wrong name."""
    try:
        with open(path, "rb") as file:
            # The folder may have been open to others earlier, or be swapped from a folder above it.
            if _others_can_write(os.fstat(file.fileno())):
                return None
            header, blobs = container.read(file)
    except (OSError, HlowError):
        return None
    with suppress(OSError):
        os.utime(path)
    return Artifact(header["header"], blobs) if header.get("key") == _key_at(path) else None


def _is_time_to_trim(path: str) -> bool:
    """Listing a full cache takes longer than a small compile, so a write does it by lot, drawn from its key.

    That comes to once for each 256th of the limit, however many processes do the writing.
    """
    return int(_key_at(path), 16) % (LIMIT_BYTES // 256 + 1) < max(os.path.getsize(path), _BLOCK_BYTES)


def _trim(folder: str) -> None:
    """Drops the entries that were used longest ago, and with them what a killed writer left."""
    remove_abandoned(folder)
    files = []
    for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
        with suppress(OSError):
            status = os.stat(os.path.join(folder, name))
            files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
    total = 0
    for _, size, name in sorted(files, reverse=True):
        total += size
        if total > LIMIT_BYTES:
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))
