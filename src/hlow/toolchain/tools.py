"""Runs the programs that make code outside this process: LLVM as a worker, linkers and vendors' tools."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hlow.errors import HlowError
from hlow.target.gpu import Gpu
from hlow.toolchain import nvptx
from hlow.toolchain.llvm_driver import LlvmRequest, Output, Passes, Processor
from hlow.toolchain.workers import cause_in, in_worker

Piece = bytes | memoryview  # of a file, which may be too large to hold twice

_PIECE_BYTES = 1 << 22


def _run(title: str, command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[bytes]:
    try:
        done = subprocess.run(command, capture_output=True, check=False, **options)
    except OSError as error:
        raise HlowError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        cause = cause_in(done.stderr.decode(errors="replace")) or f"status {done.returncode}"
        raise HlowError(f"{title}: {cause}")
    return done


def for_gpu(gpu: Gpu, text: str, output: Output, libraries: Iterable[object] = ()) -> bytes:
    """Always in a worker, since a user's bitcode may hold anything. Text is linked, but not optimised."""
    processor = Processor(gpu.triple, gpu.chip, ",".join(f"+{name}" for name in sorted(gpu.features)))
    passes: Passes = "prune" if output == "text" else "standard"
    repairs = nvptx.REPAIRS if passes == "standard" and gpu.triple.startswith("nvptx") else ()
    paths = tuple(os.path.abspath(str(path)) for path in libraries)  # A worker has another working folder.
    request = LlvmRequest(processor, text, output, passes, (), paths, repairs)
    return in_worker(request, f"{gpu.kind}:{gpu.chip}")


@contextmanager
def _converting(
    program: str, arguments: Sequence[str], files: Mapping[str, Iterable[Piece]]
) -> Iterator[tuple[Path, str]]:
    with tempfile.TemporaryDirectory(prefix="hlow-") as folder:
        for name, pieces in files.items():
            with Path(folder, name).open("wb") as file:
                file.writelines(pieces)
        command = [os.path.abspath(program), "-o", "linked", *arguments]
        done = _run(f"{program} failed", command, cwd=folder, stdin=subprocess.DEVNULL)
        yield Path(folder, "linked"), done.stderr.decode(errors="replace")


def convert(program: str, arguments: Sequence[str], files: Mapping[str, bytes]) -> tuple[bytes, str]:
    """Runs `program -o OUTPUT arguments` in a folder with these files. Gives the output, and what it said."""
    with _converting(program, arguments, {name: [x] for name, x in files.items()}) as (output, said):
        return output.read_bytes(), said


def converted(
    program: str, arguments: Sequence[str], files: Mapping[str, Iterable[Piece]]
) -> Iterator[bytes]:
    """The same in pieces. The program runs when the first is asked for."""
    with _converting(program, arguments, files) as (output, _), output.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
