"""A split program as one artifact, and back."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from hlow.backends import registry
from hlow.backends.artifact import Artifact
from hlow.backends.interface import Backend, Options
from hlow.compiler.compiled import Compiled
from hlow.compiler.fallback.runner import STORED_CLASSES, LoadedPiece, SplitRoutine, SplitRunner
from hlow.errors import FallbackWarning
from hlow.plan.control import as_json, from_json


def pack(routines: list[SplitRoutine], pieces: Sequence[tuple[Compiled, bool]]) -> Artifact:
    """Each piece comes with whether it is for the CPU."""
    packed = [(piece.pack(), on_cpu) for piece, on_cpu in pieces]
    entries = [[header, len(blobs), on_cpu] for (header, blobs), on_cpu in packed]
    header = {"routines": as_json(routines), "pieces": entries}
    return Artifact(header, [x for (_, blobs), _ in packed for x in blobs])


def load(compiled: Compiled, backend: Backend, options: Options) -> SplitRunner:
    (header, blobs), options = compiled.artifact, replace(options, donated=())
    host, pieces, start = registry.find("cpu"), [], 0
    for entry, count, on_cpu in header["pieces"]:
        piece = Compiled.unpack(Artifact(entry, blobs[start : start + count]))
        start += count
        runner = (host if on_cpu else backend).load(piece.artifact, piece.signature, options)
        pieces.append(LoadedPiece(piece.signature, runner, on_cpu))
    report(compiled, backend)
    return SplitRunner(from_json(header["routines"], STORED_CLASSES), pieces)


def report(compiled: Compiled, backend: Backend) -> None:
    if compiled.fallbacks:
        listed = ", ".join(
            name + f" ({n} times)" * (n > 1) for name, n in Counter(compiled.fallbacks).items()
        )
        message = f"{backend.target} leaves these ops of {compiled.signature.name} to the CPU: {listed}"
        warnings.warn(message, FallbackWarning, stacklevel=5)
