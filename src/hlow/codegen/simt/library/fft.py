"""Runs an FFT. The four-step method and Bluestein's only change how a block's transforms load and store."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from hlow.codegen.indices import divide, wide
from hlow.codegen.kernels import Table
from hlow.codegen.library.dft import ComplexValue, small_transform
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.kernel.formats import storage_type
from hlow.kernel.ir import I32, Value
from hlow.schedule.library import fft_tables
from hlow.schedule.simt.library.fft import BANKS, Bluestein, FourStep, GridFft, InBlock, Transform

Array = Callable[[GridTask], Value]
# Both take a line and a place in it.
_Source = Callable[[GridTask, Value, Value], ComplexValue]
_Target = Callable[[GridTask, Value, Value, ComplexValue], None]


def _swapped(x: ComplexValue) -> ComplexValue:
    """Swapping the parts before and after a transform makes it the inverse."""
    return ComplexValue(x.imag, x.real)


class _FftEmitter:
    def __init__(self, kernel: GridKernel) -> None:
        self.kernel = kernel
        self.part = storage_type(kernel.node.dtype.real)

    def table(self, numbers: fft_tables.Array) -> Array:
        table = Table(numbers.astype(f"c{2 * self.part.nbytes}"))
        return lambda b: b.resource(table)

    def load(self, b: GridTask, array: Array, index: Value) -> ComplexValue:
        pair = b.load(self.part.times(2), array(b), index * 2)
        return ComplexValue(b.extract(pair, 0), b.extract(pair, 1))

    def store(self, b: GridTask, array: Array, index: Value, x: ComplexValue) -> None:
        b.store(b.insert(b.splat(x.real, 2), x.imag, 1), array(b), index * 2)

    def lines_of(self, array: Array, length: int, stride: int = 1) -> tuple[_Source, _Target]:
        """The lines along the middle axis of an array of (any, length, stride)."""

        def index(line: Value, place: Value) -> Value:
            outer, inner = divide(line, stride)
            return (outer * length + place) * stride + inner

        return (
            lambda b, line, place: self.load(b, array, index(line, place)),
            lambda b, line, place, x: self.store(b, array, index(line, place), x),
        )

    def transform(self, how: Transform, source: _Source, target: _Target, inverse: bool = False) -> None:
        """Unscaled. All of a line is loaded before any of it is stored."""
        if inverse:
            self.transform(
                how,
                lambda b, line, place: _swapped(source(b, line, place)),
                lambda b, line, k, x: target(b, line, k, _swapped(x)),
            )
        elif isinstance(how, Bluestein):
            self._convolve(how, source, target)
        elif isinstance(how, FourStep):
            self._split(how, source, target)
        else:
            self._launch(how, source, target)

    def _convolve(self, how: Bluestein, source: _Source, target: _Target) -> None:
        length, padded = how.length, how.forward.length
        chirp, spectrum = map(self.table, fft_tables.bluestein(length, padded))
        workspace = functools.partial(GridTask.named, name=how.workspace)
        products, to_products = self.lines_of(workspace, padded)

        def load(b: GridTask, line: Value, place: Value) -> ComplexValue:
            inside = b.op("umin", place, length - 1)
            x = source(b, line, inside).times(self.load(b, chirp, inside))
            return ComplexValue(*(b.select(place < length, part, 0) for part in x))

        def weigh(b: GridTask, line: Value, k: Value, x: ComplexValue) -> None:
            to_products(b, line, k, x.times(self.load(b, spectrum, k)))

        def store(b: GridTask, line: Value, k: Value, x: ComplexValue) -> None:
            with b.if_(k < length):
                target(b, line, k, x.times(self.load(b, chirp, k)))

        self.transform(how.forward, load, weigh)
        self.transform(how.backward, products, store, inverse=True)

    def _split(self, how: FourStep, source: _Source, target: _Target) -> None:
        length, height, width = how.length, how.columns.length, how.rows.length
        matrices = functools.partial(GridTask.named, name=how.workspace)
        # A twiddle is the product of two, so that the tables stay small.
        coarse = self.table(fft_tables.roots(np.arange(height) * width, length))
        fine = self.table(fft_tables.roots(np.arange(width), length))

        def load(b: GridTask, column: Value, place: Value) -> ComplexValue:
            line, across = divide(column, width)
            return source(b, line, place * width + across)

        def twiddle(b: GridTask, column: Value, k: Value, x: ComplexValue) -> None:
            line, across = divide(column, width)
            turns, rest = divide(k * across, width)
            x = x.times(self.load(b, coarse, turns).times(self.load(b, fine, rest)))
            self.store(b, matrices, line * length + k * width + across, x)

        def store(b: GridTask, row: Value, k: Value, x: ComplexValue) -> None:
            line, down = divide(row, height)
            target(b, line, k * height + down, x)

        self.transform(how.columns, load, twiddle)
        self.transform(how.rows, self.lines_of(matrices, width)[0], store)

    def _launch(self, how: InBlock, source: _Source, target: _Target) -> None:
        lines, length, group, pitch = how.lines, how.length, how.group, how.pitch
        b = GridTask(self.kernel, "fft", how)
        planes = [b.shared(self.part, group * pitch * (BANKS + 1) // BANKS + 1) for _ in range(2)]

        def skewed(slot: Value) -> Value:
            """Strides that are powers of two would meet in one bank."""
            return slot + (slot >> BANKS.bit_length() - 1)

        def get(slot: Value) -> ComplexValue:
            return ComplexValue(*(b.load(self.part, plane, skewed(slot)) for plane in planes))

        def put(slot: Value, x: ComplexValue) -> None:
            for part, plane in zip(x, planes):
                b.store(part, plane, skewed(slot))

        def locate(number: Value, across: bool) -> tuple[Value, Value, Value]:
            """The line among all, the line in this block, and the place in it."""
            own, place = divide(number, group)[::-1] if across else divide(number, length)
            return wide(b.block_id) * group + wide(own), own, place

        with b.shared_out(group * length) as number:
            line, own, place = locate(number, how.loads_across)
            put(own * pitch + place, source(b, b.op("umin", line, lines - 1), wide(place)))
        b.barrier()

        roots, span = self.table(fft_tables.roots(np.arange(length), length)), length
        for radix in how.radices:
            span //= radix
            with b.shared_out(group * length // radix) as number:
                own, butterfly = divide(number, length // radix)
                part, step = divide(butterfly, span)
                slots = [own * pitch + part * (span * radix) + step + span * n for n in range(radix)]
                for n, y in enumerate(small_transform(list(map(get, slots)))):
                    if n and span > 1:
                        y = y.times(self.load(b, roots, step * (n * length // (span * radix))))
                    put(slots[n], y)
            b.barrier()

        order = Table(fft_tables.output_order(list(how.radices)).astype(np.int32))
        with b.shared_out(group * length) as number:
            line, own, k = locate(number, how.stores_across)
            with b.if_(line < lines):
                target(b, line, wide(k), get(own * pitch + b.load(I32, b.resource(order), k)))
        b.launch()


def emit(kernel: GridKernel, schedule: GridFft) -> None:
    node, emitter = kernel.node, _FftEmitter(kernel)
    kind, lengths = node.attrs["kind"], node.attrs["lengths"]
    length, inverse = lengths[-1], kind.startswith("I")
    half, scale = length // 2 + 1, 1 / math.prod(lengths)

    def transform_other_axes(source: Array, target: Array, dims: tuple[int, ...]) -> None:
        for axis, how in enumerate(schedule.other_axes, -len(lengths)):
            stride = math.prod(dims[axis + 1 :])
            load, _ = emitter.lines_of(source, dims[axis], stride)
            _, store = emitter.lines_of(target, dims[axis], stride)
            emitter.transform(how, load, store, inverse)
            source = target

    given: Array = functools.partial(GridTask.operand, index=0)
    if schedule.spectrum:
        spectrum = functools.partial(GridTask.named, name=schedule.spectrum)
        transform_other_axes(given, spectrum, node.operands[0].dims)
        given = spectrum

    def load(b: GridTask, line: Value, place: Value) -> ComplexValue:
        if kind == "RFFT":
            return ComplexValue(
                b.load(emitter.part, given(b), line * length + place), b.constant(0, emitter.part)
            )
        if kind != "IRFFT":
            return emitter.load(b, given, line * length + place)
        x = emitter.load(b, given, line * half + b.op("umin", place, length - place))
        is_real = place.eq(0) | (place * 2).eq(length)
        return ComplexValue(x.real, b.select(is_real, 0, b.select(place < half, x.imag, -x.imag)))

    def store(b: GridTask, line: Value, k: Value, x: ComplexValue) -> None:
        x = ComplexValue(x.real * scale, x.imag * scale) if inverse else x
        if kind == "IRFFT":
            b.store(x.real, b.result(), line * length + k)
            return
        with b.if_(k < node.dims[-1]):
            emitter.store(b, GridTask.result, line * node.dims[-1] + k, x)

    emitter.transform(schedule.last_axis, load, store, inverse)
    if not schedule.spectrum:
        transform_other_axes(GridTask.result, GridTask.result, node.dims)
