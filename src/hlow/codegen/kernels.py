"""What code generation makes of one HLO node."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Function, Unit, Value
from hlow.schedule.base import MEMO_BYTES, Workspace
from hlow.target.machine import PARALLEL_CYCLES


def clear_memo(b: Builder, scratch: Value) -> None:
    b.store(b.constant(0, I64.times(MEMO_BYTES // 8)), scratch)


class Table(NamedTuple):
    """Constant data."""

    data: np.ndarray[Any, Any]


class External(NamedTuple):
    """An address that is looked up when the program is loaded: `provider` knows it as `name`."""

    provider: str
    name: str


class Status(NamedTuple):
    """An i32 that is zero while all is well. The program stops after a kernel that sets it."""


Resource = Workspace | Table | External | Status


class Launch(NamedTuple):
    """Runs function(buffers, task, scratch) for each task, in any order and on any thread."""

    function: Function
    tasks: int = 1
    cycles: float = 0  # a rough estimate, for all tasks together

    @property
    def parallel(self) -> bool:
        return self.tasks > 1 and self.cycles >= PARALLEL_CYCLES


@dataclass(eq=False)
class Kernel:
    """Launches that run in turn. `buffers` points to the operands' arrays, the results', then the resources.

    Arrays are row-major and aligned to their element. The first resources are the schedule's workspaces.
    """

    launches: list[Launch] = field(default_factory=list)
    resources: list[Resource] = field(default_factory=list)
    scratch_bytes: int = 0  # for each thread, after the memo


class Task(Builder):
    """Builds the function of one launch of `kernel`."""

    def __init__(self, unit: Unit, name: str, node: Node, kernel: Kernel) -> None:
        super().__init__(unit, name, [POINTER, I64, POINTER])
        self.kernel, self.function.origin = kernel, node
        self._buffers, self.number, self.memo = self.parameters
        self._start = self.mark()
        self._operand_count = sum(len(leaves(operand.shape)) for operand in node.operands)
        self._array_count = self._operand_count + len(leaves(node.shape))

    def operand(self, index: int) -> Value:
        return self.load(POINTER, self._buffers, index, since=self._start)

    def result(self, index: int = 0) -> Value:
        return self.operand(self._operand_count + index)

    def resource(self, resource: Resource) -> Value:
        """The address of a resource. Pass the same object in each launch that shares it."""
        resources = self.kernel.resources
        if not any(resource is known for known in resources):
            resources.append(resource)
        return self.operand(self._array_count + [resource is known for known in resources].index(True))

    def scratch(self, offset: int, nbytes: int = 0) -> Value:
        """Memory of this thread's own. Offset 0 is aligned to 64 bytes."""
        self.kernel.scratch_bytes = max(self.kernel.scratch_bytes, offset + nbytes)
        return self.offset(self.memo, MEMO_BYTES + offset)

    def launch(self, tasks: int = 1, cycles: float = 0) -> None:
        """Adds the finished function to the kernel. `cycles` estimates the work of all tasks together."""
        self.kernel.launches.append(Launch(self.function, tasks, cycles))
