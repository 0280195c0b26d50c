"""Python ignores a Ctrl-C that it raises inside a finaliser, and a compile runs many: llvmlite's objects and
weak containers have them. About one interrupt in thirty would be lost.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def raised_afterwards() -> Iterator[None]:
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
