"""Where a fusion's arrays are: in its operands and results, in workspaces, or in a block's shared memory."""

from __future__ import annotations

from collections.abc import Iterable

from hlow.codegen.kernels import Workspace
from hlow.codegen.simt.accesses import below
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.hlo.ir import Node
from hlow.kernel.ir import I8, Unit, Value
from hlow.nests import index as ix
from hlow.nests.index import Index, Var
from hlow.nests.ir import Array, Indices, Nest, Nests
from hlow.target.gpu import Gpu

ROW = Var(1 << 20)  # which of its block's rows a point is in


class Fusion:
    """What the launches of one fusion share."""

    def __init__(self, unit: Unit, node: Node, found: Nests) -> None:
        assert isinstance(unit.machine, Gpu)
        self.unit, self.gpu, self.node = unit, unit.machine, node
        self.kernel = GridKernel(updates=found.updates)
        self.places = {array: n for n, array in enumerate(found.operands + found.results)}
        self.workspaces: dict[Array, Workspace] = {}


class Site:
    """One launch, which runs these nests."""

    def __init__(self, fusion: Fusion, nests: Iterable[Nest], threads: int) -> None:
        self.fusion = fusion
        self.b = GridTask(fusion.unit, fusion.node.name, fusion.node, fusion.kernel, threads)
        self.thread = below(self.b.thread_id, threads)
        self.written = {array for nest in nests for array, _ in nest.writes()}
        self.since = self.b.mark()  # what the current nest reads has not changed after this
        self._tiles: dict[Array, tuple[Value, tuple[int, ...]]] = {}
        self._scratch: Value | None = None

    def pointer(self, array: Array) -> Value:
        fusion = self.fusion
        if array in self._tiles:
            return self._tiles[array][0]
        if array in fusion.places:
            return self.b.buffer(fusion.places[array])
        return self.b.resource(fusion.workspaces.setdefault(array, Workspace(array.name, array.shape.nbytes)))

    def address(self, array: Array, indices: Indices) -> Index:
        if array in self._tiles:
            return ix.combine((ix.of(ROW), *indices), self._tiles[array][1])
        return array.address(indices)

    def keep_in_block(self, array: Array, nbytes: int, strides: tuple[int, ...]) -> None:
        """The strides are for `ROW`, and then for the array's indices."""
        assert self._scratch is None
        self._tiles[array] = self.b.shared(I8, nbytes), strides

    def scratch(self, nbytes: int) -> Value:
        """The same shared memory each time. It comes last, so that it can grow."""
        if self._scratch is None:
            self._scratch = self.b.shared(I8, nbytes)
        self.b.shared_bytes = max(self.b.shared_bytes, self._scratch.detail + nbytes)
        return self._scratch
