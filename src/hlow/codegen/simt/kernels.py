"""What code generation for a grid makes of one HLO node."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlow.codegen.kernels import Table
from hlow.errors import HlowError
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.kernel.grid import Grid, GridLaunch
from hlow.kernel.ir import Unit, Value
from hlow.schedule.base import Schedule, Workspace
from hlow.schedule.simt.launch import LaunchSchedule

_MOST_BLOCKS = 2**31 - 1


@dataclass(eq=False)
class GridKernel:
    """Launches that run in turn; there may be none. Their `buffers` count through the operands' arrays, the
    results', then the resources. Arrays are row-major.
    """

    resources: list[Workspace | Table]
    launches: list[GridLaunch] = field(default_factory=list)

    @staticmethod
    def of(schedule: Schedule) -> GridKernel:
        """With no launches yet. Its first resources are the schedule's workspaces."""
        assert len({each.name for each in schedule.workspaces}) == len(schedule.workspaces)
        return GridKernel(list(schedule.workspaces))


class GridTask(Grid):
    """Builds the function of one launch of `kernel`."""

    def __init__(self, unit: Unit, name: str, node: Node, kernel: GridKernel, launch: LaunchSchedule) -> None:
        super().__init__(unit, name, launch.threads)
        self.kernel, self.function.origin = kernel, node
        self.blocks, self._resident = launch.blocks, launch.resident
        self._operand_count = sum(len(leaves(operand.shape)) for operand in node.operands)
        self._array_count = self._operand_count + len(leaves(node.shape))

    def operand(self, index: int) -> Value:
        return self.buffer(index)

    def result(self, index: int = 0) -> Value:
        return self.buffer(self._operand_count + index)

    def workspace(self, name: str) -> Value:
        """The address of one of the schedule's workspaces."""
        names = [each.name for each in self.kernel.resources if isinstance(each, Workspace)]
        return self.buffer(self._array_count + names.index(name))

    def resource(self, table: Table) -> Value:
        """The address of constant data. Pass the same object in each launch that shares it."""
        resources = self.kernel.resources
        if not any(table is known for known in resources):
            resources.append(table)
        return self.buffer(self._array_count + [table is known for known in resources].index(True))

    def launch(self) -> None:
        """Adds the finished function to the kernel."""
        if self.blocks > _MOST_BLOCKS:
            needs = f"kernel {self.function.name} needs {self.blocks:,} blocks"
            raise HlowError(f"{needs}, and a launch takes {_MOST_BLOCKS:,}")
        self.kernel.launches.append(self.finish(self.blocks, self._resident))
