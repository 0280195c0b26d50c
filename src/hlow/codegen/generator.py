"""Emits the kernel of each schedule once, however many nodes share it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from hlow.hlo.ir import Node
from hlow.kernel.ir import Unit
from hlow.schedule.scheduler import Schedules

K = TypeVar("K")


class Generator(Generic[K]):
    def __init__(self, unit: Unit, schedules: Schedules, emit: Callable[[Unit, Node, Any], K]) -> None:
        self.unit, self.schedules, self._emit = unit, schedules, emit
        self._kernels: dict[int, K] = {}

    def kernel(self, node: Node) -> K:
        schedule = self.schedules.of(node)
        if id(schedule) not in self._kernels:
            self._kernels[id(schedule)] = self._emit(self.unit, node, schedule)
        return self._kernels[id(schedule)]
