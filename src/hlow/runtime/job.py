"""The MPI job that this process is part of: whether there is one, joining it, and ending it."""

from __future__ import annotations

import functools
import os
import sys
import time
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from hlow.errors import HlowError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK")  # Slurm's `srun --mpi=pmix` gives no size.
# A launcher drops what it has not yet forwarded when it is told to abort.
_SECONDS_TO_FORWARD = 0.25


def launched_size() -> int:
    """How many ranks a launcher says that it has started."""
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return max((int(size) for size in sizes if size.isdecimal()), default=1)


def is_launched() -> bool:
    """Whether a launcher has started this process. It loads no MPI, whose start waits for every rank."""
    return any(name in os.environ for name in _SIZE_VARIABLES + _RANK_VARIABLES) or bool(_running_mpi())


def _running_mpi() -> Any:
    """mpi4py's `MPI`, if it is at work in a job of several ranks."""
    mpi = sys.modules.get("mpi4py.MPI")
    is_running = mpi and mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi if mpi and is_running and mpi.COMM_WORLD.size > 1 else None


def library() -> Any:
    """mpi4py's `MPI`."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise HlowError(
            f"several processes need mpi4py and an MPI library: pip install 'hlow[mpi]' mpich ({cause})"
        ) from None
    if MPI.Is_finalized() or not MPI.Is_initialized():
        raise HlowError("MPI is not running: it has been finalised, or mpi4py was told not to initialise it")
    return MPI


def world() -> Any:
    mpi = library()
    if mpi.COMM_WORLD.size == 1 and launched_size() > 1:
        raise HlowError(
            f"the launcher has started {launched_size()} ranks, but {mpi.get_vendor()[0]}, which mpi4py has "
            "loaded, sees only one. Use that library's mpiexec, or name another in MPI4PY_LIBMPI"
        )
    return mpi.COMM_WORLD


def end(status: int) -> None:
    """Stops every rank at once, if there are others. They might wait for this one for ever."""
    if mpi := _running_mpi():
        _abort(mpi, status)


def _abort(mpi: Any, status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    try:
        time.sleep(_SECONDS_TO_FORWARD)
    finally:
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)


@functools.cache
def end_on_uncaught_errors() -> None:
    """Python's own exit would not do: it waits for threads, for JAX's coordinator and in MPI_Finalize."""
    report, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            report(kind, error, trace)
        finally:
            if os.getpid() == process:  # A forked child is no rank.
                end(1)

    sys.excepthook = hook
