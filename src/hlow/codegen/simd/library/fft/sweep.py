"""A sweep transforms many lines in one launch. Each task moves a panel of them to scratch and back.

The lines of a panel are in separate lanes, so the arithmetic needs no shuffles and lines never mix.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from hlow.codegen.indices import divide
from hlow.codegen.kernels import Task
from hlow.codegen.simd.library.fft import butterflies
from hlow.codegen.simd.library.fft.arrays import Arrays
from hlow.codegen.simd.library.fft.moves import move_across, move_along, move_scattered
from hlow.hlo.shapes import ceil_div
from hlow.kernel.ir import Function, Operand, Value
from hlow.schedule.library import fft_tables as tables
from hlow.schedule.library.fft_tables import Array
from hlow.schedule.simd.library.fft import Lines, Move, Sweep

_MOVERS = {Move.ALONG: move_along, Move.ACROSS: move_across, Move.SCATTERED: move_scattered}


def emit(b: Task, arrays: Arrays, sweep: Sweep) -> None:
    panel, work = _Panel(b, arrays, sweep), sweep.transforms
    with b.launch_each(sweep.tasks) as piece:
        outer, number = divide(piece, ceil_div(work.lines, sweep.lanes)) if work.outer > 1 else (0, piece)
        panel.transform_lines(_Position(number * sweep.lanes, outer))


def _places(order: Array) -> Array:
    """The panel's vectors that hold the two parts of each of these slots."""
    return (2 * order[:, None] + np.arange(2)).ravel()


class _Position(NamedTuple):
    first_line: Value
    outer: Value | int


class _Panel:
    """Builds the task of a sweep. An `order` gives the slot of each element."""

    def __init__(self, b: Task, arrays: Arrays, sweep: Sweep) -> None:
        self.b, self.arrays = b, arrays
        self.sweep, self.work = sweep, sweep.transforms
        self.vector = arrays.real.times(sweep.lanes)
        self.panel = b.scratch(0, 2 * sweep.slots * self.vector.nbytes)

    def _call(
        self, build: Callable[..., Function], options: tuple[Hashable, ...], *args: Operand | Array
    ) -> None:
        values = [self.arrays.table(self.b, x) if isinstance(x, np.ndarray) else x for x in args]
        self.b.call(self.b.shared_function(build, self.vector, *options), *values)

    def _place(self, place: Value | int) -> Value:
        return self.b.offset(self.panel, place * self.vector.nbytes)

    def _clear(self, first_place: int, stop: int, step: int = 1) -> None:
        if stop - first_place <= step:
            self.b.store(self.b.constant(0, self.vector), self._place(first_place))
        else:
            self._call(butterflies.clear, (), self.panel, first_place, stop, step)

    def _passes(self, panel: Value, length: int) -> Array:
        block = length
        for radix in self.sweep.radices:
            span = block // radix
            twiddles = tables.roots(np.outer(np.arange(span), np.arange(1, radix)), block)
            is_last = span == 1
            table = panel if is_last else twiddles  # The last pass reads none.
            self._call(butterflies.butterfly_pass, (radix, is_last), panel, length, span, table)
            block = span
        return tables.output_order(self.sweep.radices)

    def _transform(self, length: int) -> Array:
        """Transforms the first slots, and returns their order. The inverse only reverses it."""
        order = natural = np.arange(length)
        padded = self.sweep.bluestein_length
        if padded is None:
            order = self._passes(self.panel, length)
        else:
            chirp, spectrum = tables.bluestein(length, padded)
            second = self._place(2 * padded)
            self._call(butterflies.weigh, (), self.panel, self.panel, natural, chirp, length)
            self._clear(2 * length, 2 * padded)
            forwards = self._passes(self.panel, padded)
            self._call(butterflies.weigh, (), second, self.panel, forwards, spectrum, padded)
            backwards = self._passes(second, padded)[-natural]
            self._call(butterflies.weigh, (), self.panel, second, backwards, chirp, length)
        return order[-natural] if self.work.inverse else order

    def _fold(self, order: Array) -> None:
        half = self.work.complex_length
        twiddles = tables.fold_twiddles(half, half // 2 + 1, self.work.inverse)
        self._call(butterflies.fold, (), self.panel, order, twiddles, half)

    def _from_reals(self) -> Array:
        """Like `_to_reals`, returns the places of the result."""
        b, length, half = self.b, self.work.length, self.work.length // 2
        if length % 2:
            self._clear(1, 2 * length, 2)
            return _places(self._transform(length)[: half + 1])
        order = np.append(self._transform(half), half)
        for part in (0, 1):
            b.store(b.load(self.vector, self._place(part)), self._place(2 * half + part))
        self._fold(order)
        return _places(order)

    def _to_reals(self) -> Array:
        length, half = self.work.length, self.work.length // 2
        self._clear(1, 2)  # the first frequency is taken to be real, and so is the last of an even length
        if length % 2:
            self._call(butterflies.mirror, (), self.panel, length)
            return 2 * self._transform(length)
        self._clear(length + 1, length + 2)
        self._fold(np.arange(half + 1))
        return _places(self._transform(half))

    def _twist(self, order: Array, first_line: Value) -> None:
        work, lanes = self.work, self.vector.lanes
        frequencies, whole = np.arange(work.length), work.length * work.lines
        common = tables.roots(np.outer(np.arange(0, work.lines, lanes), frequencies), whole, work.inverse)
        by_lane = tables.roots(np.outer(frequencies, np.arange(lanes)), whole, work.inverse)
        own = self.b.offset(
            self.arrays.table(self.b, common), divide(first_line, lanes)[0] * (2 * work.length), self.vector
        )
        parts = np.stack([by_lane.real, by_lane.imag], 1)
        self._call(butterflies.twist, (), self.panel, order, own, parts, work.length)

    def _move(
        self, how: Move, lines: Lines, at: _Position, places: Array, scale: float | None = None
    ) -> None:
        """Fills the panel from the lines, or with a `scale` writes it to them."""
        b, lanes = self.b, self.vector.lanes
        is_ragged = self.work.lines % lanes > 0
        count = b.op("smin", self.work.lines - at.first_line, lanes) if is_ragged else b.constant(lanes)
        array = self.arrays.address(b, lines, at.first_line, at.outer)

        def move(how: Move) -> None:
            where = array, lines.line_stride, lines.step, count, len(places)
            self._call(_MOVERS[how], (scale is None,), self.panel, places * lanes, *where, scale or 1)

        if how is Move.ACROSS and is_ragged:
            with b.if_(count.eq(lanes)):
                move(how)
            with b.else_():
                move(Move.SCATTERED)
        else:
            move(how)

    def transform_lines(self, at: _Position) -> None:
        sweep, work, scale = self.sweep, self.work, self.work.scale
        if not work.real:
            self._move(sweep.move_in, work.source, at, np.arange(2 * work.length))
            order = self._transform(work.length)
            if work.twisted:
                self._twist(order, at.first_line)
            places = _places(order)
        elif not work.inverse:
            # Reals go in as pairs, and folding then doubles them. An odd number of them takes a slot each.
            is_odd = work.length % 2
            self._move(sweep.move_in, work.source, at, np.arange(work.length) * (2 if is_odd else 1))
            places = self._from_reals()
            scale = scale if is_odd else scale / 2
        else:
            spectrum = np.arange(2 * (work.length // 2 + 1))
            self._move(sweep.move_in, work.source, at, spectrum[:-2] if work.last_frequency else spectrum)
            if work.last_frequency and sweep.move_last_frequency:
                self._move(sweep.move_last_frequency, work.last_frequency, at, spectrum[-2:])
            places = self._to_reals()
        self._move(sweep.move_out, work.target, at, places, scale)
