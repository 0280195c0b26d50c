"""Sorts long rows by the digits of their keys, least significant first.

An item is 64 bits: a position in the low half, and in the high half one 32-bit word of that element's keys.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlow.codegen.indices import divide
from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.library.rows import RowAccess, pack
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Unit, Value
from hlow.schedule.base import Workspace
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


def _select_function(unit: Unit, buckets: int) -> Function:
    """Distributes only the fewest first digits that have `kept` items, and returns how many they have."""
    b = Builder(unit, "radix_select", [POINTER, I64, I64, POINTER, POINTER, POINTER, POINTER, I64], I64)
    items, length, shift, totals, earlier, cursors, target, kept = b.parameters
    _accumulate(b, totals, buckets, cursors, earlier)
    digits, selected = b.variable(0), b.variable(0)
    with b.forever():
        selected.set(selected.get() + b.cast("zext", b.load(I32, totals, digits.get()), I64))
        digits.set(digits.get() + 1)
        b.leave_if(selected.get() >= kept)
    with b.loop(0, length) as at:
        item = b.load(I64, items, at)
        digit = _digit(item, shift, buckets)
        with b.if_(digit < digits.get(), unlikely=True):
            b.store(item, target, _advance(b, cursors, digit))
    b.return_(selected.get())
    return b.function


class _Chunk(Task):
    """The task for one chunk of a row."""

    def __init__(self, kernel: CpuKernel, name: str, schedule: RadixSort) -> None:
        super().__init__(kernel, name)
        self.schedule = schedule
        self.row, self.chunk = divide(self.number, schedule.chunks)

    def bounds(self, length: Value | int) -> tuple[Value, Value]:
        start, stop = (self.op("udiv", (self.chunk + n) * length, self.schedule.chunks) for n in (0, 1))
        return start, stop

    def items(self, workspace: Workspace, first: Value | int = 0) -> Value:
        return self.offset(self.resource(workspace), self.row * self.schedule.rows.length + first, I64)

    def selected_length(self) -> Value:
        """Where the row's lies."""
        return self.offset(self.resource(self.schedule.workspaces[3]), self.row, I64)


def _counts(b: Task, schedule: RadixSort, row: Value, chunk: Value | int) -> Value:
    """The row's totals follow its last chunk's."""
    first = (row * (schedule.chunks + 1) + chunk) << schedule.digit_bits
    return b.offset(b.resource(schedule.workspaces[2]), first, I32)


def emit_chunked(kernel: CpuKernel, rows: RowAccess, schedule: RadixSort) -> None:
    assert schedule.sum_tasks and schedule.write_tasks
    chunks, digit_bits, tasks = schedule.chunks, schedule.digit_bits, schedule.tasks
    buckets, (filled, spare) = 1 << digit_bits, schedule.workspaces[:2]

    summer = Task(kernel, "sort_sum")
    with summer.launch_each(schedule.sum_tasks) as piece:
        row, line = divide(piece, buckets // COUNTS_PER_LINE)
        first = summer.offset(_counts(summer, schedule, row, 0), line * COUNTS_PER_LINE, I32)
        summer.call(summer.shared_function(_sum_function), first, buckets, chunks)
    summing = kernel.launches.pop()  # the same for every pass

    words = enumerate(radix_word_bits(rows))
    passes = [(word, shift) for word, bits in words for shift in range(32, 32 + bits, digit_bits)]
    if schedule.selects:
        passes.insert(0, (0, 32 + rows.key_bits - digit_bits))

    def bounds(b: _Chunk, number: int) -> tuple[Value, Value]:
        return b.bounds(b.load(I64, b.selected_length()) if schedule.selects and number else rows.length)

    for number, (word, shift) in enumerate(passes):
        b = _Chunk(kernel, "sort_count", schedule)
        start, stop = bounds(b, number)
        if number == 0 or word != passes[number - 1][0]:
            _fill(b, rows, b.row, word, b.items(filled), start, stop, schedule.lanes)
        count = b.shared_function(_count_function, buckets)
        b.call(count, b.items(filled, start), stop - start, shift, _counts(b, schedule, b.row, b.chunk))
        b.launch(tasks.count, tasks.cycles)

        kernel.launches.append(summing)

        b = _Chunk(kernel, "sort_distribute", schedule)
        start, stop = bounds(b, number)
        sums = [_counts(b, schedule, b.row, chunk) for chunk in (chunks, b.chunk)]
        arguments: list[Value | int] = [b.items(filled, start), stop - start, shift, *sums]
        arguments += [b.scratch(0, 4 * buckets), b.items(spare)]
        if schedule.selects and number == 0:
            selected = b.call(b.shared_function(_select_function, buckets), *arguments, rows.kept)
            with b.if_(b.chunk.eq(0)):
                b.store(selected, b.selected_length())
        else:
            b.call(b.shared_function(_distribute_function, buckets), *arguments)
        b.launch(tasks.count, tasks.cycles)
        filled, spare = spare, filled

    b = _Chunk(kernel, "sort_write", schedule)
    with b.loop(*b.bounds(rows.kept)) as rank:
        rows.write(b, b.row, rank, b.load(I64, b.items(filled), rank) & _POSITION_MASK)
    b.launch(schedule.write_tasks.count, schedule.write_tasks.cycles)
