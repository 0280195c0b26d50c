"""What `hlow run` does differently under mpiexec."""

from __future__ import annotations

import os
import sys
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

_JOB_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def launched_world() -> Any:
    """MPI's world, if a launcher has started several of us."""
    if not any(os.environ.get(name, "1") != "1" for name in _JOB_SIZES):
        return None
    from hlow.backends.cpu import mpi

    return mpi.world()


def warn_if_results_differ(world: Any, values: Sequence[Any]) -> None:
    """For a command that saves rank 0's alone. Every rank must call it."""
    checksums = world.gather(tuple(zlib.crc32(x.tobytes()) for x in values))
    if world.rank == 0 and len(set(checksums)) > 1:
        message = (
            "the ranks have different results, and -o saves rank 0's: put {rank} in its name to save all"
        )
        warnings.warn(message, stacklevel=2)


def end_job(status: int) -> None:
    """Stops every rank, since the others would wait for this one for ever."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.COMM_WORLD.size > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(status)
