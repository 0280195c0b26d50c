"""One launch that does the work of several. Each of its tasks is a piece of one of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.codegen.kernels import Launch, clear_memo
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, VOID, Function, Unit
from hlow.kernel.structs import Field, Struct
from hlow.target.widths import launch_width


class _Piece(Struct):
    slot = Field(I64)  # of its function, which its buffers follow
    first = Field(I64)  # of its tasks
    stop = Field(I64)


def _run_piece(unit: Unit) -> Function:
    """Its buffers are the table of pieces, and then the slots."""
    b = Builder(unit, "side_by_side", [POINTER, I64, POINTER])
    buffers, number, scratch = b.parameters
    piece = _Piece(b, b.load(POINTER, buffers), number)
    slot = b.offset(buffers, 1 + piece.slot, POINTER)
    clear_memo(b, scratch)  # It may be another kernel's.
    with b.loop(piece.first, piece.stop) as task:
        b.call_pointer(b.load(POINTER, slot), VOID, b.offset(slot, 1, POINTER), task, scratch)
    return b.function


def joint_launch(unit: Unit, members: Sequence[tuple[Launch, int]]) -> tuple[Launch, np.ndarray[Any, Any]]:
    """Takes each launch with its slot, and gives the table too. Each has a piece for each of its threads."""
    words: list[int] = []
    for launch, slot in members:
        assert launch.counter is None
        width = launch_width(unit.machine, launch.cycles, launch.tasks)
        for first, stop in itertools.pairwise(launch.tasks * n // width for n in range(width + 1)):
            words += _Piece.words(slot=slot, first=first, stop=stop)
    table, cycles = np.array(words, np.int64), sum(launch.cycles for launch, _ in members)
    function = unit.shared("side by side", lambda: _run_piece(unit))
    return Launch(function, table.nbytes // _Piece.SIZE, cycles), table
