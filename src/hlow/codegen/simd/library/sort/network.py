"""Sorts short rows with Batcher's merge-exchange network, one row in each lane.

An item is the keys followed by the position, so no two are equal and the sort is stable.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hlow.codegen.kernels import Kernel, Table, Task
from hlow.codegen.library.keys import pack
from hlow.codegen.library.rows import RowAccess
from hlow.codegen.simd.library.tasks import launch_each
from hlow.hlo.shapes import ceil_div
from hlow.kernel.builder import Builder
from hlow.kernel.ir import F64, I32, I64, POINTER, Function, Type, Unit
from hlow.target.machine import Machine

_LONGEST_ROW = 1024

# Few machines have a minimum of 64-bit integers. With this bit set, a smaller number is a normal f64.
_NORMAL_BIT = 61


class _Items(NamedTuple):
    position_bits: int
    word: Type  # with a lane for each row
    word_bits: int
    words: int


def _items(machine: Machine, rows: RowAccess) -> _Items:
    position_bits = max((rows.length - 1).bit_length(), 1)
    bits = rows.key_bits + position_bits
    lanes = min(machine.lanes(4), 1 << (rows.count - 1).bit_length())
    word, word_bits = (I32, 31) if bits <= 31 else (I64, _NORMAL_BIT)
    return _Items(position_bits, word.times(lanes), word_bits, ceil_div(bits, word_bits))


def _group_cycles(machine: Machine, rows: RowAccess) -> float:
    items = _items(machine, rows)
    exchanges = rows.length * items.position_bits * (items.position_bits - 0.5) / 4
    registers = ceil_div(items.word.nbytes, machine.vector_bytes) * items.words
    return exchanges * (1 + 2 * registers) + 4 * rows.length * items.word.lanes


def network_cycles(machine: Machine, rows: RowAccess) -> float:
    if rows.length > _LONGEST_ROW:
        return float("inf")
    return ceil_div(rows.count, _items(machine, rows).word.lanes) * _group_cycles(machine, rows)


def _exchanges(length: int) -> np.ndarray[Any, Any]:
    """The pairs of positions to put in order, in turn (Knuth's algorithm 5.2.2M)."""
    positions = np.arange(length, dtype=np.int32)
    rounds = [np.zeros((1, 2), np.int32)] if length == 1 else []
    powers = [1 << power for power in reversed(range((length - 1).bit_length()))]
    for bit in powers:
        for distance, wanted in [(bit, 0), *((power - bit, bit) for power in powers if power > bit)]:
            low = positions[: length - distance]
            low = low[low & bit == wanted]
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
                swap = (y < x) | y.eq(x) & swap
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


def network_kernel(unit: Unit, rows: RowAccess) -> Kernel:
    position_bits, word, word_bits, words = _items(unit.machine, rows)
    lanes, item_bytes = word.lanes, word.nbytes * words
    offsets = _exchanges(rows.length) * np.int32(item_bytes)
    exchange = unit.shared(("exchange", word, words), lambda: _exchange_function(unit, word, words))
    b = Task(unit, "sort_network", rows.node, Kernel())
    items = b.scratch(0, rows.length * item_bytes)
    with launch_each(b, ceil_div(rows.count, lanes), _group_cycles(unit.machine, rows)) as group:
        first = group * lanes
        group_rows = [first + lane for lane in range(lanes)]
        if rows.count % lanes:
            group_rows = [b.op("smin", row, rows.count - 1) for row in group_rows]
        with b.loop(0, rows.length) as position:
            fields = [(position, position_bits), *rows.keys(b, rows.across(b, group_rows, position))]
            for n, packed in enumerate(pack(b, fields, word_bits, word)):
                packed = packed | 1 << _NORMAL_BIT if word.bits == 64 else packed
                b.store(b.splat(packed, lanes), items, (position * words + n) * lanes)
        b.call(exchange, items, items, b.resource(Table(offsets)), offsets.size)
        with b.loop(first, b.op("smin", first + lanes, rows.count)) as row, b.loop(0, rows.kept) as rank:
            item = b.load(word.scalar, b.offset(items, row - first, word), rank * (words * lanes))
            rows.write(b, row, rank, b.resize(item & (1 << position_bits) - 1, I64, False))
    return b.kernel
