"""Emits the kernel of each schedule once, however many nodes share it."""

from __future__ import annotations

from typing import Generic

from hlow.codegen.kernels import Kernel, LaunchT
from hlow.hlo.ir import Node
from hlow.kernel.ir import Unit
from hlow.schedule.scheduler import Schedules, kernel_module
from hlow.target.machine import Machine


class Generator(Generic[LaunchT]):
    def __init__(
        self, machine: Machine, unit: Unit | None = None, schedules: Schedules | None = None
    ) -> None:
        self.unit, self.schedules = unit or Unit(machine), schedules or Schedules(machine)
        self._kernels: dict[int, Kernel[LaunchT]] = {}

    def has_kernel(self, node: Node) -> bool:
        return id(self.schedules.of(node)) in self._kernels

    def kernel(self, node: Node) -> Kernel[LaunchT]:
        schedule = self.schedules.of(node)
        if id(schedule) not in self._kernels:
            self._kernels[id(schedule)] = Kernel(self.unit, node, schedule)
            kernel_module("hlow.codegen", node, self.unit.machine).emit(self._kernels[id(schedule)], schedule)
        return self._kernels[id(schedule)]
