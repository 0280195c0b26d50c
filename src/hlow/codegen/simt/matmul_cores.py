"""Multiplies two panels in shared memory into sums in registers: with plain arithmetic or tensor cores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from hlow.codegen.simt.accesses import locate, read
from hlow.codegen.simt.site import Site
from hlow.hlo.dtypes import DType
from hlow.kernel import formats
from hlow.kernel.ir import F32, I16, Value
from hlow.kernel.scalar import multiply_add
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.target.gpu import ALIGNMENT


class Panel(NamedTuple):
    """Two stages of an operand's tile, of `side` rows or columns. One fills while the other is used."""

    pointer: Value
    side: int
    depth: int
    pitch: int
    is_depth_minor: bool

    @property
    def stage_size(self) -> int:
        return self.pitch * (self.side if self.is_depth_minor else self.depth)

    def address(self, stage: Index, line: Index, k: Index) -> Index:
        strides = (self.pitch, 1) if self.is_depth_minor else (1, self.pitch)
        return ix.combine((stage, line, k), (self.stage_size, *strides))


class Core(ABC):
    """The block's threads hold a tile of `rows` x `columns` sums between them."""

    # Side of a tile -> among how many threads or warps it is split: for the rows, and for the columns.
    ROW_SPLITS: ClassVar[dict[int, int]]
    COLUMN_SPLITS: ClassVar[dict[int, int]]
    WORKER_THREADS: ClassVar[int]
    PRODUCTS_A_CYCLE: ClassVar[int]  # of a multiprocessor
    LOAD_COST: ClassVar[int]  # of bringing in one element, counted in products

    def __init__(self, dtype: DType, rows: int, columns: int) -> None:
        self.dtype, self.rows, self.columns = dtype, rows, columns
        self.element = formats.storage_type(dtype)
        self.splits = self.ROW_SPLITS[rows], self.COLUMN_SPLITS[columns]
        self.threads = self.splits[0] * self.splits[1] * self.WORKER_THREADS

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @property
    def most_shared_bytes(self) -> int:
        padding = ALIGNMENT // self.element.nbytes
        return sum(
            2 * self.element.nbytes * self._most_elements(side, padding) for side in (self.rows, self.columns)
        )

    def _most_elements(self, side: int, padding: int) -> int:
        return self.depth * (side + padding)

    def panel(self, site: Site, side: int, is_depth_minor: bool) -> Panel:
        """Lines are padded by one vector, so that consecutive ones start in different banks."""
        lines, length = (side, self.depth) if is_depth_minor else (self.depth, side)
        pitch = length + ALIGNMENT // self.element.nbytes
        return Panel(site.b.shared(self.element, 2 * lines * pitch), side, self.depth, pitch, is_depth_minor)

    @abstractmethod
    def start(self, site: Site) -> None: ...

    @abstractmethod
    def multiply(self, site: Site, left: Panel, right: Panel, stage: Index) -> None: ...

    @abstractmethod
    def sums(self) -> Iterator[tuple[Index, Index, list[Value]]]:
        """The thread's sums, in aligned runs along a row: the row, the first column, and the values."""


class PlainCore(Core):
    """Each thread adds up outer products. Its rows and columns come in vectors, next to its neighbours'."""

    ROW_SPLITS = COLUMN_SPLITS = {16: 8, 32: 8, 64: 16, 128: 16}
    WORKER_THREADS, PRODUCTS_A_CYCLE, LOAD_COST = 1, 128, 16

    @property
    def depth(self) -> int:
        return 8 if max(self.rows, self.columns) * self.element.nbytes >= 512 else 16

    def panel(self, site: Site, side: int, is_depth_minor: bool) -> Panel:
        return super().panel(site, side, is_depth_minor=False)

    def _lines(self, side: int, split: int, own: Index) -> tuple[list[Index], int]:
        run = min(side // split, ALIGNMENT // self.element.nbytes)
        return [own * run + first + n for first in range(0, side, split * run) for n in range(run)], run

    def start(self, site: Site) -> None:
        down, across = self.splits
        self.own_rows, _ = self._lines(self.rows, down, site.thread // across)
        self.own_columns, self.run = self._lines(self.columns, across, site.thread % across)
        self.totals = [[site.b.variable(0, self.element) for _ in self.own_columns] for _ in self.own_rows]

    def multiply(self, site: Site, left: Panel, right: Panel, stage: Index) -> None:
        b, sums = site.b, [[total.get() for total in row] for row in self.totals]
        for k in map(ix.constant, range(self.depth)):
            xs, ys = (
                read(b, panel.pointer, self.element, [panel.address(stage, line, k) for line in lines])
                for panel, lines in ((left, self.own_rows), (right, self.own_columns))
            )
            sums = [[multiply_add(b, x, y, total) for y, total in zip(ys, row)] for x, row in zip(xs, sums)]
        for totals, row in zip(self.totals, sums):
            for total, value in zip(totals, row):
                total.set(value)

    def sums(self) -> Iterator[tuple[Index, Index, list[Value]]]:
        for row, totals in zip(self.own_rows, self.totals):
            for n in range(0, len(totals), self.run):
                yield row, self.own_columns[n], [total.get() for total in totals[n : n + self.run]]


class TensorCore(Core):
    """Each warp takes a rectangle of the tile, in fragments of 16 x 8 sums, from f16 or bf16 panels."""

    ROW_SPLITS = {16: 1, 32: 2, 64: 2, 128: 2}
    COLUMN_SPLITS = {16: 1, 32: 2, 64: 4, 128: 4}
    WORKER_THREADS, PRODUCTS_A_CYCLE, LOAD_COST = 32, 1024, 48

    @property
    def depth(self) -> int:
        return 32

    def _most_elements(self, side: int, padding: int) -> int:
        return side * self.depth + padding * max(side, self.depth)

    def start(self, site: Site) -> None:
        (down, across), warp = self.splits, site.thread // 32
        self.lane = site.thread % 32
        height, width = self.rows // down, self.columns // across
        self.own_rows = [warp // across * height + n for n in range(0, height, 16)]
        self.own_columns = [warp % across * width + n for n in range(0, width, 8)]
        self.totals = [
            [[site.b.variable(0, F32) for _ in range(4)] for _ in self.own_columns] for _ in self.own_rows
        ]

    def _fragment(self, site: Site, panel: Panel, stage: Index, line: Index, k: int) -> list[Value]:
        """A square of 16, as the words of `Grid.mma`'s first operand."""
        within, lower, deeper = self.lane % 8, self.lane // 8 % 2 * 8, self.lane // 16 * 8 + k
        place = (line + lower + within, deeper) if panel.is_depth_minor else (line + lower, deeper + within)
        row = locate(site.b, panel.pointer, I16, panel.address(stage, *place))
        return site.b.load_matrices(row, transposed=not panel.is_depth_minor)

    def multiply(self, site: Site, left: Panel, right: Panel, stage: Index) -> None:
        for k in range(0, self.depth, 16):
            squares = [self._fragment(site, right, stage, column, k) for column in self.own_columns[::2]]
            ys = [words[half::2] for words in squares for half in range(2)]
            for row, fragments in zip(self.own_rows, self.totals):
                x = self._fragment(site, left, stage, row, k)
                for y, totals in zip(ys, fragments):
                    sums = site.b.mma(self.dtype.name, x, y, [total.get() for total in totals])
                    for total, value in zip(totals, sums):
                        total.set(value)

    def sums(self) -> Iterator[tuple[Index, Index, list[Value]]]:
        for row, fragments in zip(self.own_rows, self.totals):
            for half in range(2):
                for column, totals in zip(self.own_columns, fragments):
                    pair = [total.get() for total in totals[2 * half : 2 * half + 2]]
                    yield row + self.lane // 4 + 8 * half, column + self.lane % 4 * 2, pair
