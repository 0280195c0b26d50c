"""One launch that does the work of several. Its tasks are all of theirs, one member after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.codegen.kernels import MEMO_BYTES, Launch, clear_memo
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, VOID, Function, Unit
from hlow.kernel.structs import Field, Struct

OWNER_BYTES = 8  # of each thread's scratch, beyond what the members use: which of them the memo belongs to


class _Task(Struct):
    slot = Field(I64)  # of its member's function, which its buffers follow
    number = Field(I64)
    owner = Field(I64)  # the offset of that word


def _run_task(unit: Unit) -> Function:
    """Its buffers are the table of tasks, and then the slots."""
    b = Builder(unit, "side_by_side", [POINTER, I64, POINTER])
    buffers, number, scratch = b.parameters
    task = _Task(b, b.load(POINTER, buffers), number)
    slot, owner = b.offset(buffers, 1 + task.slot, POINTER), b.offset(scratch, task.owner)
    # At a thread's first task the owner may be anything, but then the memo has just been cleared.
    with b.if_(b.load(I64, owner).ne(task.slot)):
        clear_memo(b, scratch)
        b.store(task.slot, owner)
    b.call_pointer(b.load(POINTER, slot), VOID, b.offset(slot, 1, POINTER), task.number, scratch)
    return b.function


def joint_launch(
    unit: Unit, members: Sequence[tuple[Launch, int]], scratch_bytes: int
) -> tuple[Launch, np.ndarray[Any, Any]]:
    """Takes each launch with its slot, and the most scratch that one uses. Gives the table too."""
    words: list[int] = []
    for launch, slot in members:
        assert launch.counter is None
        for number in range(launch.tasks):
            words += _Task.words(slot=slot, number=number, owner=MEMO_BYTES + scratch_bytes)
    table, cycles = np.array(words, np.int64), sum(launch.cycles for launch, _ in members)
    function = unit.shared("side by side", lambda: _run_task(unit))
    return Launch(function, table.nbytes // _Task.SIZE, cycles), table
