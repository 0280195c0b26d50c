"""The one way to the schedule of a kernel for cores with vectors."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.schedule.base import Schedule
from hlow.schedule.simd.fusions import schedule_fusion
from hlow.schedule.simd.library import schedule_library
from hlow.target.machine import Machine


def decide(node: Node, machine: Machine) -> Schedule:
    return schedule_fusion(node, machine) if node.op is ops.FUSION else schedule_library(node, machine)
