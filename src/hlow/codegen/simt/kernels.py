"""The builders of a grid's launches: what each thread runs, and where it finds its arrays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.kernels import Kernel, LaunchBuilder
from hlow.codegen.simt.accesses import below
from hlow.errors import HlowError
from hlow.kernel.grid import Grid, GridLaunch
from hlow.kernel.ir import I8, I32, Value
from hlow.nests import index as ix
from hlow.nests.index import Index, Var
from hlow.nests.ir import Array, Indices
from hlow.schedule.simt.launch import LaunchSchedule, NestsLaunch
from hlow.schedule.simt.tiles import SharedArray

_MOST_BLOCKS = 2**31 - 1
ROW = Var(1 << 20, "row")  # which of its block's rows a point is in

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


class NestsTask(GridTask):
    """A fusion's arrays are in its operands and results, in workspaces, or in a block's shared memory."""

    def __init__(self, kernel: GridKernel, launch: NestsLaunch) -> None:
        super().__init__(kernel, kernel.node.name, launch)
        self.thread = below(self.thread_id, self.threads)
        self.written = {array for nest in launch.nests for array, _ in nest.writes()}
        self.since = self.mark()  # what the current nest reads has not changed after this
        self._tiles: dict[str, tuple[Value, tuple[int, ...]]] = {}
        self._scratch: Value | None = None

    def pointer(self, array: Array) -> Value:
        if array.name in self._tiles:
            return self._tiles[array.name][0]
        return self.named(array.name)

    def address(self, array: Array, indices: Indices) -> Index:
        if array.name in self._tiles:
            return ix.combine((ix.of(ROW), *indices), self._tiles[array.name][1])
        return array.address(indices)

    def keep_in_block(self, array: SharedArray) -> None:
        assert self._scratch is None
        self._tiles[array.name] = self.shared(I8, array.nbytes), array.strides

    def scratch(self, nbytes: int) -> Value:
        """The same shared memory each time. It comes last, so that it can grow."""
        if self._scratch is None:
            self._scratch = self.shared(I8, nbytes)
        self.shared_bytes = max(self.shared_bytes, self._scratch.detail + nbytes)
        return self._scratch
