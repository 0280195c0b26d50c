"""Runs the launches of a bitonic network, for a sort or a top-k.

No two items are equal, so the sort is stable, and as items are only ever swapped, even an inconsistent
comparator gives a permutation. Rows are padded with items of all ones.
"""

from __future__ import annotations

import numpy as np

from hlow.codegen.indices import divide, wide
from hlow.codegen.library.rows import RowAccess, pack
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.hlo.ir import Node
from hlow.kernel.ir import I32, Type, Value
from hlow.schedule.simt.library.sort import ADJACENT_BITS, BitonicSort, Exchange, NetworkLaunch, StoredItems


def _spread(x: Value, bit: Value | int, zeros: Value | int) -> Value:
    """Puts zeros into x, below `bit` and what is above it."""
    high = x >> bit << bit
    return (high << zeros) + (x - high)


class _NetworkEmitter:
    def __init__(self, node: Node, schedule: BitonicSort) -> None:
        self.rows = RowAccess(node=node, **vars(schedule.rows))
        self.by_keys, self.position_bits = schedule.by_keys, schedule.position_bits
        self.word, self.words = Type("int", schedule.word_bits), schedule.words

    def _item(self, b: GridTask, source: StoredItems | None, row: Value, position: Value) -> list[Value]:
        length = source.length if source else self.rows.length
        inside = b.op("umin", position, length - 1)
        if source:
            words = [b.load(self.word, b.named(array), row * length + inside) for array in source.words]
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

    def emit(self, b: GridTask, launch: NetworkLaunch) -> None:
        rows, tile = self.rows, launch.tile
        arrays = [b.shared(self.word, tile) for _ in range(self.words)]
        tile_bits = tile.bit_length() - 1
        first = wide(b.block_id) << tile_bits
        if launch.skip:
            first = _spread(
                wide(b.block_id) << ADJACENT_BITS, ADJACENT_BITS + launch.skip, tile_bits - ADJACENT_BITS
            )

        def index_of(place: Value) -> Value:
            return first + (_spread(wide(place), ADJACENT_BITS, launch.skip) if launch.skip else wide(place))

        def item_at(place: Value) -> list[Value]:
            return [b.load(self.word, array, place) for array in arrays]

        def put(item: list[Value], place: Value) -> None:
            for word, array in zip(item, arrays):
                b.store(word, array, place)

        with b.shared_out(tile) as place:
            row, position = divide(index_of(place), launch.padded_length)
            put(self._item(b, launch.source, b.op("umin", row, rows.count - 1), position), place)
        b.barrier()

        if launch.exchanges:
            table = b.table(np.array(launch.exchanges, np.int32).tobytes())
            kept_bits = launch.kept.bit_length() - 1
            with b.loop(0, len(launch.exchanges)) as number:
                bit, descending_bit, gap = (
                    b.load(I32, table, number * len(Exchange._fields) + n) for n in range(3)
                )
                with b.shared_out(b.constant(tile // 2, I32) >> gap) as pair:
                    low = _spread(pair, bit, 1)
                    high = low | b.constant(1, I32) << bit
                    if launch.kept:
                        low, high = _spread(low, kept_bits, gap), _spread(high, kept_bits, gap)
                    x, y, index = item_at(low), item_at(high), index_of(low)
                    row = b.op("umin", divide(index, launch.padded_length)[0], rows.count - 1)
                    with b.if_(self._comes_later(b, row, x, y) ^ (index >> wide(descending_bit) & 1).ne(0)):
                        put(y, low)
                        put(x, high)
                b.barrier()

        with b.shared_out(tile) as place:
            row, rank = divide(index_of(place), launch.padded_length)
            wanted = (row < rows.count) & (rank < (launch.padded_length if launch.target else rows.kept))
            if launch.target and launch.kept:
                wanted &= place < launch.kept
                rank = (rank >> tile_bits) * launch.kept + wide(place)
            with b.if_(wanted):
                item = item_at(place)
                if launch.target:
                    for word, array in zip(item, launch.target.words):
                        b.store(word, b.named(array), row * launch.target.length + rank)
                else:
                    rows.write(b, row, rank, self._position(item))
        b.launch()


def emit(kernel: GridKernel, schedule: BitonicSort) -> None:
    network = _NetworkEmitter(kernel.node, schedule)
    for launch in schedule.launches:
        network.emit(GridTask(kernel, "sort", launch), launch)
