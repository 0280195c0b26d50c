"""Tells a header that is as hlow wrote it, and so may be replaced, from one with the user's work in it."""

from __future__ import annotations

import os
import zlib

from hlow.backends.c.header import OPENING
from hlow.errors import HlowError

_STAMP = b"/* hlow replaces this file only while it is unedited: "


def stamped(header: bytes) -> bytes:
    """The header, with its checksum in a last line."""
    header = _with_unix_line_ends(header).removesuffix(b"\n") + b"\n"
    return header + _STAMP + b"%08x */\n" % zlib.crc32(header)


def check_replaceable(path: str) -> None:
    if not os.path.isfile(path):
        return
    try:
        with open(path, "rb") as file:
            header = _with_unix_line_ends(file.read())
    except OSError as error:
        raise HlowError(f"cannot read {path}, which would be replaced: {error.strerror}") from None
    before_stamp, has_stamp, _ = header.rpartition(_STAMP)
    if has_stamp and header != stamped(before_stamp):
        raise HlowError(f"cannot write {path}: it was edited after hlow wrote it. Move it, or delete it")
    is_hlows = has_stamp or header.startswith(f"/*\n * {OPENING}".encode()) and header.endswith(b"\n#endif\n")
    if header and not is_hlows:
        raise HlowError(f"cannot write {path}: a header that hlow did not write has that name")


def _with_unix_line_ends(header: bytes) -> bytes:
    """A checkout may change them, and that is no edit."""
    return header.replace(b"\r\n", b"\n")
