"""Schedules for custom calls: hlow's own, LAPACK's, and those that users register."""

from __future__ import annotations

from dataclasses import dataclass

from hlow.hlo.custom_calls import BUILT_IN_TARGETS, EXCHANGE, UNINITIALISED, aliased_results
from hlow.hlo.ir import Node
from hlow.schedule.base import Schedule
from hlow.schedule.simd.library.lapack import schedule_lapack
from hlow.target.machine import Machine


@dataclass(frozen=True)
class Uninitialised(Schedule):
    """Nothing runs."""


@dataclass(frozen=True)
class Exchange(Schedule):
    """One call of MPI, on the caller's thread."""


@dataclass(frozen=True)
class UserCall(Schedule):
    target: str


def schedule_custom_call(node: Node, machine: Machine) -> Schedule:
    target = node.attrs["target"]
    if target == UNINITIALISED:
        return Uninitialised()
    if target == EXCHANGE:
        return Exchange()
    if target in BUILT_IN_TARGETS:
        return schedule_lapack(node, machine)
    return UserCall(target, updates=aliased_results(node))
