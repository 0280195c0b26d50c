"""One line on a terminal that says what a long compile is doing, and goes when that ends.

A thread draws it, since a single stage may be most of the wait. With no terminal there is no thread.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from hlow.backends.interface import Observer

QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_DRAWS = 0.25
_USUAL_COLUMNS = 80  # A terminal that does not know its size says 0.

# An observer hears of a stage when it is done, so these name the work that then starts.
_AFTER = {
    "input": "optimising",
    "optimised": "scheduling",
    "plan": "generating kernels",
    "kernels": "making machine code",
    "machine code": "loading",
}

_line = threading.Lock()  # Of several threads' compiles, one at a time has the terminal's line.


def _free_in_child() -> None:
    global _line
    _line = threading.Lock()


os.register_at_fork(after_in_child=_free_in_child)


class _Display:
    def __init__(self, descriptor: int, activity: str) -> None:
        self.doing = ""
        self._descriptor, self._activity = descriptor, activity
        self._start, self._width = time.monotonic(), 0
        # Held until the work ends. An `Event` has a second lock inside, which a fork could catch shut.
        self._working = threading.Lock()
        self._working.acquire()
        self._thread = threading.Thread(target=self._run, name="hlow progress", daemon=True)

    def start(self) -> None:
        with suppress(RuntimeError):  # The process may have no more threads.
            self._thread.start()

    def stop(self) -> None:
        """Waits until the line is gone, so that an error's message starts on a clean one."""
        self._working.release()
        if self._thread.is_alive():
            self._thread.join()

    def _ends_within(self, seconds: float) -> bool:
        return self._working.acquire(timeout=seconds)

    def _run(self) -> None:
        if self._ends_within(QUIET_SECONDS):
            return
        while not _line.acquire(blocking=False):
            if self._ends_within(_SECONDS_BETWEEN_DRAWS):
                return
        try:
            with suppress(OSError):  # The terminal may be gone.
                self._draw(self._text())
                while not self._ends_within(_SECONDS_BETWEEN_DRAWS):
                    self._draw(self._text())
                self._draw("")
        finally:
            _line.release()

    def _text(self) -> str:
        doing = self.doing and f": {self.doing}"
        return f"hlow: {self._activity} for {time.monotonic() - self._start:.0f} s{doing}"

    def _draw(self, text: str) -> None:
        """Any terminal knows spaces and returns. The cursor ends on the left, so a warning covers this."""
        if _is_in_background(self._descriptor):
            return
        room = (os.get_terminal_size(self._descriptor).columns or _USUAL_COLUMNS) - 1
        text = "".join(c if " " <= c <= "~" else "?" for c in text)
        # Past `sys.stderr`, whose lock a forked child would otherwise find held.
        os.write(self._descriptor, f"\r{text.ljust(self._width)[:room]}\r".encode())
        self._width = len(text)


_current: ContextVar[_Display | None] = ContextVar("display", default=None)


def _terminal() -> int | None:
    try:
        return sys.stderr.fileno() if sys.stderr.isatty() else None
    except (AttributeError, OSError, ValueError):  # It may be None, closed, or no file at all.
        return None


def _is_in_background(descriptor: int) -> bool:
    """The line then has the shell's prompt on it."""
    try:
        return os.tcgetpgrp(descriptor) not in (0, os.getpgrp())
    except OSError:  # It is not this process's own terminal.
        return False


@contextmanager
def shown(activity: str = "compiling") -> Iterator[None]:
    """A block inside another shares its line and its clock."""
    if outer := _current.get():
        doing = outer.doing
        try:
            yield
        finally:
            outer.doing = doing
    elif (descriptor := _terminal()) is None:
        yield
    else:
        display = _Display(descriptor, activity)
        try:
            _current.set(display)
            display.start()
            yield
        finally:
            _current.set(None)
            display.stop()


def report(doing: str) -> None:
    if display := _current.get():
        display.doing = doing


def reporting(observe: Observer) -> Observer:
    def report_and_observe(stage: str, make: Callable[[], object]) -> None:
        if stage.startswith("pass:"):
            report(f"optimising, after {stage.removeprefix('pass:')}")
        elif stage in _AFTER:
            report(_AFTER[stage])
        observe(stage, make)

    return report_and_observe
