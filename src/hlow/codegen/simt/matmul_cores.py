"""Multiplies two panels in shared memory into sums in registers: with plain arithmetic or tensor cores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from hlow.codegen.simt.accesses import locate, read
from hlow.codegen.simt.kernels import NestsTask
from hlow.hlo import dtypes
from hlow.kernel import formats
from hlow.kernel.builder import get_all, set_all
from hlow.kernel.ir import F32, I16, Value
from hlow.kernel.scalar import multiply_add
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.schedule.simt.matmul import MatmulLaunch, Panel
from hlow.target.gpu import ALIGNMENT


class DoubleBuffer(NamedTuple):
    """A panel's shared memory. One stage fills while the other is used."""

    pointer: Value
    panel: Panel

    def address(self, stage: Index, line: Index, k: Index) -> Index:
        strides = (self.panel.pitch, 1) if self.panel.is_depth_minor else (1, self.panel.pitch)
        return ix.combine((stage, line, k), (self.panel.stage_size, *strides))


class Core(ABC):
    """The block's threads hold a tile of sums between them. They start at zero."""

    def __init__(self, b: NestsTask, launch: MatmulLaunch) -> None:
        self.b, self.tile, self.unit = b, launch.tile, launch.unit
        self.element = formats.storage_type(dtypes.BY_NAME[launch.unit.left])
        self.left, self.right = (
            DoubleBuffer(b.shared(self.element, 2 * panel.stage_size), panel)
            for panel in (launch.left, launch.right)
        )
        self._start(b.thread)

    @abstractmethod
    def _start(self, thread: Index) -> None: ...

    @abstractmethod
    def multiply(self, stage: Index) -> None: ...

    @abstractmethod
    def sums(self) -> Iterator[tuple[Index, Index, list[Value]]]:
        """The thread's sums, in aligned runs along a row: the row, the first column, and the values."""


class PlainCore(Core):
    """Each thread adds up outer products. Its rows and columns come in vectors, next to its neighbours'."""

    def _lines(self, side: int, split: int, own: Index) -> tuple[list[Index], int]:
        run = min(side // split, ALIGNMENT // self.element.nbytes)
        return [own * run + first + n for first in range(0, side, split * run) for n in range(run)], run

    def _start(self, thread: Index) -> None:
        down, across = self.tile.workers_down, self.tile.workers_across
        self.own_rows, _ = self._lines(self.tile.rows, down, thread // across)
        self.own_columns, self.run = self._lines(self.tile.columns, across, thread % across)
        self.totals = [[self.b.variable(0, self.element) for _ in self.own_columns] for _ in self.own_rows]

    def multiply(self, stage: Index) -> None:
        b, sums = self.b, [get_all(row) for row in self.totals]
        for k in map(ix.constant, range(self.tile.depth)):
            xs, ys = (
                read(b, stages.pointer, self.element, [stages.address(stage, line, k) for line in lines])
                for stages, lines in ((self.left, self.own_rows), (self.right, self.own_columns))
            )
            sums = [[multiply_add(b, x, y, total) for y, total in zip(ys, row)] for x, row in zip(xs, sums)]
        for totals, row in zip(self.totals, sums):
            set_all(totals, row)

    def sums(self) -> Iterator[tuple[Index, Index, list[Value]]]:
        for row, totals in zip(self.own_rows, self.totals):
            for n in range(0, len(totals), self.run):
                yield row, self.own_columns[n], get_all(totals[n : n + self.run])


class TensorCore(Core):
    """Each warp takes a rectangle of the tile, in fragments of 16 x 8 sums, from f16 or bf16 panels."""

    def _start(self, thread: Index) -> None:
        warp, self.lane = thread // self.b.gpu.warp, thread % self.b.gpu.warp
        across = self.tile.workers_across
        height, width = self.tile.rows // self.tile.workers_down, self.tile.columns // across
        self.own_rows = [warp // across * height + n for n in range(0, height, self.unit.rows)]
        self.own_columns = [warp % across * width + n for n in range(0, width, self.unit.warp_columns)]
        self.totals = [
            [[self.b.variable(0, F32) for _ in range(4)] for _ in self.own_columns] for _ in self.own_rows
        ]

    def _fragment(self, stages: DoubleBuffer, stage: Index, line: Index, k: int) -> list[Value]:
        """A square of 16, as the words of `Grid.mma`'s first operand."""
        within, lower, deeper = self.lane % 8, self.lane // 8 % 2 * 8, self.lane // 16 * 8 + k
        is_depth_minor = stages.panel.is_depth_minor
        place = (line + lower + within, deeper) if is_depth_minor else (line + lower, deeper + within)
        row = locate(self.b, stages.pointer, I16, stages.address(stage, *place))
        return self.b.load_matrices(row, transposed=not is_depth_minor)

    def multiply(self, stage: Index) -> None:
        for k in range(0, self.tile.depth, self.unit.warp_depth):
            squares = [self._fragment(self.right, stage, column, k) for column in self.own_columns[::2]]
            ys = [words[half::2] for words in squares for half in range(2)]
            for row, fragments in zip(self.own_rows, self.totals):
                x = self._fragment(self.left, stage, row, k)
                for y, totals in zip(ys, fragments):
                    set_all(totals, self.b.mma(self.unit.left, x, y, get_all(totals)))

    def sums(self) -> Iterator[tuple[Index, Index, list[Value]]]:
        for row, fragments in zip(self.own_rows, self.totals):
            for half in range(2):
                for column, totals in zip(self.own_columns, fragments):
                    pair = get_all(totals[2 * half : 2 * half + 2])
                    yield row + self.lane // 4 + 8 * half, column + self.lane % 4 * 2, pair


# By the instruction of the matrix unit.
CORES: dict[str, type[Core]] = {"multiply-add": PlainCore, "mma": TensorCore}
