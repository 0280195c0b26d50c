"""Schedules for whole-array algorithms, which take no part in fusion."""

from __future__ import annotations

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.schedule.base import Schedule
from hlow.target.machine import Machine


def schedule_library(node: Node, machine: Machine) -> Schedule:
    # Each kind is imported on first use, as most programs need none.
    match node.op:
        case ops.SORT | ops.TOPK:
            from hlow.schedule.simd.library.sort import schedule_sort as schedule
        case ops.FFT:
            from hlow.schedule.simd.library.fft import schedule_fft as schedule
        case ops.CUSTOM_CALL:
            from hlow.schedule.simd.library.custom_call import schedule_custom_call as schedule
        case _:
            raise HlowError(f"no kernel for {node!r}")
    return schedule(node, machine)
