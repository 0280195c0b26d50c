"""The steps around the sweeps of long lines, with vectors along each line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.indices import divide
from hlow.codegen.kernels import Task
from hlow.codegen.simd.library.fft.arrays import Arrays
from hlow.hlo.shapes import ceil_div
from hlow.kernel.ir import Value
from hlow.schedule.library import fft_tables as tables
from hlow.schedule.simd.library.fft import Fold, VectorPass, Weigh


@contextmanager
def _each_vector(b: Task, step: VectorPass, lanes: int, start: int) -> Iterator[tuple[Value, Value]]:
    """Yields each line, and offsets that cover its reals from `start` on. The last two may overlap."""
    stop = 2 * step.length
    with b.launch_each(step.tasks) as piece:
        line, chunk = divide(piece, ceil_div(stop - start, step.chunk_reals))
        first = chunk * step.chunk_reals + start
        with b.loop(first, b.op("smin", first + step.chunk_reals, stop), lanes) as at:
            yield line, b.op("smin", at, stop - lanes)


def _multiply(b: Task, x: Value, y: Value) -> Value:
    """The product of vectors of interleaved complex numbers."""
    lanes = range(x.type.lanes)
    y_real, y_imag = (b.shuffle(y, y, [(lane & ~1) | part for lane in lanes]) for part in (0, 1))
    turned = b.shuffle(x, x, [lane ^ 1 for lane in lanes]) * b.vector([-1, 1] * (len(lanes) // 2), x.type)
    return b.op("muladd", x, y_real, turned * y_imag)


def weigh(b: Task, arrays: Arrays, step: Weigh, lanes: int, weights: tables.Array) -> None:
    vector = arrays.real.times(lanes)
    with _each_vector(b, step, lanes, 0) as (line, at):
        mask = None
        if len(weights) < step.length:
            mask = b.first_lanes(b.op("smax", 2 * len(weights) - at, 0), lanes)
        source, table = arrays.address(b, step.source, line), arrays.table(b, weights)
        product = _multiply(b, b.load(vector, source, at, mask), b.load(vector, table, at, mask))
        b.store(product, arrays.address(b, step.target, line), at)


def fold(b: Task, arrays: Arrays, step: Fold, lanes: int) -> None:
    """As `butterflies.fold` does for a panel."""
    real, half = arrays.real, step.length
    vector = real.times(lanes)
    twiddles = arrays.table(b, tables.fold_twiddles(half, half, step.inverse))
    with _each_vector(b, step, lanes, 2) as (line, at):
        before, after = arrays.address(b, step.source, line), arrays.address(b, step.target, line)
        x, mirror = b.load(vector, before, at), b.load(vector, before, 2 * half + 2 - lanes - at)
        reverse = [(lanes - 1 - lane) ^ 1 for lane in range(lanes)]
        y = b.shuffle(mirror, mirror, reverse) * b.vector([1, -1] * (lanes // 2), real)
        b.store(x + y + _multiply(b, x - y, b.load(vector, twiddles, at)), after, at)
        # The first and the last frequency are real, and share one pair.
        with b.if_(at.eq(2), unlikely=True):
            x, y = b.load(real, before), b.load(real, before, 2 * half if step.inverse else 1)
            zero = b.constant(0, real)
            ends = {0: (x + y) * 2, 1: zero, 2 * half: (x - y) * 2, 2 * half + 1: zero}
            for index, value in ({0: x + y, 1: x - y} if step.inverse else ends).items():
                b.store(value, after, index)
