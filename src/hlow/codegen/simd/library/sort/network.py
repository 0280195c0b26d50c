"""Sorts short rows with Batcher's merge-exchange network, one row in each lane.

An item is the keys followed by the position, so no two are equal and the sort is stable.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hlow.codegen.kernels import Table, Task
from hlow.codegen.library.rows import RowAccess, pack
from hlow.kernel.builder import Builder
from hlow.kernel.ir import F64, I32, I64, POINTER, Function, Type, Unit
from hlow.schedule.simd.library.sort import NORMAL_BIT, SortingNetwork


def _exchanges(length: int) -> np.ndarray[Any, Any]:
    """The pairs of positions to put in order, in turn (Knuth's algorithm 5.2.2M)."""
    positions = np.arange(length, dtype=np.int32)
    rounds = [np.zeros((1, 2), np.int32)] if length == 1 else []
    powers = [1 << power for power in reversed(range((length - 1).bit_length()))]
    for bit in powers:
        for distance, wanted in [(bit, 0), *((power - bit, bit) for power in powers if power > bit)]:
            low = positions[: length - distance]
            low = low[(low & bit) == wanted]
            rounds.append(np.stack([low, low + distance], 1))
    return np.concatenate(rounds)


def _exchange_function(unit: Unit, word: Type, words: int) -> Function:
    """Takes the items twice. If LLVM saw that they are updated in place, it would use slow masked stores."""
    b = Builder(unit, "exchange", [POINTER, POINTER, POINTER, I64])
    source, target, offsets, count = b.parameters
    with b.loop(0, count, 2) as step:
        low, high = (b.load(I32, offsets, step + side) for side in (0, 1))
        xs, ys = (
            [b.load(word, b.offset(source, item), n * word.lanes) for n in range(words)]
            for item in (low, high)
        )
        if words > 1:
            swap = ys[0] < xs[0]
            for x, y in zip(xs[1:], ys[1:]):
                swap = (y < x) | (y.eq(x) & swap)
            ordered = [(b.select(swap, y, x), b.select(swap, x, y)) for x, y in zip(xs, ys)]
        elif word.bits == 32:
            ordered = [(b.op("smin", *xs, *ys), b.op("smax", *xs, *ys))]
        else:
            x, y = b.cast("bitcast", xs[0], F64), b.cast("bitcast", ys[0], F64)
            ordered = [(b.op("fmin", x, y), b.op("fmax", x, y))]
        for n, (least, greatest) in enumerate(ordered):
            b.store(least, b.offset(target, low), n * word.lanes)
            b.store(greatest, b.offset(target, high), n * word.lanes)
    return b.function


def emit(b: Task, rows: RowAccess, schedule: SortingNetwork) -> None:
    lanes, words, position_bits = schedule.lanes, schedule.words, schedule.position_bits
    word = (I64 if schedule.word_bits == NORMAL_BIT else I32).times(lanes)
    item_bytes = word.nbytes * words
    offsets = _exchanges(rows.length) * np.int32(item_bytes)
    exchange = b.shared_function(_exchange_function, word, words)
    items = b.scratch(0, rows.length * item_bytes)
    with b.launch_each(schedule.tasks) as group:
        first = group * lanes
        group_rows = [first + lane for lane in range(lanes)]
        if rows.count % lanes or rows.live != rows.count:
            group_rows = [b.op("smin", row, b.size(rows.live) - 1) for row in group_rows]
        with b.loop(0, rows.length) as position:
            fields = [(position, position_bits), *rows.keys(b, rows.across(b, group_rows, position))]
            for n, packed in enumerate(pack(b, fields, schedule.word_bits, word)):
                packed = packed | (1 << NORMAL_BIT) if word.bits == 64 else packed
                b.store(b.splat(packed, lanes), items, (position * words + n) * lanes)
        b.call(exchange, items, items, b.resource(Table(offsets)), offsets.size)
        with (
            b.loop(first, b.op("smin", first + lanes, b.size(rows.live))) as row,
            b.loop(0, rows.kept) as rank,
        ):
            item = b.load(word.scalar, b.offset(items, row - first, word), rank * (words * lanes))
            rows.write(b, row, rank, b.resize(item & ((1 << position_bits) - 1), I64, False))
