"""Emits the kernel of each schedule once, however many nodes share it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

from hlow.codegen.kernels import Kernel, LaunchT
from hlow.hlo.ir import Node
from hlow.kernel.ir import Unit
from hlow.schedule.scheduler import Schedules

Emit = Callable[[Kernel[LaunchT], Any], None]  # adds the launches that a schedule asks for


class Generator(Generic[LaunchT]):
    def __init__(self, unit: Unit, schedules: Schedules, emit: Emit[LaunchT]) -> None:
        self.unit, self.schedules, self._emit = unit, schedules, emit
        self._kernels: dict[int, Kernel[LaunchT]] = {}

    def kernel(self, node: Node) -> Kernel[LaunchT]:
        schedule = self.schedules.of(node)
        if id(schedule) not in self._kernels:
            self._kernels[id(schedule)] = Kernel(self.unit, node, schedule)
            self._emit(self._kernels[id(schedule)], schedule)
        return self._kernels[id(schedule)]
