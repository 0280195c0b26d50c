"""Gives spare memory back to the system once it has lain unused for a few seconds.

A dropped result runs no Python code, and an idle program makes no calls, so a thread has to look. It runs
only while a recycler owns enough to matter, and it is a daemon, so it keeps no process alive.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress

SWEEP_SECONDS = 2.0  # A block goes at the second sweep that finds it spare.
WATCHED_BYTES = 1 << 23  # Less is not worth a thread: malloc itself keeps more.

_recyclers: set[weakref.ref[Recycler]] = set()
_exiting = threading.Event()


class Recycler(ABC):
    """Keeps blocks for reuse. It calls `watch` after each new one."""

    def __init__(self) -> None:
        """Call it last: from here on, another thread may ask for a release."""
        self._make_locks()
        _recyclers.add(weakref.ref(self, _recyclers.discard))

    @abstractmethod
    def owned_bytes(self) -> int:
        """Those in use too, since they become spare without notice."""

    @abstractmethod
    def sweep(self) -> None:
        """Frees the blocks that have been spare ever since the last sweep. Any thread may call it."""

    @abstractmethod
    def release(self) -> None:
        """Frees every spare block. Any thread may call it."""

    def after_fork(self) -> None:
        """In the child, where the thread that held these locks is gone."""
        self._make_locks()

    def watch(self) -> None:
        if not self._watching.locked() and self._needs_watching():
            with suppress(RuntimeError):  # No thread is to be had; the next new block tries again.
                threading.Thread(target=self._keep_sweeping, name="hlow-spare-memory", daemon=True).start()

    def _make_locks(self) -> None:
        self._watching, self._sweeping = threading.Lock(), threading.Lock()

    def _needs_watching(self) -> bool:
        return self.owned_bytes() > WATCHED_BYTES and not _exiting.is_set()

    def _keep_sweeping(self) -> None:
        # The outer loop sees a block that came while this thread was leaving, and so started no other.
        while self._needs_watching() and self._watching.acquire(blocking=False):
            try:
                while self._needs_watching():
                    time.sleep(SWEEP_SECONDS)
                    with self._sweeping:
                        if not _exiting.is_set():
                            self.sweep()
            finally:
                self._watching.release()


def _living() -> list[Recycler]:
    return [recycler for reference in list(_recyclers) if (recycler := reference())]


def release_all() -> None:
    if not _exiting.is_set():
        for recycler in _living():
            recycler.release()


def _after_fork() -> None:
    for recycler in _living():
        recycler.after_fork()


@atexit.register
def _stop() -> None:
    """Lets a sweep finish, so that none is inside a driver while that is unloaded."""
    _exiting.set()
    for recycler in _living():
        with recycler._sweeping:
            pass


os.register_at_fork(after_in_child=_after_fork)
