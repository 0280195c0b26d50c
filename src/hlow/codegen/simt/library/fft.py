"""FFTs of any length. A block transforms whole lines in shared memory.

A line that is too long for that is a matrix whose columns and then rows are transformed, and one whose length
has a large prime factor is a convolution (Bluestein's). Both only change how a transform loads and stores.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hlow.codegen.kernels import Table, Workspace
from hlow.codegen.library.dft import Complex, small_transform
from hlow.codegen.library.indices import divide
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.codegen.simt.library.blocks import next_power_of_two, shared_out, wide
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.kernel.formats import storage_type
from hlow.kernel.ir import I32, Unit, Value
from hlow.schedule.library import fft_tables
from hlow.target.gpu import Gpu

_BLOCK_ELEMENTS = 2048  # that a block takes when it may choose
_REGISTERS = 32  # enough for radix 8

Array = Callable[[GridTask], Value]


class _Source(NamedTuple):
    load: Callable[[GridTask, Value, Value], Complex]  # (line, place)
    across: bool = False  # Neighbours in memory are of successive lines, not of one.


class _Target(NamedTuple):
    store: Callable[[GridTask, Value, Value, Complex], None]
    across: bool = False


def _swapped(x: Complex) -> Complex:
    """Swapping the parts before and after a transform makes it the inverse."""
    return Complex(x.imag, x.real)


class _Planner:
    def __init__(self, unit: Unit, node: Node) -> None:
        assert isinstance(unit.machine, Gpu)
        self.unit, self.node, self.gpu = unit, node, unit.machine
        self.kernel = GridKernel()
        self.part = storage_type(node.dtype.real)
        # The most numbers in a block. `skewed` leaves one slot in 33 empty, and each plane is rounded up.
        self.capacity = (self.gpu.shared_bytes - 64) // (2 * self.part.nbytes) * 32 // 33

    def table(self, numbers: fft_tables.Array) -> Array:
        table = Table(numbers.astype(f"c{2 * self.part.nbytes}"))
        return lambda b: b.resource(table)

    def workspace(self, count: int) -> Array:
        workspace = Workspace("work", count * 2 * self.part.nbytes)
        return lambda b: b.resource(workspace)

    def load(self, b: GridTask, array: Array, index: Value) -> Complex:
        pair = b.load(self.part.times(2), array(b), index * 2)
        return Complex(b.extract(pair, 0), b.extract(pair, 1))

    def store(self, b: GridTask, array: Array, index: Value, x: Complex) -> None:
        b.store(b.insert(b.splat(x.real, 2), x.imag, 1), array(b), index * 2)

    def lines_of(self, array: Array, length: int, stride: int = 1) -> tuple[_Source, _Target]:
        """The lines along the middle axis of an array of (any, length, stride)."""

        def index(line: Value, place: Value) -> Value:
            outer, inner = divide(line, stride)
            return (outer * length + place) * stride + inner

        return (
            _Source(lambda b, line, place: self.load(b, array, index(line, place)), stride > 1),
            _Target(lambda b, line, place, x: self.store(b, array, index(line, place), x), stride > 1),
        )

    def transform(
        self, lines: int, length: int, source: _Source, target: _Target, inverse: bool = False
    ) -> None:
        """Unscaled. All of a line is loaded before any of it is stored."""
        if inverse:
            swapped_source = source._replace(load=lambda b, *at: _swapped(source.load(b, *at)))
            swapped_target = target._replace(
                store=lambda b, line, k, x: target.store(b, line, k, _swapped(x))
            )
            self.transform(lines, length, swapped_source, swapped_target)
        elif not fft_tables.is_smooth(length):
            self._convolve(lines, length, source, target)
        elif length | 1 > self.capacity:
            self._split(lines, length, source, target)
        else:
            self._launch(lines, length, source, target)

    def _convolve(self, lines: int, length: int, source: _Source, target: _Target) -> None:
        padded = fft_tables.convolution_length(length)
        chirp, spectrum = map(self.table, fft_tables.bluestein(length, padded))
        products, to_products = self.lines_of(self.workspace(lines * padded), padded)

        def load(b: GridTask, line: Value, place: Value) -> Complex:
            inside = b.op("umin", place, length - 1)
            x = source.load(b, line, inside).times(self.load(b, chirp, inside))
            return Complex(*(b.select(place < length, part, 0) for part in x))

        def weigh(b: GridTask, line: Value, k: Value, x: Complex) -> None:
            to_products.store(b, line, k, x.times(self.load(b, spectrum, k)))

        def store(b: GridTask, line: Value, k: Value, x: Complex) -> None:
            with b.if_(k < length):
                target.store(b, line, k, x.times(self.load(b, chirp, k)))

        self.transform(lines, padded, source._replace(load=load), _Target(weigh))
        self.transform(lines, padded, products, target._replace(store=store), inverse=True)

    def _split(self, lines: int, length: int, source: _Source, target: _Target) -> None:
        height = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
        width, matrices = length // height, self.workspace(lines * length)
        # A twiddle is the product of two, so that the tables stay small.
        coarse = self.table(fft_tables.roots(np.arange(height) * width, length))
        fine = self.table(fft_tables.roots(np.arange(width), length))

        def load(b: GridTask, column: Value, place: Value) -> Complex:
            line, across = divide(column, width)
            return source.load(b, line, place * width + across)

        def twiddle(b: GridTask, column: Value, k: Value, x: Complex) -> None:
            line, across = divide(column, width)
            turns, rest = divide(k * across, width)
            x = x.times(self.load(b, coarse, turns).times(self.load(b, fine, rest)))
            self.store(b, matrices, line * length + k * width + across, x)

        def store(b: GridTask, row: Value, k: Value, x: Complex) -> None:
            line, down = divide(row, height)
            target.store(b, line, k * height + down, x)

        self.transform(lines * width, height, _Source(load, across=True), _Target(twiddle, across=True))
        self.transform(lines * height, width, self.lines_of(matrices, width)[0], _Target(store, across=True))

    def _launch(self, lines: int, length: int, source: _Source, target: _Target) -> None:
        pitch, passes = length | 1, fft_tables.radices(length, _REGISTERS)
        room = self.capacity if source.across or target.across else min(self.capacity, _BLOCK_ELEMENTS)
        group = min(1 << max(room // pitch, 1).bit_length() - 1, lines)
        threads = min(max(next_power_of_two(group * length) // 8, 32), 256, self.gpu.max_threads)
        b = GridTask(self.unit, "fft", self.node, self.kernel, threads)
        planes = [b.shared(self.part, group * pitch * 33 // 32 + 1) for _ in range(2)]

        def skewed(slot: Value) -> Value:
            """Strides that are powers of two would meet in one bank."""
            return slot + (slot >> 5)

        def get(slot: Value) -> Complex:
            return Complex(*(b.load(self.part, plane, skewed(slot)) for plane in planes))

        def put(slot: Value, x: Complex) -> None:
            for part, plane in zip(x, planes):
                b.store(part, plane, skewed(slot))

        def locate(number: Value, across: bool) -> tuple[Value, Value, Value]:
            """The line among all, the line in this block, and the place in it."""
            own, place = divide(number, group)[::-1] if across else divide(number, length)
            return wide(b.block_id) * group + wide(own), own, place

        with shared_out(b, group * length) as number:
            line, own, place = locate(number, source.across)
            put(own * pitch + place, source.load(b, b.op("umin", line, lines - 1), wide(place)))
        b.barrier()

        roots, span = self.table(fft_tables.roots(np.arange(length), length)), length
        for radix in passes:
            span //= radix
            with shared_out(b, group * length // radix) as number:
                own, butterfly = divide(number, length // radix)
                part, step = divide(butterfly, span)
                slots = [own * pitch + part * (span * radix) + step + span * n for n in range(radix)]
                for n, y in enumerate(small_transform(list(map(get, slots)))):
                    if n and span > 1:
                        y = y.times(self.load(b, roots, step * (n * length // (span * radix))))
                    put(slots[n], y)
            b.barrier()

        order = Table(fft_tables.output_order(passes).astype(np.int32))
        with shared_out(b, group * length) as number:
            line, own, k = locate(number, target.across)
            with b.if_(line < lines):
                target.store(b, line, wide(k), get(own * pitch + b.load(I32, b.resource(order), k)))
        b.launch(ceil_div(lines, group))


def fft_kernel(unit: Unit, node: Node) -> GridKernel:
    planner, kind, lengths = _Planner(unit, node), node.attrs["kind"], node.attrs["lengths"]
    (operand,), length, inverse = node.operands, lengths[-1], kind.startswith("I")
    lines, half = math.prod(node.dims[:-1]), length // 2 + 1
    scale = 1 / math.prod(lengths)

    def transform_columns(source: Array, target: Array, dims: tuple[int, ...]) -> Array:
        """Along all transformed axes but the last. Returns where the outcome is."""
        for axis in range(-len(lengths), -1):
            stride = math.prod(dims[axis + 1 :])
            columns = (
                planner.lines_of(source, dims[axis], stride)[0],
                planner.lines_of(target, dims[axis], stride)[1],
            )
            planner.transform(math.prod(dims) // dims[axis], dims[axis], *columns, inverse)
            source = target
        return source

    given: Array = functools.partial(GridTask.operand, index=0)
    if kind == "IRFFT":
        given = transform_columns(given, planner.workspace(operand.array.size), operand.dims)

    def load(b: GridTask, line: Value, place: Value) -> Complex:
        if kind == "RFFT":
            return Complex(b.load(planner.part, given(b), line * length + place), b.constant(0, planner.part))
        if kind != "IRFFT":
            return planner.load(b, given, line * length + place)
        x = planner.load(b, given, line * half + b.op("umin", place, length - place))
        is_real = place.eq(0) | (place * 2).eq(length)
        return Complex(x.real, b.select(is_real, 0, b.select(place < half, x.imag, -x.imag)))

    def store(b: GridTask, line: Value, k: Value, x: Complex) -> None:
        x = Complex(x.real * scale, x.imag * scale) if inverse else x
        if kind == "IRFFT":
            b.store(x.real, b.result(), line * length + k)
            return
        with b.if_(k < node.dims[-1]):
            planner.store(b, GridTask.result, line * node.dims[-1] + k, x)

    planner.transform(lines, length, _Source(load), _Target(store), inverse)
    if kind != "IRFFT":
        transform_columns(GridTask.result, GridTask.result, node.dims)
    return planner.kernel
