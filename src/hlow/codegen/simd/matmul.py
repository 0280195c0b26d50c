"""Schedules a sum of products as register tiles: any dot or convolution.

For each block of the depth, one panel of the right factor stays in the first cache while the rows of the left
factor come from the second. Each factor is packed if that pays, and otherwise read where it lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hlow.codegen.simd import microkernel
from hlow.codegen.simd.axes import Axis, blocks, volume
from hlow.codegen.simd.factors import locate, pack
from hlow.codegen.simd.microkernel import LINE_BYTES, Prefetch, Unpacked
from hlow.codegen.simd.points import Environment, Place, Point, Site
from hlow.codegen.simd.product import Product
from hlow.codegen.simd.transpose import SHORTEST_SIDE
from hlow.codegen.simd.walker import Walker
from hlow.hlo import dtypes, ops
from hlow.hlo.shapes import ArrayShape, row_major_strides
from hlow.kernel.ir import BOOL, I64, POINTER, Value
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.nests.ir import Apply, Array, Constant, Load, Nest, Packed
from hlow.target.machine import Machine
from hlow.target.matrix_units import (
    MAX_ROWS,
    MOST_KEPT_WHOLE_BYTES,
    most_kept_bytes,
)

BLOCK_DEPTH = 256
# With this few rows, memory sets the pace, and it is quickest over a few long rows of the right factor.
STREAMED_ROWS = 56
_STREAMED_DEPTHS = 12, 48  # More rows leave more time to fetch the next block, so it can be deeper.
_MOST_TAPS = 49
_PACKED_PANELS = 3  # with fewer, packing the left factor costs more than it saves
_NEAR_BYTES = 256  # a longer step along the depth defeats the caches


class Memory(NamedTuple):
    """Scratch for a matmul: `brief` lasts while it runs, `lasting` from one tile to the next."""

    brief: Callable[[int], Value]
    lasting: Callable[[int], Value]
    # Whether what the previous tile packed is not this one's right factor; None if it never is.
    is_stale: Callable[[], Value] | None


class MatmulOrder(NamedTuple):
    """All that decides the bits of a result."""

    depths: tuple[int, ...]  # the sizes of the depth's axes
    block: int  # about how much of the depth is summed before it is added to the result
    streams: bool
    flushes: bool  # subnormals to zero


def room_to_keep(nest: Nest, machine: Machine) -> int:
    minor = [variable for variable in nest.variables if variable not in nest.reduced][-1]
    return most_kept_bytes(machine) if minor in nest.tiled else MOST_KEPT_WHOLE_BYTES


def _terms(index: Index, axes: Sequence[Axis]) -> Index:
    variables = {axis.variable for axis in axes}
    return Index({atom: factor for atom, factor in index.terms.items() if atom.variables & variables})


class MatmulEmitter(Product):
    def __init__(self, site: Site, nest: Nest, memory: Memory, like: MatmulOrder | None = None) -> None:
        """With `like`, it sums as another tiling of the nest does, whatever would suit this one best."""
        super().__init__(site, nest)
        self.memory, self.room = memory, room_to_keep(nest, site.b.machine)
        self.parts = len(self.right.args) if isinstance(self.right, Packed) else 1
        if self.unit.flips_left:
            bias = Constant(np.int32(-0x7F7F7F80), dtypes.S32)
            self.left = Apply(ops.XOR, {}, dtypes.S32, [self.left, bias])
        if (left := self._address(self.left)) is not None:
            self.depths.sort(key=lambda axis: -abs(left.terms.get(axis.variable, 0)))
        self.stored_depths = self._in_stored_order()
        self.column_step, self.depth_step = self._steps()
        self.lanes = self.unit.lanes(self.b.machine, self.column.size)
        self.width = self.unit.panel_width(self.b.machine, self.all_rows, self.column.variable.extent)
        self.is_possible = self.lanes > 1 and self.has_minor_column
        self.like = like

    def _in_stored_order(self) -> list[Axis]:
        """The depth's axes. A filter may have its few taps innermost, and then each block takes them all."""
        if (address := self._address(self.source)) is None or address.stride(self.column.variable) == 1:
            return self.depths
        order = sorted(self.depths, key=lambda axis: -abs(address.terms.get(axis.variable, 0)))
        return order if order[0] is self.depths[-1] and volume(order[1:]) <= _MOST_TAPS else self.depths

    def _steps(self) -> tuple[int | None, int | None]:
        """The right factor's step along the column, and along the depth if its axes make one even run."""
        if (address := self._address(self.source)) is None:
            return None, None
        steps = [address.stride(axis.variable) for axis in self.stored_depths]
        runs = row_major_strides(tuple(axis.size for axis in self.stored_depths))
        is_even = steps[-1] is not None and steps == [steps[-1] * run for run in runs]
        return address.stride(self.column.variable), steps[-1] if is_even else None

    def _depth_block_sizes(self, room: int) -> list[int]:
        *taps, channels = self.depths
        if self.stored_depths != self.depths:
            most = max(int(1.34 * room) // volume(taps), 2 * SHORTEST_SIDE)
            if fitting := [size for size in range(SHORTEST_SIDE, most + 1) if channels.size % size == 0]:
                return [*(axis.size for axis in taps), fitting[-1]]
        sizes = []
        for axis in reversed(self.depths):
            even = math.ceil(axis.size / math.ceil(axis.size / int(1.34 * room)))
            size = min(-(-even // 16) * 16, axis.size) if even >= 64 else even
            sizes.append(size if axis.is_whole else next(n for n in range(size, 0, -1) if axis.size % n == 0))
            room = max(room // axis.size, 1)  # One, after an axis that is cut.
        return sizes[::-1]

    # Packing

    def _packed(self, axes: Sequence[Axis], last_size: int) -> Array:
        return Array("t", ArrayShape(self.left.dtype, (*(axis.size for axis in axes[:-1]), last_size)))

    def _left_in_place(self, block_depth: int) -> Index | None:
        """The left factor's address, if it is a sum of one offset for the batch, the row and the depth."""
        address = self._address(self.left)
        step = address.stride(self.depths[-1].variable) if address else None
        if address is None or step is None:
            return None
        step_bytes = abs(step) * self.element.nbytes
        is_far = step_bytes > _NEAR_BYTES and step_bytes * block_depth > self.b.machine.l1_bytes
        if is_far and volume([*self.outer_columns, self.column]) >= _PACKED_PANELS * self.width:
            return None
        roles = [{axis.variable for axis in axes} for axes in (self.batch, self.rows, self.depths)]
        return (
            address if all(any(atom.variables <= role for role in roles) for atom in address.terms) else None
        )

    def _arrange_left(self, sizes: Sequence[int]) -> None:
        self.packed_left: tuple[Array, Value] | None = None
        stays_in_l1 = self.order.streams and self.all_rows > MAX_ROWS
        address = None if stays_in_l1 else self._left_in_place(math.prod(sizes))
        if address is None:
            row_sizes, depth = tuple(axis.size for axis in self.rows), math.prod(sizes)
            line = LINE_BYTES // self.element.nbytes
            pitch = depth + line * (depth % (4 * line) == 0)  # Rows must not compete for a few cache sets.
            array = Array("t", ArrayShape(self.left.dtype, (*row_sizes, *sizes)))
            array.strides = (
                *(pitch * n for n in row_major_strides(row_sizes)),
                *row_major_strides(tuple(sizes)),
            )
            self.packed_left = array, self.memory.brief(volume(self.rows) * pitch * self.element.nbytes)
            address = array.address(tuple(ix.of(axis.variable) for axis in self.rows + self.depths))
        self.left_address = address

    @cached_property
    def right_step(self) -> int | None:
        """The right factor's step along the depth, if it is read in place."""
        depth_step = self.depth_step
        is_panel = depth_step is not None and 0 < depth_step <= self.width
        is_used_once = volume(self.rows) <= MAX_ROWS and not self.memory.is_stale
        is_cheap = is_used_once or self._right_span() <= self.b.machine.l1_bytes // 2
        return depth_step if self._is_right_direct() and (is_cheap or is_panel) else None

    def _is_right_direct(self) -> bool:
        return self.column_step == 1 and self.source is self.right

    def _right_span(self) -> int:
        return volume(self.depths) * abs(self.depth_step or 0) * (self.source or self.right).dtype.itemsize

    def _is_right_kept(self) -> bool:
        kept = volume([*self.batch, *self.outer_columns, *self.depths, self.column])
        return self.memory.is_stale is not None and kept * self.element.nbytes <= self.room

    @cached_property
    def order(self) -> MatmulOrder:
        machine, depths = self.b.machine, tuple(axis.size for axis in (*self.depths, *self.stored_depths))
        if self.like:
            return self.like._replace(depths=depths)
        is_wide = self.column_step == 1 and self.column.size >= 8 * self.width
        streams = is_wide and self._right_span() > machine.l2_bytes and self.all_rows <= STREAMED_ROWS
        is_resident = self._is_right_kept() and self._left_in_place(BLOCK_DEPTH) is not None
        is_deep = is_resident or self.right_step is not None
        shallow = min(max(self.all_rows * 3 // 2, _STREAMED_DEPTHS[0]), _STREAMED_DEPTHS[1])
        # AMD's cores multiply subnormals at full speed. Elsewhere, only a long call repays the change.
        is_long = volume(self.rows) * volume(self.depths) >= 2048
        flushes = self.total.is_float and is_long and "znver" not in machine.chip
        return MatmulOrder(depths, shallow if streams else BLOCK_DEPTH * (1 + is_deep), streams, flushes)

    def _arrange_right(self) -> list[int]:
        """Finds room for the right factor's panels, and returns the sizes of a block of the depth."""
        memory, itemsize = self.memory, self.element.nbytes
        self.packing_step = self.depth_step if self._is_right_direct() and self.right_step is None else None
        sizes = self._depth_block_sizes(self.order.block)
        self.panel_bytes, self.is_stale = math.prod(sizes) * self.width * itemsize, None
        if self.right_step is None:
            panels = volume(self.batch + self.outer_columns) * math.ceil(self.column.size / self.width)
            panels *= math.prod(math.ceil(axis.size / size) for axis, size in zip(self.depths, sizes))
            if memory.is_stale and self._is_right_kept() and panels * self.panel_bytes <= 4 * self.room:
                self.is_stale = memory.is_stale()
                self.panel = self.b.variable(memory.lasting(panels * self.panel_bytes))
            else:
                self.panel = self.b.variable(memory.brief(self.panel_bytes))
        return sizes

    def _right_panel(self, axes: Sequence[Axis], environment: Environment) -> tuple[Value, Unpacked]:
        b, null, source = self.b, self.b.constant(0, POINTER), self._address(self.right)
        if source is not None and isinstance(self.right, Load):
            origin = locate(self.site, self.right.array, source, axes, environment)
        if self.right_step is not None:
            return origin, Unpacked(null, 0)
        pointer = self.panel.get()
        if self.is_stale is not None:
            self.panel.set(b.offset(pointer, self.panel_bytes))
        if self.packing_step is not None:
            return pointer, Unpacked(
                origin if self.is_stale is None else b.select(self.is_stale, origin, null), self.packing_step
            )
        with nullcontext() if self.is_stale is None else b.if_(self.is_stale):
            target = self._packed(axes, self.width), pointer
            pack(self.site, self.right, axes, target, environment, self.memory.brief)
        return pointer, Unpacked(null, 0)

    def _prefetch(
        self, depths: Sequence[Axis], panel: Axis, environment: Environment, tiles: int
    ) -> Prefetch:
        """The right factor's next panel: along the tile's columns, down the depth, or in the next tile."""
        b, column, load = self.b, self.column, self.source
        column_step, depth_step = self.column_step, self.depth_step
        if (
            not load
            or not depth_step
            or not column_step
            or load.array.shape.nbytes <= b.machine.l2_bytes // 2
        ):
            return Prefetch(b.constant(0, POINTER), 0, 0, 0)
        itemsize, depth, row_step = load.dtype.itemsize, volume(depths) * self.parts, depth_step // self.parts
        address = self.site.loops.address(load.array, load.indices)
        if self.order.streams:  # The next block of the depth, row after row: memory delivers that fastest.
            done = (b.coerce(panel.start, I64) - column.start) * depth
            row, across = b.op("udiv", done, column.size), b.op("urem", done, column.size)
            origin = locate(self.site, load.array, address, [*depths, column], environment)
            start, step = b.offset(origin, (row + depth) * row_step * itemsize), row_step * itemsize
            lines = math.ceil(depth * self.width * itemsize / LINE_BYTES / tiles)
            return Prefetch(start, step, column.size * itemsize, lines, across * itemsize)
        following = b.constant(self.width * column_step)
        if self.outer_columns and column.size <= self.width:
            following = b.constant(address.terms.get(self.outer_columns[-1].variable, 0))
        elif volume(depths) < volume(self.depths):
            strides = (address.terms.get(axis.variable, 0) // depth_step for axis in depths)
            done = sum((b.coerce(axis.start, I64) * n for axis, n in zip(depths, strides)), b.constant(0))
            block = math.prod((axis.count for axis in depths), start=b.constant(1))
            below = block * depth_step + (b.coerce(column.start, I64) - panel.start) * column_step
            beyond = b.select(block + done < volume(self.depths), below, following - done * depth_step)
            following = b.select(b.coerce(panel.stop, I64) < column.stop, following, beyond)
        start = b.offset(
            locate(self.site, load.array, address, [*depths, panel], environment), following * itemsize
        )
        step, run, runs = (
            (row_step, self.width, depth) if column_step == 1 else (column_step, depth, self.width)
        )
        share = b.constant(math.ceil(runs * math.ceil(run * itemsize / LINE_BYTES) / tiles))
        share = share if self.is_stale is None else b.select(self.is_stale, share, 0)
        # A run that starts within a line shares that line with the current panel.
        start = b.offset(start, min(run * itemsize, LINE_BYTES) - 1 if column_step == 1 else 0)
        return Prefetch(start, step * itemsize, run * itemsize, share)

    # Loops

    def _offset_table(self, table: Value, axes: Sequence[Axis], offsets: Index, padding: int = 0) -> Value:
        """Fills the table, and returns how many points the axes have."""
        b = self.b
        count, last = b.variable(0), b.variable(0)

        def append(environment: Environment) -> None:
            point = Point(self.site, Place(environment))
            last.set(point.integer(point.resolve(offsets)))
            b.store(last.get(), table, count.get())
            count.set(count.get() + 1)

        Walker(b).scalar(axes, {}, append)
        if padding:
            b.store(b.splat(last.get(), padding), table, count.get())
        return count.get()

    def emit(self, resume: Value | None) -> None:
        """`resume`, if given, is true when the result already holds sums to add to."""
        b, sizes, padding = self.b, self._arrange_right(), MAX_ROWS
        self._arrange_left(sizes)
        self.a_rows, self.c_rows = (self.memory.brief(8 * (volume(self.rows) + padding)) for _ in "ac")
        self.groups = self.memory.brief(8 * math.prod(sizes[:-1]))
        self.row_count = self._offset_table(
            self.a_rows, self.rows, _terms(self.left_address, self.rows), padding
        )
        self._offset_table(self.c_rows, self.rows, _terms(self.target, self.rows), padding)

        def one_product(environment: Environment) -> None:
            adds = b.variable(0 if resume is None else resume, BOOL)
            with self._depth_blocks(sizes) as depths:
                self._multiply_block(depths, environment, adds.get())
                adds.set(1)

        Walker(b).scalar(self.batch, {}, one_product)

    def _multiply_block(self, depths: list[Axis], environment: Environment, adds: Value) -> None:
        b, left = self.b, self.left_address
        if self.packed_left:
            pack(self.site, self.left, self.rows + depths, self.packed_left, environment, self.memory.brief)
        array = self.packed_left[0] if self.packed_left else self.left.array  # type: ignore[attr-defined]
        a = locate(self.site, array, left - _terms(left, self.rows + depths[:-1]), depths, environment)
        group_count = self._offset_table(self.groups, depths[:-1], _terms(left, depths[:-1]))
        a_step = left.terms.get(depths[-1].variable, 0)
        b_step = self.width if self.right_step is None else self.right_step

        def one_panel(panel: Axis, environment: Environment) -> None:
            right, unpacked = self._right_panel([*depths, panel], environment)
            target = self.target - _terms(self.target, self.rows)
            c = locate(self.site, self.reduction.arrays[0], target, [panel], environment)
            tables, counts = (
                (self.a_rows, self.c_rows, self.groups),
                (self.row_count, group_count, depths[-1].count),
            )
            arguments = microkernel.Arguments(a, right, c, *tables, *counts, a_step, b_step, adds)
            tiles = [*map(self._tile, self._panel_widths())]
            prefetch = self._prefetch(
                depths, panel, environment, math.ceil(volume(self.rows) / tiles[0].rows)
            )
            for tile in tiles:
                with b.if_(b.coerce(panel.count, I64).eq(tile.columns)) if tiles[1:] else nullcontext():
                    microkernel.multiply(b, tile, arguments, prefetch, unpacked)

        def panels(environment: Environment) -> None:
            with blocks(b, self.column, self.width) as panel:
                one_panel(panel, environment)

        Walker(b).scalar(self.outer_columns, environment, panels)

    def _panel_widths(self) -> list[int]:
        """Widest first. A tile's columns may end in a narrow panel, and the last tile's in another."""
        counts = self.column.size, self.column.variable.extent % self.column.size
        widths = {width for count in counts for width in (min(count, self.width), count % self.width)}
        return sorted(widths - {0}, reverse=True)

    def _tile(self, columns: int) -> microkernel.Tile:
        rows, total = volume(self.rows), self.all_rows
        counts = [rows] * min(total // rows, 64) + [total % rows]
        height = self.unit.tile_rows(self.b.machine, math.ceil(columns / self.lanes), counts)
        packs = self.packing_step is not None
        return microkernel.Tile(
            self.total.times(self.lanes),
            height,
            columns,
            self.unit,
            packs,
            self.order.flushes,
        )
