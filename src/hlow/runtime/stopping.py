"""Lets one thread stop the programs that others run. Their loops poll a word, and never take the GIL."""

from __future__ import annotations

import ctypes

from hlow.runtime.thread_pointers import ThreadPointer

FLAG = ThreadPointer()


class StopFlag:
    """A program that runs inside `with flag:`, on any thread, fails soon after the flag is set."""

    def __init__(self) -> None:
        self._word = ctypes.c_int64()

    def __enter__(self) -> None:
        FLAG.set(ctypes.addressof(self._word))

    def __exit__(self, *exception: object) -> None:
        FLAG.set(None)

    def set(self) -> None:
        self._word.value = 1

    def is_set(self) -> bool:
        return bool(self._word.value)
