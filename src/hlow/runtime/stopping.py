"""Lets one thread stop the programs that others run. Their loops poll a word, and never take the GIL."""

from __future__ import annotations

import ctypes

_LIBC = ctypes.PyDLL(None)
_set_thread_value = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)(
    ("pthread_setspecific", _LIBC)
)


def new_thread_key() -> int:
    """Native code finds what `set_for_thread` put under it, with `pthread_getspecific`."""
    key = ctypes.c_size_t()
    _LIBC.pthread_key_create(ctypes.byref(key), None)
    return key.value


def set_for_thread(key: int, address: int | None) -> None:
    _set_thread_value(key, address)


FLAG_KEY = new_thread_key()


class StopFlag:
    """A program that runs inside `with flag:`, on any thread, fails soon after the flag is set."""

    def __init__(self) -> None:
        self._word = ctypes.c_int64()

    def __enter__(self) -> None:
        set_for_thread(FLAG_KEY, ctypes.addressof(self._word))

    def __exit__(self, *exception: object) -> None:
        set_for_thread(FLAG_KEY, None)

    def set(self) -> None:
        self._word.value = 1

    def is_set(self) -> bool:
        return bool(self._word.value)
