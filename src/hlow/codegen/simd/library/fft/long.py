"""Transforms lines that are too long for a panel or too few to fill one, by folding each into a matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hlow.codegen.kernels import Task
from hlow.codegen.library.indices import divide
from hlow.codegen.simd.library.fft.sweep import LARGEST_PANEL_BYTES, Lines, Plan, Sweep, panel_slots
from hlow.codegen.simd.library.tasks import launch_each
from hlow.hlo.shapes import ceil_div
from hlow.kernel.ir import Value
from hlow.schedule.library import fft_tables as tables

_SHORTEST_LINE = 256
_CHUNK_REALS = 8192


def is_long(plan: Plan, sweep: Sweep) -> bool:
    """Whether `transform_long` suits a sweep of contiguous lines."""
    length = sweep.complex_length
    if length < _SHORTEST_LINE or sweep.real and sweep.length % 2:
        return False
    panel_bytes = 2 * panel_slots(length) * plan.lanes * plan.real.nbytes
    return 2 * sweep.lines <= plan.lanes or panel_bytes > LARGEST_PANEL_BYTES


def _temporary(plan: Plan, lines: int, length: int) -> Lines:
    return Lines(plan.workspace(2 * lines * length), 2 * length)


@contextmanager
def _each_vector(plan: Plan, b: Task, lines: int, start: int, stop: int) -> Iterator[tuple[Value, Value]]:
    """Yields each line, and offsets that cover its reals from start to stop. The last two may overlap."""
    chunks = ceil_div(stop - start, _CHUNK_REALS)
    with launch_each(b, lines * chunks, (stop - start) / chunks) as piece:
        line, chunk = divide(piece, chunks)
        first = chunk * _CHUNK_REALS + start
        with b.loop(first, b.op("smin", first + _CHUNK_REALS, stop), plan.lanes) as at:
            yield line, b.op("smin", at, stop - plan.lanes)


def _multiply(b: Task, x: Value, y: Value) -> Value:
    """The product of vectors of interleaved complex numbers."""
    lanes = range(x.type.lanes)
    y_real, y_imag = (b.shuffle(y, y, [lane & ~1 | part for lane in lanes]) for part in (0, 1))
    turned = b.shuffle(x, x, [lane ^ 1 for lane in lanes]) * b.vector([-1, 1] * (len(lanes) // 2), x.type)
    return b.op("muladd", x, y_real, turned * y_imag)


def _weigh(plan: Plan, source: Lines, target: Lines, lines: int, weights: tables.Array, length: int) -> None:
    """Multiplies each line by the weights, and pads it with zeros to `length`."""
    b, vector = plan.task("fft_weigh"), plan.real.times(plan.lanes)
    with _each_vector(plan, b, lines, 0, 2 * length) as (line, at):
        mask = None
        if len(weights) < length:
            mask = b.first_lanes(b.op("smax", 2 * len(weights) - at, 0), plan.lanes)
        x, y = (
            b.load(vector, array, at, mask)
            for array in (plan.address(b, source, line), plan.table(b, weights))
        )
        b.store(_multiply(b, x, y), plan.address(b, target, line), at)


def _fold(plan: Plan, source: Lines, target: Lines, lines: int, half: int, inverse: bool) -> None:
    """`fft_butterflies.fold`, with vectors along the line."""
    b, lanes, real = plan.task("fft_fold"), plan.lanes, plan.real
    vector, twiddles = real.times(lanes), plan.table(b, tables.fold_twiddles(half, half, inverse))
    with _each_vector(plan, b, lines, 2, 2 * half) as (line, at):
        before, after = plan.address(b, source, line), plan.address(b, target, line)
        x, mirror = b.load(vector, before, at), b.load(vector, before, 2 * half + 2 - lanes - at)
        reverse = [(lanes - 1 - lane) ^ 1 for lane in range(lanes)]
        y = b.shuffle(mirror, mirror, reverse) * b.vector([1, -1] * (lanes // 2), real)
        b.store(x + y + _multiply(b, x - y, b.load(vector, twiddles, at)), after, at)
        with b.if_(at.eq(2), unlikely=True):
            x, y = b.load(real, before), b.load(real, before, 2 * half if inverse else 1)
            zero = b.constant(0, real)
            ends = {0: (x + y) * 2, 1: zero, 2 * half: (x - y) * 2, 2 * half + 1: zero}
            for index, value in ({0: x + y, 1: x - y} if inverse else ends).items():
                b.store(value, after, index)


def _four_step(plan: Plan, sweep: Sweep, height: int) -> None:
    """Sees a line as a matrix: transforms the columns, twists and transposes, and transforms the columns."""
    width = sweep.length // height

    def matrix(lines: Lines, line_stride: int, step: int) -> Lines:
        return Lines(lines.buffer, line_stride, step, lines.line_stride, lines.offset)

    source, rows = matrix(sweep.source, 2, 2 * width), matrix(sweep.target, 2 * height, 2)
    columns = matrix(sweep.target, 2, 2 * height)
    plan.sweep(Sweep(source, rows, height, width, sweep.lines, sweep.inverse, twisted=True))
    plan.sweep(Sweep(columns, columns, width, height, sweep.lines, sweep.inverse, scale=sweep.scale))


def _height(length: int) -> int:
    return next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)


def _bluestein(plan: Plan, sweep: Sweep) -> None:
    lines, padded = sweep.lines, tables.convolution_length(sweep.length, plan.lanes)
    chirp, spectrum = tables.bluestein(sweep.length, padded, sweep.inverse)
    signal, frequencies = _temporary(plan, lines, padded), _temporary(plan, lines, padded)
    _weigh(plan, sweep.source, signal, lines, chirp, padded)
    _four_step(plan, Sweep(signal, frequencies, padded, lines), _height(padded))
    _weigh(plan, frequencies, frequencies, lines, spectrum, padded)
    _four_step(
        plan, Sweep(frequencies, signal, padded, lines, inverse=True, scale=sweep.scale), _height(padded)
    )
    _weigh(plan, signal, sweep.target, lines, chirp, sweep.length)


def transform_long(plan: Plan, sweep: Sweep) -> None:
    """Does the work of a sweep of contiguous lines, whose source and target must be apart."""
    if sweep.real:
        half = sweep.complex_length
        pairs, halved = _temporary(plan, sweep.lines, half), replace(sweep, real=False, length=half)
        if sweep.inverse:
            _fold(plan, sweep.source, pairs, sweep.lines, half, inverse=True)
            transform_long(plan, replace(halved, source=pairs))
        else:
            transform_long(plan, replace(halved, target=pairs, scale=sweep.scale / 2))
            _fold(plan, pairs, sweep.target, sweep.lines, half, inverse=False)
    elif (height := _height(sweep.length)) >= 8:
        _four_step(plan, sweep, height)
    else:
        _bluestein(plan, sweep)
