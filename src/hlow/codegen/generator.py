"""Makes the kernel for each node of a fused module, once for all nodes of equal structure."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Generic, TypeVar

from hlow.codegen.kernels import Kernel, Workspace
from hlow.codegen.simd.fusion import fusion_kernel
from hlow.codegen.simd.library import library_kernel
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.kernel.ir import Unit
from hlow.schedule.base import Schedule
from hlow.schedule.scheduler import Schedules, identity
from hlow.schedule.simd.fusions import TiledFusion

K = TypeVar("K", bound=Kernel)


class BaseGenerator(ABC, Generic[K]):
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._by_node: dict[Node, K] = {}
        self._by_structure: dict[Hashable, K] = {}

    def kernel(self, node: Node) -> K:
        if node not in self._by_node:
            key = identity(node)
            if key not in self._by_structure:
                kernel = self._by_structure[key] = self._generate(node)
                for result, operand in kernel.updates.items():
                    kernel.may_overwrite.setdefault(result, [operand])
            self._by_node[node] = self._by_structure[key]
        return self._by_node[node]

    @abstractmethod
    def _generate(self, node: Node) -> K: ...

    def needs(self, node: Node) -> Schedule:
        kernel = self.kernel(node)
        workspaces = tuple(resource for resource in kernel.resources if isinstance(resource, Workspace))
        return Schedule(updates=kernel.updates, may_overwrite=kernel.may_overwrite, workspaces=workspaces)


class Generator:
    """For cores with vectors."""

    def __init__(self, unit: Unit, schedules: Schedules) -> None:
        self.unit, self.schedules = unit, schedules
        self._kernels: dict[int, Kernel] = {}

    def kernel(self, node: Node) -> Kernel:
        schedule = self.schedules.of(node)
        if id(schedule) not in self._kernels:
            if isinstance(schedule, TiledFusion):
                self._kernels[id(schedule)] = fusion_kernel(self.unit, node, schedule)
            else:
                self._kernels[id(schedule)] = library_kernel(self.unit, node, schedule)
        return self._kernels[id(schedule)]
