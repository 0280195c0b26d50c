"""Answers what a rank's kernels ask about MPI, through the library that mpi4py has loaded."""

from __future__ import annotations

import ctypes
import functools
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from hlow.errors import HlowError

_COMMUNICATOR: ContextVar[Any] = ContextVar("communicator", default=None)
_TYPES = {
    "f32": "FLOAT",
    "f64": "DOUBLE",
    "s32": "INT32_T",
    "s64": "INT64_T",
    "u32": "UINT32_T",
    "u64": "UINT64_T",
}


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise HlowError(
            f"collectives need mpi4py and an MPI library: pip install 'hlow[mpi]' ({error})"
        ) from None
    return MPI


def world() -> Any:
    return _mpi().COMM_WORLD


def ranks_on_this_machine(comm: Any) -> int:
    if not isinstance(comm, _mpi().Intracomm) or not comm:
        raise HlowError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not {comm!r}")
    _abort_on_uncaught_errors()
    local = comm.Split_type(_mpi().COMM_TYPE_SHARED)
    count = local.size
    local.Free()
    return count


@functools.cache
def _abort_on_uncaught_errors() -> None:
    """Otherwise a rank that dies would wait in MPI_Finalize, and the others for its next message."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        set_abort_status(error)
        report(kind, error, trace)

    sys.excepthook = hook


@contextmanager
def using(comm: Any) -> Iterator[None]:
    """Programs that are loaded meanwhile talk over `comm`. All its ranks must load the same ones."""
    token = _COMMUNICATOR.set(comm)
    try:
        yield
    finally:
        _COMMUNICATOR.reset(token)


@functools.cache
def _attribute_key() -> int:
    return _mpi().Comm.Create_keyval()


def _split(comm: Any, groups: list[list[int]]) -> Any:
    """Our own communicators, made once for each grouping, so that no message meets one of the user's."""
    if (known := comm.Get_attr(_attribute_key())) is None:
        comm.Set_attr(_attribute_key(), known := {})
    if str(groups) not in known:
        own = next((group for group in groups if comm.rank in group), [comm.rank])
        known[str(groups)] = comm.Split(own[0], own.index(comm.rank))
    return known[str(groups)]


def resolve(question: str) -> int:
    """An address, a handle or a number, in 64 bits."""
    if (comm := _COMMUNICATOR.get()) is None:
        raise HlowError("this program has collectives: compile it with comm=, or run it under mpiexec")
    mpi = _mpi()
    match json.loads(question):
        case ["function", name]:
            answer = ctypes.cast(getattr(ctypes.CDLL(mpi.__file__), name), ctypes.c_void_p).value
        case ["handle", name]:
            answer = getattr(mpi, name).handle
        case ["type", name]:
            answer = getattr(mpi, _TYPES[name]).handle
        case ["group", groups]:
            answer = _split(comm, groups).handle
        case ["everyone"]:
            answer = _split(comm, [list(range(comm.size))]).handle
        case ["peer", pairs]:
            answer = dict(pairs).get(comm.rank, mpi.PROC_NULL)
        case ["is-among", ranks]:
            answer = comm.rank in ranks
        case _:
            answer = comm.rank
    return int(answer or 0) % 2**64
