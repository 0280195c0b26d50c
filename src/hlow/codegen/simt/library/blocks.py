"""Shares a block's work among its threads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.kernel.grid import Grid
from hlow.kernel.ir import I32, I64, Value


def wide(x: Value) -> Value:
    return x.builder.resize(x, I64, False)


@contextmanager
def shared_out(b: Grid, count: Value | int) -> Iterator[Value]:
    """Yields each i32 below `count` in one thread, with neighbours in neighbouring threads."""
    with b.loop(b.thread_id, count, b.threads) as number:
        yield b.resize(number, I32, False)
