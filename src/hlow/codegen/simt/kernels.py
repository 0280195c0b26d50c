"""What code generation for a grid makes of one HLO node."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlow.codegen.kernels import Table, Workspace
from hlow.errors import HlowError
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.kernel.grid import Grid, GridLaunch
from hlow.kernel.ir import VOID, Block, Function, Unit, Value
from hlow.schedule.base import Schedule

_MOST_BLOCKS = 2**31 - 1


@dataclass(eq=False)
class GridKernel:
    """Launches that run in turn; there may be none. Their `buffers` count through the operands' arrays, the
    results', then the resources.

    Arrays are row-major. `updates` and `may_overwrite` are as in `codegen.kernels.Kernel`.
    """

    launches: list[GridLaunch] = field(default_factory=list)
    resources: list[Workspace | Table] = field(default_factory=list)
    updates: dict[int, int] = field(default_factory=dict)
    may_overwrite: dict[int, list[int]] = field(default_factory=dict)

    @staticmethod
    def of(schedule: Schedule) -> GridKernel:
        """With no launches yet. Its first resources are the schedule's workspaces."""
        reusable = {result: list(operands) for result, operands in schedule.reusable.items()}
        return GridKernel(
            resources=list(schedule.workspaces), updates=dict(schedule.updates), may_overwrite=reusable
        )


def routine_kernel(node: Node) -> GridKernel:
    """A launch with no threads and no code, which the device knows by its name."""
    count = sum(len(leaves(x.shape)) for x in (*node.operands, node))
    routine = Function(node.attrs["target"], VOID, Block(None, conditional=False))
    return GridKernel([GridLaunch(routine, 0, 0, 0, False, tuple(range(count)))])


class GridTask(Grid):
    """Builds the function of one launch of `kernel`."""

    def __init__(self, unit: Unit, name: str, node: Node, kernel: GridKernel, threads: int) -> None:
        super().__init__(unit, name, threads)
        self.kernel, self.function.origin = kernel, node
        self._operand_count = sum(len(leaves(operand.shape)) for operand in node.operands)
        self._array_count = self._operand_count + len(leaves(node.shape))

    def operand(self, index: int) -> Value:
        return self.buffer(index)

    def result(self, index: int = 0) -> Value:
        return self.buffer(self._operand_count + index)

    def resource(self, resource: Workspace | Table) -> Value:
        """The address of a resource. Pass the same object in each launch that shares it."""
        resources = self.kernel.resources
        if not any(resource is known for known in resources):
            resources.append(resource)
        return self.buffer(self._array_count + [resource is known for known in resources].index(True))

    def launch(self, blocks: int, resident: int = 1) -> None:
        """Adds the finished function to the kernel."""
        if blocks > _MOST_BLOCKS:
            raise HlowError(
                f"kernel {self.function.name} needs {blocks:,} blocks, and a launch takes {_MOST_BLOCKS:,}"
            )
        self.kernel.launches.append(self.finish(blocks, resident))
