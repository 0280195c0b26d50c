"""What `hlow run` does differently under mpiexec."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Sequence
from typing import Any

_JOB_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def launched_world() -> Any:
    """MPI's world, if a launcher has started several of us."""
    if not any(os.environ.get(name, "1") != "1" for name in _JOB_SIZES):
        return None
    from hlow.runtime import mpi

    return mpi.world()


def output_of_rank(world: Any, output: str, values: Sequence[Any]) -> str | None:
    """Where this rank saves, given one name for all. Every rank must call it.

    Rank 0 takes the name. If the ranks' results differ, the others save beside it, or theirs would be lost.
    """
    checksums = world.allgather(tuple(zlib.crc32(x.tobytes()) for x in values))
    if world.rank == 0 or len(set(checksums)) == 1:
        return None if world.rank else output
    stem, suffix = os.path.splitext(output)
    return f"{stem}.rank{world.rank}{suffix}"


def end_job(status: int) -> None:
    """Stops every rank, since the others would wait for this one for ever."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.COMM_WORLD.size > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(status)
