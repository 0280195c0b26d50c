"""Calls into LAPACK and BLAS, which take every argument by address."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from hlow.codegen.kernels import External, Task
from hlow.kernel.ir import I32, VOID, Value

# A pointer is passed as it is. An i64 Value, an int, a letter or a NumPy scalar is passed by address.
Argument = Value | int | str | np.generic


def external(task: Task, provider: str, name: str) -> Value:
    wanted = External(provider, name)
    known = [each for each in task.kernel.resources if isinstance(each, External) and each == wanted]
    return task.resource(known[0] if known else wanted)


def call(task: Task, name: str, arguments: Iterable[Argument]) -> None:
    addresses = [_address(task, argument) for argument in arguments]
    task.call_pointer(external(task, "lapack", name), VOID, *addresses)


def _address(task: Task, argument: Argument) -> Value:
    if isinstance(argument, str):
        return task.table(argument.encode() + b"\0")
    if not isinstance(argument, Value):
        return task.table((np.int32(argument) if isinstance(argument, int) else argument).tobytes())
    if argument.type.kind == "pointer":
        return argument
    slot = task.local(I32)
    task.store(task.resize(argument, I32, True), slot)
    return slot


def stop_threading(task: Task) -> Value:
    """Keeps the library on its caller's thread. Returns what `resume_threading` needs."""
    before = task.call_pointer(external(task, "lapack-threads", "get"), I32)
    with task.if_(before > 1):
        task.call_pointer(external(task, "lapack-threads", "set"), VOID, task.constant(1, I32))
    return before


def resume_threading(task: Task, before: Value) -> None:
    """Of programs that overlap, only those that lowered the count raise it, so it never stays at one."""
    with task.if_(before > 1):
        task.call_pointer(external(task, "lapack-threads", "set"), VOID, before)
