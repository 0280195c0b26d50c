"""A stable merge sort of positions, for any comparator. Even an inconsistent one gives a permutation."""

from __future__ import annotations

from typing import NamedTuple

from hlow.codegen.indices import divide
from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.library.rows import RowAccess
from hlow.hlo.shapes import ceil_div
from hlow.kernel.builder import get_all, set_all
from hlow.kernel.ir import I64, Type, Value
from hlow.schedule.simd.library.sort import MergeSort


class _Runs(NamedTuple):
    """Two ordered ranges of a list of positions."""

    left: Value
    left_stop: Value
    right: Value
    right_stop: Value

    @property
    def length(self) -> Value:
        return self.left_stop - self.left + self.right_stop - self.right


class _Merger:
    """Works on lists of the positions of one row."""

    def __init__(self, b: Task, rows: RowAccess, row: Value, schedule: MergeSort) -> None:
        self.b, self.rows, self.row = b, rows, row
        self.type = Type("int", 8 * schedule.position_bytes)

    def _position(self, positions: Value, at: Value) -> Value:
        return self.b.resize(self.b.load(self.type, positions, at), I64, False)

    def merge(self, source: Value, runs: _Runs, target: Value, start: Value, stop: Value) -> None:
        """Fills the target from `start` to `stop`. The left run must lie before the right one."""
        b = self.b
        next_left, lag = b.variable(runs.left), runs.left + runs.right - start
        with b.loop(start, stop) as at:
            left = next_left.get()
            right = at - left + lag
            x, y = (self._position(source, b.op("smin", head, runs.right_stop - 1)) for head in (left, right))
            right_is_first = (right < runs.right_stop) & self.rows.precedes(b, self.row, y, x)
            from_right = (left >= runs.left_stop) | right_is_first
            b.store(b.resize(b.select(from_right, y, x), self.type, False), target, at)
            next_left.set(left + b.cast("zext", ~from_right, I64))

    def sort(self, first: Value, second: Value, begin: Value | int, end: Value | int, levels: int) -> None:
        """Orders a range of the row. It ends in the second list if `levels` is odd."""
        b = self.b
        with b.loop(begin, end) as at:
            b.store(b.resize(at, self.type, False), first, at)
        filled, spare = b.variable(first), b.variable(second)
        with b.loop(0, levels) as level:
            source, target, run = filled.get(), spare.get(), b.constant(1) << level
            with b.loop(begin, end, run * 2) as start:
                middle, stop = b.op("smin", start + run, end), b.op("smin", start + run * 2, end)
                self.merge(source, _Runs(start, middle, middle, stop), target, start, stop)
            filled.set(target)
            spare.set(source)

    def _taken_from_left(self, source: Value, runs: _Runs, count: Value) -> Value:
        """How many of the first `count` of their merge come from the left run."""
        b = self.b
        low = b.variable(b.op("smax", count - (runs.right_stop - runs.right), 0))
        high = b.variable(b.op("smin", count, runs.left_stop - runs.left))
        with b.forever():
            least, most = low.get(), high.get()
            b.leave_if(least >= most)
            guess = (least + most) >> 1
            x, y = (self._position(source, at) for at in (runs.left + guess, runs.right + count - guess - 1))
            is_enough = self.rows.precedes(b, self.row, y, x)
            low.set(b.select(is_enough, least, guess + 1))
            high.set(b.select(is_enough, guess, most))
        return low.get()

    def share(self, source: Value, runs: _Runs, start: Value, chunk_bits: int, run_bits: Value) -> _Runs:
        """The parts of two runs that make the chunk of their merge at `start`.

        Every task halves the merge again and again, and searches only within its half. So the shares never
        overlap and miss nothing, whatever the comparator says.
        """
        b, bounds = self.b, [self.b.variable(each) for each in runs]
        with b.loop(0, run_bits - (chunk_bits - 1)) as step:
            runs, half = _Runs(*get_all(bounds)), b.constant(1) << (run_bits - step)
            count = b.op("smin", half, runs.length)
            taken = self._taken_from_left(source, runs, count)
            left_cut, right_cut = runs.left + taken, runs.right + count - taken
            lower = runs._replace(left_stop=left_cut, right_stop=right_cut)
            upper = runs._replace(left=left_cut, right=right_cut)
            set_all(bounds, [b.select((start & half).eq(0), *choices) for choices in zip(lower, upper)])
        return _Runs(*get_all(bounds))

    def write(self, ordered: Value, start: Value | int, stop: Value | int) -> None:
        with self.b.loop(start, stop) as rank:
            self.rows.write(self.b, self.row, rank, self._position(ordered, rank))


def emit(b: Task, rows: RowAccess, schedule: MergeSort) -> None:
    nbytes, levels = rows.length * schedule.position_bytes, (rows.length - 1).bit_length()
    first, second = (b.scratch(n * nbytes, nbytes) for n in (0, 1))
    with b.launch_each(schedule.tasks) as row:
        merger = _Merger(b, rows, row, schedule)
        merger.sort(first, second, 0, rows.length, levels)
        merger.write(second if levels % 2 else first, 0, rows.kept)


def emit_chunked(kernel: CpuKernel, rows: RowAccess, schedule: MergeSort) -> None:
    chunk_bits, level_tasks, length = schedule.chunk_bits, schedule.level_tasks, rows.length
    assert chunk_bits and level_tasks
    levels = (length - 1).bit_length()

    def chunk_of(b: Task, piece: Value) -> tuple[_Merger, Value, Value]:
        row, chunk = divide(piece, ceil_div(length, 1 << chunk_bits))
        start = chunk << chunk_bits
        return _Merger(b, rows, row, schedule), start, b.op("smin", start + (1 << chunk_bits), length)

    def after(merger: _Merger, level: Value | int) -> Value:
        """The row's list that holds runs of 2**level."""
        b = merger.b
        return b.offset(
            b.resource(*schedule.workspaces), (merger.row * 2 + (level & 1)) * length, merger.type
        )

    b = Task(kernel, "sort_chunks")
    with b.launch_each(schedule.tasks) as piece:
        merger, start, stop = chunk_of(b, piece)
        merger.sort(after(merger, 0), after(merger, 1), start, stop, chunk_bits)

    # All levels share this code, and tell it apart by the number that they call it with.
    any_level = b = Task(kernel, "sort_merge_runs")
    run_bits, piece = divide(b.number, level_tasks.pieces)
    merger, start, stop = chunk_of(b, piece)
    run, source = b.constant(1) << run_bits, after(merger, run_bits)
    first = start & (run * -2)
    middle, last = b.op("smin", first + run, length), b.op("smin", first + run * 2, length)
    share = merger.share(source, _Runs(first, middle, middle, last), start, chunk_bits, run_bits)
    merger.merge(source, share, after(merger, run_bits + 1), start, stop)
    for level in range(chunk_bits, levels):
        b = Task(kernel, "sort_level")
        with b.launch_each(level_tasks) as piece:
            b.call(any_level.function, b.parameters[0], piece + level * level_tasks.pieces, b.memo)

    b = Task(kernel, "sort_write")
    with b.launch_each(level_tasks) as piece:
        merger, start, stop = chunk_of(b, piece)
        merger.write(after(merger, levels), start, stop)
