"""Tells handlers which device a thread is running a program for. Otherwise it is the only one, number 0."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.runtime.ffi.records import Caller

_LIBC = ctypes.PyDLL(None)
_get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("pthread_getspecific", _LIBC))
_set = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)(("pthread_setspecific", _LIBC))

THREAD_KEY = ctypes.c_size_t()
_LIBC.pthread_key_create(ctypes.byref(THREAD_KEY), None)


@contextmanager
def running(
    run_id: int, ordinal: int, rank: int = 0, replicas: int = 1, partitions: int = 1
) -> Iterator[None]:
    """The devices of one run share its id, which is positive. Ranks count partitions within replicas."""
    caller = Caller.ctype()(
        run_id=run_id,
        device_ordinal=ordinal,
        replica_id=rank // partitions,
        partition_id=rank % partitions,
        replica_count=replicas,
        partition_count=partitions,
    )
    outer = _get(THREAD_KEY)
    try:
        _set(THREAD_KEY, ctypes.addressof(caller))
        yield
    finally:
        _set(THREAD_KEY, outer)
