"""How many threads to use, and the memory of the one pool that all programs share."""

from __future__ import annotations

import ctypes
import os

from hlow.errors import HlowError
from hlow.runtime import limits
from hlow.runtime.pool import MAX_THREADS, ThreadPool

POOL_ADDRESS = ctypes.c_void_p()

_POOL_ALIGNMENT = 128  # a pair of cache lines, which processors fetch together
_MOST_THREADS_A_CORE = 4

_default_limit = [MAX_THREADS]


def _new_pool() -> None:
    """Never freed, since workers outlive the interpreter. A forked child has none, so it starts anew."""
    calloc = ctypes.CDLL(None).calloc
    calloc.restype = ctypes.c_size_t
    start = calloc(ctypes.c_size_t(1), ctypes.c_size_t(ThreadPool.SIZE + _POOL_ALIGNMENT))
    POOL_ADDRESS.value = start + -start % _POOL_ALIGNMENT


_new_pool()
os.register_at_fork(after_in_child=_new_pool)


def usable_cores() -> int:
    return int(min(len(limits.allowed_cores()), limits.cpu_quota(), MAX_THREADS))


def worth_starting(threads: int) -> int:
    """With far more workers than cores, a wide launch would spend its time on switching."""
    return min(threads, _MOST_THREADS_A_CORE * usable_cores())


def limit_default(threads: int) -> None:
    """For a process that shares its cores with others of its job."""
    _default_limit[0] = min(_default_limit[0], threads)


def thread_count(requested: int | None) -> int:
    name = "HLOW_THREADS" if requested is None else "threads"
    wanted = os.environ.get(name) if requested is None else requested
    if wanted is None or wanted == "":
        return min(usable_cores(), _default_limit[0])
    if not str(wanted).strip().isdecimal() or not 1 <= int(wanted) <= MAX_THREADS:
        raise HlowError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {wanted!r}")
    return int(wanted)
