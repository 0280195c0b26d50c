"""Compiling makes many objects that live until it ends, which the collector would scan in vain."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():  # Another thread may be about to enable it, and must not be undone.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
