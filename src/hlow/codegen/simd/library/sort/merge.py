"""A stable merge sort of positions, for any comparator. Even an inconsistent one gives a permutation."""

from __future__ import annotations

from hlow.codegen.kernels import Task
from hlow.codegen.library.rows import RowAccess
from hlow.kernel.ir import I32, I64, Value
from hlow.schedule.simd.library.sort import MergeSort


def emit(b: Task, rows: RowAccess, schedule: MergeSort) -> None:
    length = rows.length
    type = I32 if length < 2**31 else I64
    first, second = (b.scratch(n * length * type.nbytes, length * type.nbytes) for n in (0, 1))

    def position_at(positions: Value, at: Value) -> Value:
        return b.resize(b.load(type, positions, at), I64, False)

    with b.launch_each(schedule.tasks) as row:
        with b.loop(0, length) as at:
            b.store(b.resize(at, type, False), first, at)
        filled, spare = b.variable(first), b.variable(second)
        with b.loop(0, (length - 1).bit_length()) as level:
            source, target, run = filled.get(), spare.get(), b.constant(1) << level
            with b.loop(0, length, run * 2) as start:
                middle, stop = b.op("smin", start + run, length), b.op("smin", start + run * 2, length)
                taken_left = b.variable(start)
                with b.loop(start, stop) as at:
                    left = taken_left.get()
                    right = at - left + middle
                    x, y = (position_at(source, b.op("smin", head, stop - 1)) for head in (left, right))
                    from_right = (left >= middle) | ((right < stop) & rows.precedes(b, row, y, x))
                    b.store(b.resize(b.select(from_right, y, x), type, False), target, at)
                    taken_left.set(left + b.cast("zext", ~from_right, I64))
            filled.set(target)
            spare.set(source)
        ordered = filled.get()
        with b.loop(0, rows.kept) as rank:
            rows.write(b, row, rank, position_at(ordered, rank))
