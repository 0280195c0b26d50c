"""A bitonic sort, in launches that each run part of the network on tiles in shared memory.

What is sorted are items: an element's keys and its position, packed into words, or only its position if the
comparator has no keys. No two items are equal, so the sort is stable, and as items are only ever swapped,
even an inconsistent comparator gives a permutation. Rows are padded with items of all ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlow.codegen.kernels import Workspace
from hlow.codegen.library.indices import divide
from hlow.codegen.library.keys import pack
from hlow.codegen.library.rows import RowAccess
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.codegen.simt.library.blocks import next_power_of_two, shared_out, wide
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.kernel.ir import I32, I64, Unit, Value
from hlow.schedule.library.rows import rows_to_sort
from hlow.target.gpu import Gpu

_MOST_ITEM_BITS = 256
_LARGEST_TILE, _SMALLEST_TILE = 4096, 512
_ADJACENT_BITS = 4  # A tile that takes items from far apart takes them in runs of 16.
ASCENDING = 62  # a bit that no index has


class Step(NamedTuple):
    """Orders the pairs of a tile whose places differ in `bit`.

    With a `gap`, only one in 2**gap runs of `Sweep.kept` items takes part, and `bit` counts among those.
    """

    bit: int
    descending_bit: int  # of an item's index among all padded rows
    gap: int = 0


class Stored(NamedTuple):
    """Rows of items, with an array for each word."""

    words: list[Workspace]
    length: int


class Sweep(NamedTuple):
    """One launch. A place's bits from `_ADJACENT_BITS` up lie `skip` bits higher in the item's index."""

    steps: Sequence[Step]
    padded: int  # a row's length
    source: Stored | None  # or else the operands
    target: Stored | None  # or else the results
    skip: int = 0
    kept: int = 0  # if only this many of each row's part of a tile are stored


def sorting_steps(stages: int, last_descending_bit: int) -> Iterator[Step]:
    """Makes sorted runs of 2**stages items."""
    for stage in range(1, stages + 1):
        for bit in reversed(range(stage)):
            yield Step(bit, stage if stage < stages else last_descending_bit)


def _spread(x: Value, bit: Value | int, zeros: Value | int) -> Value:
    """Puts zeros into x, below `bit` and what is above it."""
    high = x >> bit << bit
    return (high << zeros) + (x - high)


class Network:
    def __init__(self, unit: Unit, rows: RowAccess) -> None:
        assert isinstance(unit.machine, Gpu)
        self.unit, self.rows, self.gpu = unit, rows, unit.machine
        self.kernel = GridKernel()
        self.position_bits = rows.length.bit_length()
        self.by_keys = bool(rows.orders) and rows.key_bits + self.position_bits <= _MOST_ITEM_BITS
        bits = self.position_bits + rows.key_bits * self.by_keys
        self.word = I32 if bits <= 32 else I64
        self.words = ceil_div(bits, self.word.bits)
        fitting = 1 << (self.gpu.shared_bytes // (self.words * self.word.nbytes)).bit_length() - 1
        self.largest_tile = min(fitting, _LARGEST_TILE)

    def workspace(self, length: int) -> Stored:
        return Stored(
            [Workspace("work", self.rows.count * length * self.word.nbytes) for _ in range(self.words)],
            length,
        )

    def _item(self, b: GridTask, source: Stored | None, row: Value, position: Value) -> list[Value]:
        length = source.length if source else self.rows.length
        inside = b.op("umin", position, length - 1)
        if source:
            words = [b.load(self.word, b.resource(array), row * length + inside) for array in source.words]
        else:
            keys = self.rows.keys(b, self.rows.at(b, row, inside)) if self.by_keys else []
            words = pack(b, [(inside, self.position_bits), *keys], self.word.bits, self.word)
        return [b.select(position < length, word, -1) for word in words]

    def _position(self, item: list[Value]) -> Value:
        return wide(item[0]) & (1 << self.position_bits) - 1

    def _comes_later(self, b: GridTask, row: Value, x: list[Value], y: list[Value]) -> Value:
        later = b.compare("ugt", x[0], y[0])
        if self.by_keys:
            for left, right in zip(x[1:], y[1:]):
                later = b.select(left.eq(right), later, b.compare("ugt", left, right))
            return later
        first, second = (b.op(pick, self._position(x), self._position(y)) for pick in ("umin", "umax"))
        last = self.rows.length - 1
        overtakes = self.rows.precedes(b, row, b.op("umin", second, last), b.op("umin", first, last))
        return later ^ overtakes & (second <= last)

    def sweep(self, sweep: Sweep) -> None:
        rows, total = self.rows, self.rows.count * sweep.padded
        tile = max(sweep.padded, min(next_power_of_two(total), _SMALLEST_TILE), 2)
        tile = min(tile, self.largest_tile)
        b = GridTask(
            self.unit, "sort", rows.node, self.kernel, min(max(tile // 2, 32), 512, self.gpu.max_threads)
        )
        arrays = [b.shared(self.word, tile) for _ in range(self.words)]
        tile_bits = tile.bit_length() - 1
        first = wide(b.block_id) << tile_bits
        if sweep.skip:
            first = _spread(
                wide(b.block_id) << _ADJACENT_BITS, _ADJACENT_BITS + sweep.skip, tile_bits - _ADJACENT_BITS
            )

        def index_of(place: Value) -> Value:
            return first + (_spread(wide(place), _ADJACENT_BITS, sweep.skip) if sweep.skip else wide(place))

        def item_at(place: Value) -> list[Value]:
            return [b.load(self.word, array, place) for array in arrays]

        def put(item: list[Value], place: Value) -> None:
            for word, array in zip(item, arrays):
                b.store(word, array, place)

        with shared_out(b, tile) as place:
            row, position = divide(index_of(place), sweep.padded)
            put(self._item(b, sweep.source, b.op("umin", row, rows.count - 1), position), place)
        b.barrier()

        if sweep.steps:
            table, kept_bits = b.table(np.array(sweep.steps, np.int32).tobytes()), sweep.kept.bit_length() - 1
            with b.loop(0, len(sweep.steps)) as number:
                bit, descending_bit, gap = (
                    b.load(I32, table, number * len(Step._fields) + n) for n in range(3)
                )
                with shared_out(b, b.constant(tile // 2, I32) >> gap) as pair:
                    low = _spread(pair, bit, 1)
                    high = low | b.constant(1, I32) << bit
                    if sweep.kept:
                        low, high = _spread(low, kept_bits, gap), _spread(high, kept_bits, gap)
                    x, y, index = item_at(low), item_at(high), index_of(low)
                    row = b.op("umin", divide(index, sweep.padded)[0], rows.count - 1)
                    with b.if_(self._comes_later(b, row, x, y) ^ (index >> wide(descending_bit) & 1).ne(0)):
                        put(y, low)
                        put(x, high)
                b.barrier()

        with shared_out(b, tile) as place:
            row, rank = divide(index_of(place), sweep.padded)
            wanted = (row < rows.count) & (rank < (sweep.padded if sweep.target else rows.kept))
            if sweep.target and sweep.kept:
                wanted &= place < sweep.kept
                rank = (rank >> tile_bits) * sweep.kept + wide(place)
            with b.if_(wanted):
                item = item_at(place)
                if sweep.target:
                    for word, array in zip(item, sweep.target.words):
                        b.store(word, b.resource(array), row * sweep.target.length + rank)
                else:
                    rows.write(b, row, rank, self._position(item))
        b.launch(ceil_div(total, tile))

    def sort(self) -> GridKernel:
        padded = next_power_of_two(self.rows.length)
        stages, tile_bits = padded.bit_length() - 1, self.largest_tile.bit_length() - 1
        if stages <= tile_bits:
            self.sweep(Sweep(list(sorting_steps(stages, ASCENDING)), padded, None, None))
            return self.kernel
        items = self.workspace(padded)
        self.sweep(Sweep(list(sorting_steps(tile_bits, tile_bits)), padded, None, items))
        for stage in range(tile_bits + 1, stages + 1):
            descending_bit = stage if stage < stages else ASCENDING
            top = stage
            while top > tile_bits:
                skip = top - tile_bits
                bottom = max(skip + _ADJACENT_BITS, tile_bits)
                steps = [Step(bit - skip, descending_bit) for bit in reversed(range(bottom, top))]
                self.sweep(Sweep(steps, padded, items, items, skip))
                top = bottom
            steps = [Step(bit, descending_bit) for bit in reversed(range(tile_bits))]
            self.sweep(Sweep(steps, padded, items, items if stage < stages else None))
        return self.kernel


def sort_kernel(unit: Unit, node: Node) -> GridKernel:
    return Network(unit, RowAccess.of(node, rows_to_sort(node))).sort()
