"""Schedules for custom calls: hlow's own, LAPACK's, and those that users register."""

from __future__ import annotations

from dataclasses import dataclass

from hlow.hlo.custom_calls import BUILT_IN_TARGETS, EXCHANGE, UNINITIALISED, aliased_results
from hlow.hlo.ir import Node
from hlow.hlo.lapack import TARGETS as LAPACK_TARGETS
from hlow.schedule.base import Schedule
from hlow.schedule.simd.library import exchange
from hlow.target.machine import Machine


@dataclass(frozen=True)
class CustomCall(Schedule):
    """One of hlow's own or a user's, on the caller's thread."""

    target: str

    @property
    def inline_cycles(self) -> float | None:
        return 0 if self.target == UNINITIALISED else None


def schedule(call: Node, machine: Machine) -> Schedule:
    target = call.attrs["target"]
    if target == EXCHANGE:
        return exchange.schedule(call)
    if target in LAPACK_TARGETS:
        # Not at the top: most loops that stack their results have a custom call, and few need LAPACK.
        from hlow.schedule.simd.library.lapack import schedule_lapack

        return schedule_lapack(call, machine)
    return CustomCall(target, updates={} if target in BUILT_IN_TARGETS else aliased_results(call))
