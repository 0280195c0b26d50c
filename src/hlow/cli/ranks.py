"""What `hlow run` does differently under mpiexec."""

from __future__ import annotations

import os
import zlib
from collections.abc import Sequence
from typing import Any

from hlow.runtime import job


def launched_world() -> Any:
    """MPI's world, if a launcher has started several of us."""
    return job.world() if job.launched_size() > 1 else None


def output_of_rank(world: Any, output: str, values: Sequence[Any]) -> str | None:
    """Where this rank saves, given one name for all. Every rank must call it.

    Rank 0 takes the name. If the ranks' results differ, the others save beside it, or theirs would be lost.
    """
    checksums = world.allgather(tuple(zlib.crc32(x.tobytes()) for x in values))
    if world.rank == 0 or len(set(checksums)) == 1:
        return None if world.rank else output
    stem, suffix = os.path.splitext(output)
    return f"{stem}.rank{world.rank}{suffix}"
