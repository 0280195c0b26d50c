"""What code generation for a grid makes of one HLO node."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.kernels import Kernel, LaunchBuilder
from hlow.errors import HlowError
from hlow.kernel.grid import Grid, GridLaunch
from hlow.kernel.ir import I32, Value
from hlow.schedule.simt.launch import LaunchSchedule

_MOST_BLOCKS = 2**31 - 1

GridKernel = Kernel[GridLaunch]


class GridTask(Grid, LaunchBuilder):
    """What each thread of a grid runs."""

    def __init__(self, kernel: GridKernel, name: str, launch: LaunchSchedule) -> None:
        super().__init__(kernel.unit, name, launch.threads)
        self.kernel, self.function.origin = kernel, kernel.node
        self.blocks, self._resident = launch.blocks, launch.resident

    @contextmanager
    def shared_out(self, count: Value | int) -> Iterator[Value]:
        """Yields each i32 below `count` in one thread, with neighbours in neighbouring threads."""
        with self.loop(self.thread_id, count, self.threads) as number:
            yield self.resize(number, I32, False)

    def launch(self) -> None:
        """Adds the finished function to the kernel."""
        if self.blocks > _MOST_BLOCKS:
            needs = f"kernel {self.function.name} needs {self.blocks:,} blocks"
            raise HlowError(f"{needs}, and a launch takes {_MOST_BLOCKS:,}")
        self.kernel.launches.append(self.finish(self.blocks, self._resident))
