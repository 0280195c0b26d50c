"""Stops compiles that are still running on JAX's own threads when Python exits, as one is after Ctrl-C.

Python would end such a thread in the middle, and JAX would then wait for it for ever.
"""

from __future__ import annotations

import atexit
import ctypes
import sys
import threading
import time

from hlow.frameworks.jax.pjrt.table import Handler

_threads: set[int] = set()


def stopped_at_exit(handler: Handler) -> Handler:
    def watched(args: int) -> None:
        if sys._getframe().f_back is not None:  # Python started this thread
            return handler(args)
        _threads.add(threading.get_ident())
        try:
            handler(args)
        finally:
            _threads.discard(threading.get_ident())

    return watched


@atexit.register
def _stop() -> None:
    running = set(_threads)
    # A thread without frames has left Python. The interrupt is repeated, as a finaliser can swallow it.
    while running & sys._current_frames().keys():
        for thread in running & _threads:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
            )
        time.sleep(0.1)
