"""A stable merge sort of positions, for any comparator. Even an inconsistent one gives a permutation."""

from __future__ import annotations

from typing import NamedTuple

from hlow.codegen.indices import divide
from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.library.rows import RowAccess
from hlow.hlo.shapes import ceil_div
from hlow.kernel.builder import get_all, set_all
from hlow.kernel.ir import I64, Function, Type, Value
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
    chunk_bits, length = schedule.chunk_bits, rows.length
    assert chunk_bits
    levels, chunks = (length - 1).bit_length(), ceil_div(length, 1 << chunk_bits)
    pieces = rows.count * chunks

    def after(level: Value | int) -> Value:
        """The row's list that holds runs of 2**level."""
        return b.offset(b.resource(*schedule.workspaces), (row * 2 + (level & 1)) * length, merger.type)

    # One function does any stage of any chunk, so that launches differ only in the numbers that they give it.
    b = Task(kernel, "sort_stage")
    stage, piece = divide(b.number, pieces)
    row, chunk = divide(piece, chunks)
    merger, start, run_bits = _Merger(b, rows, row, schedule), chunk << chunk_bits, stage + (chunk_bits - 1)
    stop, stages = b.op("smin", start + (1 << chunk_bits), length), levels - chunk_bits + 2
    with b.if_(stage.eq(0)):
        merger.sort(after(0), after(1), start, stop, chunk_bits)
    with b.if_(stage.eq(stages - 1)):
        merger.write(after(levels), start, stop)
    with b.if_((stage > 0) & (stage < stages - 1)):
        run = b.constant(1) << run_bits
        first = start & (run * -2)
        middle, last = b.op("smin", first + run, length), b.op("smin", first + run * 2, length)
        share = merger.share(after(run_bits), _Runs(first, middle, middle, last), start, chunk_bits, run_bits)
        merger.merge(after(run_bits), share, after(run_bits + 1), start, stop)
    _launch_stages(kernel, schedule, b.function, stages, chunks)


def _launch_stages(
    kernel: CpuKernel, schedule: MergeSort, function: Function, stages: int, chunks: int
) -> None:
    def run(b: Task, stage: Value | int, piece: Value) -> None:
        b.call(function, b.parameters[0], piece + stage * (schedule.rows.count * chunks), b.memo)

    if schedule.level_tasks is None:
        b = Task(kernel, "sort_merge")
        with b.launch_each(schedule.tasks) as row, b.loop(0, stages) as stage, b.loop(0, chunks) as chunk:
            run(b, stage, row * chunks + chunk)
        return
    for number in range(stages):
        b = Task(kernel, "sort_merge")
        with b.launch_each(schedule.level_tasks if number else schedule.tasks) as piece:
            run(b, number, piece)
