"""Sorts long rows by the digits of their keys, least significant first.

An item is 64 bits: a position in the low half, and in the high half one 32-bit word of that element's keys.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.indices import divide
from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.library.rows import RowAccess, pack
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Unit, Value
from hlow.schedule.base import Tasks, Workspace
from hlow.schedule.simd.library.sort import COUNTS_PER_LINE, RadixSort, radix_word_bits

_POSITION_MASK = 2**32 - 1
_BATCH = 4


def _fill(
    b: Task, rows: RowAccess, row: Value, word: int, items: Value, start: Value, stop: Value, lanes: int
) -> None:
    """Puts a word of keys into a range of items. After the first word, they keep their positions."""
    with b.loop(start, stop, lanes) as step:
        at = b.op("smin", step, stop - lanes)
        if word == 0:
            positions, elements = at + b.vector(range(lanes), I64), rows.along(b, row, at, lanes)
        else:
            positions = b.load(I64.times(lanes), items, at) & _POSITION_MASK
            elements = rows.at(b, row, positions)
        keys = pack(b, rows.keys(b, elements), 32, I32)[word]
        b.store((b.cast("zext", keys, I64) << 32) | positions, items, at)


def _batches(b: Builder, items: Value, length: Value, has_tail: bool) -> Iterator[list[Value]]:
    """Yields the items of a loop's body. Loading several before any store keeps the stores from stalling."""
    whole = length & -_BATCH
    with b.loop(0, whole, _BATCH) as at:
        yield [b.load(I64, b.offset(items, at, I64), n) for n in range(_BATCH)]
    if has_tail:
        with b.loop(whole, length) as at:
            yield [b.load(I64, items, at)]


def _digit(item: Value, shift: Value, buckets: int) -> Value:
    return (item >> shift) & (buckets - 1)


def _advance(b: Builder, counts: Value, digit: Value) -> Value:
    before = b.load(I32, counts, digit)
    b.store(before + 1, counts, digit)
    return b.cast("zext", before, I64)


def _count(b: Builder, batches: Iterator[list[Value]], shift: Value, counts: Value, buckets: int) -> None:
    zeros = b.constant(0, I32.times(b.machine.lanes(4)))
    with b.loop(0, buckets, zeros.type.lanes) as bucket:
        b.store(zeros, counts, bucket)
    for batch in batches:
        for item in batch:
            _advance(b, counts, _digit(item, shift, buckets))


def _accumulate(b: Builder, counts: Value, buckets: int, target: Value, extras: Value | None = None) -> None:
    """For each count, stores the sum of those before it and its extra."""
    lanes = b.machine.lanes(4)
    zeros = b.constant(0, I32.times(lanes))
    carry = b.variable(zeros)
    with b.loop(0, buckets, lanes) as bucket:
        sums = own = b.load(zeros.type, counts, bucket)
        for power in range(lanes.bit_length() - 1):
            sums += b.shuffle(zeros, sums, range(lanes - (1 << power), 2 * lanes - (1 << power)))
        before = carry.get()
        first = before if extras is None else before + b.load(zeros.type, extras, bucket)
        b.store(sums - own + first, target, bucket)
        carry.set(before + b.shuffle(sums, sums, [lanes - 1] * lanes))


def _distribute(
    b: Builder, batches: Iterator[list[Value]], shift: Value, cursors: Value, buckets: int, target: Value
) -> None:
    for batch in batches:
        places = [_advance(b, cursors, _digit(item, shift, buckets)) for item in batch]
        for item, place in zip(batch, places):
            b.store(item, target, place)


def _sort_function(unit: Unit, digit_bits: int, has_tail: bool) -> Function:
    """Sorts items by the low `bits` of their word, and returns the one of two buffers that holds them."""
    b = Builder(unit, "radix_sort", [POINTER, POINTER, I64, I64, POINTER], POINTER)
    first, second, length, bits, counts = b.parameters
    buckets, filled, spare = 1 << digit_bits, b.variable(first), b.variable(second)
    with b.loop(32, bits + 32, digit_bits) as shift:
        source, target = filled.get(), spare.get()
        _count(b, _batches(b, source, length, has_tail), shift, counts, buckets)
        # A digit that all items share needs no pass.
        like_first = b.load(I32, counts, _digit(b.load(I64, source), shift, buckets))
        with b.if_(b.cast("zext", like_first, I64) < length):
            _accumulate(b, counts, buckets, counts)
            _distribute(b, _batches(b, source, length, has_tail), shift, counts, buckets, target)
            filled.set(target)
            spare.set(source)
    b.return_(filled.get())
    return b.function


def emit(b: Task, rows: RowAccess, schedule: RadixSort) -> None:
    digit_bits = schedule.digit_bits
    sort = b.shared_function(_sort_function, digit_bits, rows.length % _BATCH > 0)
    counts_bytes, items_bytes = 4 << digit_bits, 8 * rows.length
    counts = b.scratch(0, counts_bytes)
    first, second = (b.scratch(counts_bytes + n * items_bytes, items_bytes) for n in (0, 1))
    with b.launch_each(schedule.tasks) as row:
        items = first
        for word, bits in enumerate(radix_word_bits(rows)):
            _fill(b, rows, row, word, items, b.constant(0), b.constant(rows.length), schedule.lanes)
            spare = b.select(items.eq(first), second, first) if word else second
            items = b.call(sort, items, spare, rows.length, bits, counts)
        with b.loop(0, rows.kept) as rank:
            rows.write(b, row, rank, b.load(I64, items, rank) & _POSITION_MASK)


def _count_function(unit: Unit, buckets: int) -> Function:
    b = Builder(unit, "radix_count", [POINTER, I64, I64, POINTER])
    items, length, shift, counts = b.parameters
    _count(b, _batches(b, items, length, has_tail=True), shift, counts, buckets)
    return b.function


def _sum_function(unit: Unit) -> Function:
    """Replaces a cache line of each chunk's counts with the sums for earlier chunks. The totals follow."""
    b = Builder(unit, "radix_sum", [POINTER, I64, I64])
    counts, buckets, chunks = b.parameters
    total = b.variable(0, I32.times(COUNTS_PER_LINE))
    with b.loop(0, chunks * buckets, buckets) as at:
        own, before = b.load(total.type, counts, at), total.get()
        b.store(before, counts, at)
        total.set(before + own)
    b.store(total.get(), counts, chunks * buckets)
    return b.function


def _distribute_function(unit: Unit, buckets: int) -> Function:
    """Moves a chunk's items behind all smaller digits, and the same digits of earlier chunks."""
    b = Builder(unit, "radix_distribute", [POINTER, I64, I64, POINTER, POINTER, POINTER, POINTER])
    items, length, shift, totals, earlier, cursors, target = b.parameters
    _accumulate(b, totals, buckets, cursors, earlier)
    _distribute(b, _batches(b, items, length, has_tail=True), shift, cursors, buckets, target)
    return b.function


def emit_chunked(kernel: CpuKernel, rows: RowAccess, schedule: RadixSort) -> None:
    chunks, digit_bits = schedule.chunks, schedule.digit_bits
    buckets = 1 << digit_bits
    filled, spare, counts = schedule.workspaces

    @contextmanager
    def each_chunk(name: str, length: int, tasks: Tasks) -> Iterator[tuple[Task, Value, Value, Value, Value]]:
        """Yields the task, its row, its chunk of that row, and where that starts and stops."""
        b = Task(kernel, name)
        row, chunk = divide(b.number, chunks)
        yield b, row, chunk, b.op("udiv", chunk * length, chunks), b.op("udiv", (chunk + 1) * length, chunks)
        b.launch(tasks.count, tasks.cycles)

    def items_of(b: Task, workspace: Workspace, row: Value) -> Value:
        return b.offset(b.resource(workspace), row * rows.length, I64)

    def counts_of(b: Task, row: Value, chunk: Value | int) -> Value:
        return b.offset(b.resource(counts), (row * (chunks + 1) + chunk) * buckets, I32)

    assert schedule.sum_tasks and schedule.write_tasks
    b = Task(kernel, "sort_sum")
    with b.launch_each(schedule.sum_tasks) as piece:
        row, line = divide(piece, buckets // COUNTS_PER_LINE)
        first = b.offset(counts_of(b, row, 0), line * COUNTS_PER_LINE, I32)
        b.call(b.shared_function(_sum_function), first, buckets, chunks)
    summing = kernel.launches.pop()  # the same for every pass

    for word, bits in enumerate(radix_word_bits(rows)):
        for shift in range(32, 32 + bits, digit_bits):
            with each_chunk("sort_count", rows.length, schedule.tasks) as (b, row, chunk, start, stop):
                items = items_of(b, filled, row)
                if shift == 32:
                    _fill(b, rows, row, word, items, start, stop, schedule.lanes)
                own = b.offset(items, start, I64), stop - start, shift
                b.call(b.shared_function(_count_function, buckets), *own, counts_of(b, row, chunk))
            kernel.launches.append(summing)
            with each_chunk("sort_distribute", rows.length, schedule.tasks) as (b, row, chunk, start, stop):
                own = b.offset(items_of(b, filled, row), start, I64), stop - start, shift
                sums = counts_of(b, row, chunks), counts_of(b, row, chunk)
                cursors, target = b.scratch(0, 4 * buckets), items_of(b, spare, row)
                b.call(b.shared_function(_distribute_function, buckets), *own, *sums, cursors, target)
            filled, spare = spare, filled
    each_write = each_chunk("sort_write", rows.kept, schedule.write_tasks)
    with each_write as (b, row, chunk, start, stop), b.loop(start, stop) as rank:
        rows.write(b, row, rank, b.load(I64, items_of(b, filled, row), rank) & _POSITION_MASK)
