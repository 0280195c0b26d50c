"""The files that commands write."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hlow.compiler.files import replacing
from hlow.errors import HlowError


def check_output(path: str, program: str) -> None:
    """Refuses before the work is done, not after it."""
    if path in ("", "-") or os.path.isdir(path):
        raise HlowError(f"cannot write {path!r}: give the name of a file")
    if not Path(path).parent.is_dir():
        raise HlowError(f"cannot write {path}: there is no directory {Path(path).parent}")
    if os.path.realpath(path) == os.path.realpath(program):
        raise HlowError(f"cannot write {path}: it is the program")


@contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file is replaced once the new one is whole. A device or a pipe is kept, and need not seek."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            yield (buffer := io.BytesIO())
            Path(path).write_bytes(buffer.getbuffer())
        else:
            with replacing(os.path.realpath(path)) as file:
                yield file
    except OSError as error:
        raise HlowError(f"cannot write {path}: {error.strerror or error}") from None
