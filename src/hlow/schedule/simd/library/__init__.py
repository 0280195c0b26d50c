"""Schedules for whole-array algorithms, which take no part in fusion."""

from __future__ import annotations

from dataclasses import dataclass

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.custom_calls import BUILT_IN_TARGETS, aliased_results
from hlow.hlo.ir import Node
from hlow.hlo.lapack import TARGETS as LAPACK_TARGETS
from hlow.schedule.base import Schedule
from hlow.target.machine import Machine


@dataclass(frozen=True)
class CustomCall(Schedule):
    """One of hlow's own or a user's, on the caller's thread."""

    target: str


def schedule_library(node: Node, machine: Machine) -> Schedule:
    # Each kind is imported on first use, as most programs need none.
    match node.op:
        case ops.SORT | ops.TOPK:
            from hlow.schedule.simd.library.sort import schedule_sort as schedule
        case ops.FFT:
            from hlow.schedule.simd.library.fft import schedule_fft as schedule
        case ops.CUSTOM_CALL if node.attrs["target"] in LAPACK_TARGETS:
            from hlow.schedule.simd.library.lapack import schedule_lapack as schedule
        case ops.CUSTOM_CALL:
            target = node.attrs["target"]
            return CustomCall(target, updates={} if target in BUILT_IN_TARGETS else aliased_results(node))
        case _:
            raise HlowError(f"no kernel for {node!r}")
    return schedule(node, machine)
