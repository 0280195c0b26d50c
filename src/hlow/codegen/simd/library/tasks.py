"""Builds and launches the tasks that a schedule asks for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from hlow.codegen.kernels import Task
from hlow.kernel.builder import Builder
from hlow.kernel.ir import Function, Value
from hlow.schedule.simd.library.tasks import Tasks

# Begins the function of a kernel's next launch, under this name.
NewTask = Callable[[str], Task]


@contextmanager
def launch_each(b: Task, tasks: Tasks) -> Iterator[Value]:
    """Yields the number of each piece, then launches the task, which must need nothing more."""
    if tasks.count <= 1:
        with b.loop(0, tasks.pieces) as piece:
            yield piece
    elif tasks.pieces_per_task == 1:
        yield b.number
    else:
        first = b.number * tasks.pieces_per_task
        with b.loop(first, b.op("smin", first + tasks.pieces_per_task, tasks.pieces)) as piece:
            yield piece
    b.launch(tasks.count, tasks.cycles)


def shared(b: Builder, build: Callable[..., Function], *options: Hashable) -> Function:
    """build(unit, *options), once for all the kernels of a program."""
    return b.unit.shared((build, *options), lambda: build(b.unit, *options))
