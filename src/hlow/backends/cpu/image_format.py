"""An image as an artifact, and back. Constants come back as plain bytes, which is all that kernels see."""

from __future__ import annotations

from typing import Any

import numpy as np

from hlow.backends.artifact import Artifact, as_blob
from hlow.codegen.kernels import External
from hlow.runtime import memory
from hlow.runtime.image import Image, Static, StepInfo


def pack(image: Image) -> Artifact:
    blobs = [as_blob(image.code), as_blob(image.table)]
    statics: list[Any] = []
    for static in image.statics:
        if isinstance(static, np.ndarray):
            statics.append(len(blobs))
            blobs.append(as_blob(memory.aligned(static)))  # so that loading it takes no second copy
        else:
            statics.append(static)
    header = {
        "statics": statics,
        "arena_bytes": int(image.arena_bytes),
        "is_parallel": image.is_parallel,
        "donations": list(image.donations.items()),
        "steps": [[n, x.name, int(x.flops), int(x.nbytes), x.sources] for n, x in image.steps.items()],
    }
    return Artifact(header, blobs)


def unpack(artifact: Artifact) -> Image:
    header, blobs = artifact

    def static(entry: Any) -> Static:
        if isinstance(entry, int):
            return blobs[entry]
        return entry if isinstance(entry, str) else External(*entry)

    return Image(
        blobs[0].tobytes(),
        blobs[1].view(np.int64),
        [static(entry) for entry in header["statics"]],
        header["arena_bytes"],
        header["is_parallel"],
        dict(header["donations"]),
        {n: StepInfo(name, flops, size, tuple(lines)) for n, name, flops, size, lines in header["steps"]},
    )
