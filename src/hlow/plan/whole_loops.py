"""Chooses the loops that a CPU runs as one function, with kernels inlined and small buffers in registers."""

from __future__ import annotations

from hlow.plan.thunks import Call, Copy, Plan, Run, Thunk, While, WholeLoop, buffers_in, walk

# The interpreter spends some tens of cycles on a step, which a longer trip hardly notices.
_SHORT_TRIP_CYCLES = 4_000
# LLVM's time grows faster than a function's length.
_MOST_THUNKS = 64
# A few vectors, as registers are few.
_REGISTER_BYTES = 128
_TURN_CYCLES = 10


def _inline_cycles(thunk: Thunk) -> float | None:
    """Of the thunk itself, without those inside it. None if it cannot be inlined."""
    match thunk:
        case Run():
            return None if thunk.workspaces else thunk.schedule.inline_cycles
        case Copy():
            return thunk.cycles
        case Call():
            return None
    return 0


def _as_whole(loop: While) -> WholeLoop | None:
    total: float = _TURN_CYCLES
    for number, cycles in enumerate(map(_inline_cycles, walk([loop])), 1):
        if cycles is None or number > _MOST_THUNKS:
            return None
        total += cycles
    if total > _SHORT_TRIP_CYCLES:
        return None
    return WholeLoop(total, [each for each in buffers_in([loop]) if 0 < each.nbytes <= _REGISTER_BYTES])


def mark_whole_loops(plan: Plan) -> None:
    for thunk in plan.all_thunks():
        if isinstance(thunk, While):
            thunk.whole = _as_whole(thunk)
