"""Makes `fork` wait for other threads to finish compiling, and keeps a Ctrl-C from being lost meanwhile.

A child has only the thread that forked, so it would wait for ever for any lock that another one held: LLVM's,
or that of a module which was being imported.
"""

from __future__ import annotations

import logging  # noqa: F401 (Its hook takes a lock that compiling needs, so it must come after our wait.)
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hlow.toolchain.llvm_driver import LOCK

# A compilation may itself be waiting for the thread that forks, or for another rank.
_LONGEST_WAIT_SECONDS = 60

_CHANGE = threading.Condition()
_busy: list[int] = []  # a thread's number for each block that it is in
_forking: set[int] = set()


@contextmanager
def held_back() -> Iterator[None]:
    """For the compiler's work: no other thread forks during this block, and no Ctrl-C is lost in it."""
    thread = threading.get_ident()
    with _CHANGE:
        _CHANGE.wait_for(lambda: thread in _busy or _forking <= {thread})
        _busy.append(thread)
    try:
        with _interrupts_kept():
            yield
    finally:
        with _CHANGE:
            _busy.remove(thread)
            _CHANGE.notify_all()


@contextmanager
def _interrupts_kept() -> Iterator[None]:
    """Python ignores a Ctrl-C that it raises inside a finaliser, and a compile runs many: llvmlite's objects
    and weak containers have them. About one interrupt in thirty would be lost, so it is raised afterwards.
    """
    if threading.get_ident() != threading.main_thread().ident:  # Only that one is interrupted.
        yield
        return
    previous, dropped = sys.unraisablehook, []

    def note(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            dropped.append(unraisable.exc_value)
        else:
            previous(unraisable)

    try:
        sys.unraisablehook = note
        yield
    finally:
        if sys.unraisablehook is note:
            sys.unraisablehook = previous
        if dropped:
            raise dropped[0]


def _before() -> None:
    thread = threading.get_ident()
    _CHANGE.acquire()
    _forking.add(thread)
    _CHANGE.wait_for(lambda: set(_busy) <= {thread}, _LONGEST_WAIT_SECONDS)


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _CHANGE.notify_all()
    _CHANGE.release()


def _in_child() -> None:
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    _forking.clear()
    _CHANGE.release()


# Dropping an executable takes LLVM's lock too. Hooks run last to first, so this is taken after the wait.
os.register_at_fork(before=LOCK.__enter__, after_in_parent=LOCK.__exit__, after_in_child=LOCK.__exit__)
os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
