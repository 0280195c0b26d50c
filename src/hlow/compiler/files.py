"""Writes a file whole or not at all, and lets nobody read it who could not read the one that it replaces."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from hlow.errors import HlowError

_PARTIAL = re.compile(r"[0-9a-f]{32}\.hlow-partial")
_PRIVATE = stat.S_IRUSR | stat.S_IWUSR
_DESCRIPTORS = "/proc/self/fd"
# A writer locks its file just after making it, so an empty one that is younger than this may be in use.
_SECONDS_TO_LOCK = 60


def is_same_file(first: str | int, second: str | int) -> bool:
    """Whether two paths or descriptors reach one regular file, by any kind of link."""
    try:
        return os.path.isfile(first) and os.path.samefile(first, second)
    except (OSError, ValueError):
        return False


@contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """`replacing`, for a file that the user named. A symbolic link stays, and leads to the new file."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise HlowError(f"cannot write {path}: it is not a regular file")
    try:
        real = os.path.realpath(path)
        remove_abandoned(os.path.dirname(real))
        with replacing(real) as file:
            yield file
    except (OSError, ValueError) as error:
        raise HlowError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def replacing(path: str, is_private: bool = False) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block ends well."""
    folder = os.path.dirname(path) or os.curdir
    partial = os.path.join(folder, f"{os.urandom(16).hex()}.hlow-partial")
    inherits_access = os.path.exists(path) and not is_private
    mode = _PRIVATE if is_private or inherits_access else 0o666
    nameless = _open_nameless(folder, mode)
    descriptor = (
        os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode) if nameless is None else nameless
    )
    try:
        with suppress(OSError):  # Where nothing can be locked, nothing is taken for abandoned either.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Closing a copy reports a failed write while there is time, and keeps the lock.
        with open(os.dup(descriptor), "wb") as file:
            yield file
        if nameless is not None:
            # Without a `dir_fd`, which this absolute path ignores, Python would link the symbolic link.
            os.link(f"{_DESCRIPTORS}/{descriptor}", partial, src_dir_fd=descriptor)
        if inherits_access:
            _copy_access(path, partial)
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            os.unlink(partial)
        os.close(descriptor)


def _open_nameless(folder: str, mode: int) -> int | None:
    """A file that vanishes if the process is killed. Only Linux has them, and not on every file system."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def remove_abandoned(folder: str) -> None:
    """Removes the partial files of killed writers. A living writer holds a lock on its own."""
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(folder)
    for name in filter(_PARTIAL.fullmatch, names):
        path = os.path.join(folder, name)
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
            status = os.fstat(file.fileno())
            if status.st_size or time.time() - status.st_mtime > _SECONDS_TO_LOCK:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(path)


def _copy_access(old: str, new: str) -> None:
    """The owner, group, mode and access list. What the system does not allow leaves the file more private."""
    with suppress(OSError):
        before, written = os.stat(old), os.stat(new)
        for owner, group in (-1, before.st_gid), (before.st_uid, -1):
            with suppress(OSError):
                os.chown(new, owner, group)
        if os.stat(new).st_gid == before.st_gid:
            shutil.copystat(old, new)
            os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))
        else:  # The new group's members were others, and get no more than those had.
            for_others = before.st_mode & stat.S_IRWXO
            os.chmod(new, before.st_mode & stat.S_IRWXU | for_others << 3 | for_others)
