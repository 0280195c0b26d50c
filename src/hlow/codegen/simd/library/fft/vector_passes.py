"""The steps around the sweeps of long lines, with vectors along each line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.indices import divide
from hlow.codegen.kernels import Task
from hlow.codegen.simd.library.fft.arrays import Arrays
from hlow.codegen.simd.library.strided_copy import strided_copy
from hlow.hlo.shapes import ceil_div
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Function, Type, Unit, Value
from hlow.schedule.library import fft_tables as tables
from hlow.schedule.simd.library.fft import Fold, Rearrange, VectorPass, Weigh


@contextmanager
def _each_chunk(b: Task, arrays: Arrays, step: VectorPass, start: int) -> Iterator[list[Value]]:
    """Yields a source line, its target, and the bounds of a chunk of their reals from `start` on."""
    stop = 2 * step.length
    with b.launch_each(step.tasks) as piece:
        line, chunk = divide(piece, ceil_div(stop - start, step.chunk_reals))
        first = chunk * step.chunk_reals + start
        lines = [arrays.address(b, each, line) for each in (step.source, step.target)]
        yield [*lines, first, b.op("smin", first + step.chunk_reals, stop)]


def _multiply(b: Builder, x: Value, y: Value) -> Value:
    """The product of vectors of interleaved complex numbers."""
    lanes = range(x.type.lanes)
    y_real, y_imag = (b.shuffle(y, y, [(lane & ~1) | part for lane in lanes]) for part in (0, 1))
    turned = b.shuffle(x, x, [lane ^ 1 for lane in lanes]) * b.vector([-1, 1] * (len(lanes) // 2), x.type)
    return b.op("muladd", x, y_real, turned * y_imag)


def _weigh_function(unit: Unit, vector: Type) -> Function:
    """Reals beyond the weights become zero. The last two vectors of a line may overlap."""
    b = Builder(unit, "fft_weigh_line", [POINTER, POINTER, I64, I64, POINTER, I64])
    source, target, first, stop, weights, weighed = b.parameters
    with b.loop(first, stop, vector.lanes) as step:
        at = b.op("smin", step, stop - vector.lanes)
        with b.if_(at + vector.lanes <= weighed):
            b.store(_multiply(b, b.load(vector, source, at), b.load(vector, weights, at)), target, at)
        with b.else_():
            mask = b.first_lanes(b.op("smax", weighed - at, 0), vector.lanes)
            factors = [b.load(vector, each, at, mask) for each in (source, weights)]
            b.store(_multiply(b, *factors), target, at)
    return b.function


def weigh(b: Task, arrays: Arrays, step: Weigh, lanes: int) -> None:
    chirp, spectrum = arrays.bluestein(*step.bluestein_lengths, step.inverse)
    weights = chirp if step.table == "chirp" else spectrum
    function = b.shared_function(_weigh_function, arrays.real.times(lanes))
    with _each_chunk(b, arrays, step, 0) as chunk:
        b.call(function, *chunk, b.resource(weights), 2 * len(weights.data))


def _fold_function(unit: Unit, vector: Type, inverse: bool) -> Function:
    """As `butterflies.fold` does for a panel. The last two vectors of a line may overlap."""
    b = Builder(unit, "fft_fold_line", [POINTER, POINTER, I64, I64, POINTER, I64])
    before, after, first, stop, twiddles, reals = b.parameters
    real, lanes = vector.scalar, vector.lanes
    with b.loop(first, stop, lanes) as step:
        at = b.op("smin", step, stop - lanes)
        x, mirror = b.load(vector, before, at), b.load(vector, before, reals + (2 - lanes) - at)
        reverse = [(lanes - 1 - lane) ^ 1 for lane in range(lanes)]
        y = b.shuffle(mirror, mirror, reverse) * b.vector([1, -1] * (lanes // 2), real)
        b.store(x + y + _multiply(b, x - y, b.load(vector, twiddles, at)), after, at)
    # The first and the last frequency are real, and share one pair.
    with b.if_(first.eq(2)):
        x, y = b.load(real, before), b.load(real, before, reals if inverse else 1)
        zero = b.constant(0, real)
        ends: list[tuple[Value | int, Value]] = [(0, x + y), (1, x - y)]
        if not inverse:
            ends = [(0, (x + y) * 2), (1, zero), (reals, (x - y) * 2), (reals + 1, zero)]
        for index, value in ends:
            b.store(value, after, index)
    return b.function


def fold(b: Task, arrays: Arrays, step: Fold, lanes: int) -> None:
    twiddles = arrays.table(b, tables.fold_twiddles(step.length, step.length, step.inverse))
    function = b.shared_function(_fold_function, arrays.real.times(lanes), step.inverse)
    with _each_chunk(b, arrays, step, 2) as chunk:
        b.call(function, *chunk, twiddles, 2 * step.length)


def rearrange(b: Task, arrays: Arrays, step: Rearrange) -> None:
    with b.launch_each(step.tasks) as piece:
        outer, chunk = divide(piece, ceil_div(step.length, step.chunk_length))
        first = chunk * step.chunk_length
        sides: list[Value | int] = []
        for lines in (step.target, step.source):
            start = b.offset(arrays.address(b, lines, 0, outer), first * lines.step, arrays.real)
            sides += [start, lines.step, lines.line_stride]
        count = b.op("smin", step.length - first, step.chunk_length)
        b.call(b.shared_function(strided_copy, arrays.real.times(2)), *sides, count, step.lines)
