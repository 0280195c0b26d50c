"""The files that commands write."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hlow.compiler import files
from hlow.errors import HlowError

_STANDARD_INPUT = 0


def check_output(path: str, program: str, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Refuses before the work is done, not after it."""
    from hlow.compiler import saved

    if path in ("", "-") or os.path.isdir(path):
        raise HlowError(f"cannot write {path!r}: give the name of a file")
    if not Path(path).parent.is_dir():
        raise HlowError(f"cannot write {path}: there is no directory {Path(path).parent}")
    if files.is_same_file(path, _STANDARD_INPUT if program == "-" else program):
        raise HlowError(f"cannot write {path}: it is the program")
    if os.path.isfile(path) and (weights := saved.weights_of(program)) and files.is_same_file(path, weights):
        raise HlowError(f"cannot write {path}: it holds the program's weights")
    if any(files.is_same_file(path, os.fspath(each)) for each in inputs):
        raise HlowError(f"cannot write {path}: it is an input")


@contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file is replaced once the new one is whole. A device or a pipe is kept, and need not seek."""
    if os.path.isfile(path) or not os.path.exists(path):
        with files.writing(path) as file:
            yield file
        return
    yield (buffer := io.BytesIO())
    try:
        Path(path).write_bytes(buffer.getbuffer())
    except OSError as error:
        raise HlowError(f"cannot write {path}: {error.strerror or error}") from None
