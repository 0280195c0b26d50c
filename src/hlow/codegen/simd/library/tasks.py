"""Shares equal pieces of work among the tasks of a launch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.kernels import Task
from hlow.hlo.shapes import ceil_div
from hlow.kernel.ir import Value

# Enough work to hide the cost of fetching a task.
_TASK_CYCLES = 20_000


@contextmanager
def launch_each(b: Task, count: int, cycles_each: float) -> Iterator[Value]:
    """Yields the number of each piece, then launches the task, which must need nothing more."""
    pieces = max(int(_TASK_CYCLES // max(cycles_each, 1)), 1)
    if pieces >= count:
        with b.loop(0, count) as piece:
            yield piece
    elif pieces == 1:
        yield b.number
    else:
        first = b.number * pieces
        with b.loop(first, b.op("smin", first + pieces, count)) as piece:
            yield piece
    b.launch(ceil_div(count, pieces), count * cycles_each)
