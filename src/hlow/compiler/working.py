"""What surrounds all of the compiler's work, whoever asks for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.compiler import collector, forks, progress


@contextmanager
def compiling() -> Iterator[None]:
    with forks.held_back(), progress.shown(), collector.paused():
        yield
