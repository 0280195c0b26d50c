"""A pointer that each thread sets for itself, and that native code finds with `pthread_getspecific`."""

from __future__ import annotations

import ctypes

_LIBC = ctypes.PyDLL(None)
_get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("pthread_getspecific", _LIBC))
_set = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)(("pthread_setspecific", _LIBC))


class ThreadPointer:
    def __init__(self) -> None:
        key = ctypes.c_size_t()
        _LIBC.pthread_key_create(ctypes.byref(key), None)
        self.key = key.value

    def get(self) -> int | None:
        return _get(self.key)

    def set(self, address: int | None) -> None:
        _set(self.key, address)
