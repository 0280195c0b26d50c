"""Where a fusion's arrays are: in its operands and results, in workspaces, or in a block's shared memory."""

from __future__ import annotations

from hlow.codegen.simt.accesses import below
from hlow.codegen.simt.kernels import GridTask
from hlow.kernel.ir import I8, Value
from hlow.nests import index as ix
from hlow.nests.index import Index, Var
from hlow.nests.ir import Array, Indices
from hlow.schedule.simt.launch import NestsLaunch
from hlow.schedule.simt.tiles import SharedArray

ROW = Var(1 << 20, "row")  # which of its block's rows a point is in


class LaunchScope:
    """One launch's builder, and the arrays as that launch sees them."""

    def __init__(self, b: GridTask, launch: NestsLaunch) -> None:
        self.b = b
        self.thread = below(b.thread_id, b.threads)
        self.written = {array for nest in launch.nests for array, _ in nest.writes()}
        self.since = b.mark()  # what the current nest reads has not changed after this
        self._tiles: dict[str, tuple[Value, tuple[int, ...]]] = {}
        self._scratch: Value | None = None

    def pointer(self, array: Array) -> Value:
        if array.name in self._tiles:
            return self._tiles[array.name][0]
        return self.b.named(array.name)

    def address(self, array: Array, indices: Indices) -> Index:
        if array.name in self._tiles:
            return ix.combine((ix.of(ROW), *indices), self._tiles[array.name][1])
        return array.address(indices)

    def keep_in_block(self, array: SharedArray) -> None:
        assert self._scratch is None
        self._tiles[array.name] = self.b.shared(I8, array.nbytes), array.strides

    def scratch(self, nbytes: int) -> Value:
        """The same shared memory each time. It comes last, so that it can grow."""
        if self._scratch is None:
            self._scratch = self.b.shared(I8, nbytes)
        self.b.shared_bytes = max(self.b.shared_bytes, self._scratch.detail + nbytes)
        return self._scratch
