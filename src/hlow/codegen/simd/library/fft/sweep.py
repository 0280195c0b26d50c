"""A sweep transforms many lines in one launch. Each task moves a panel of them to scratch and back.

The lines of a panel are in separate lanes, so the arithmetic needs no shuffles and lines never mix.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from hlow.codegen.kernels import Kernel, Table, Task, Workspace
from hlow.codegen.library.indices import divide
from hlow.codegen.simd.library.fft import butterflies
from hlow.codegen.simd.library.fft.moves import move_across, move_along, move_scattered
from hlow.codegen.simd.library.tasks import launch_each
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.kernel.ir import F32, F64, Function, Operand, Unit, Value
from hlow.schedule.library import fft_tables as tables
from hlow.schedule.library.fft_tables import Array

LARGEST_PANEL_BYTES = 1 << 20


class Lines(NamedTuple):
    """Where lines lie, counted in reals. `step` goes from one pair of reals to the next."""

    buffer: Literal["operand", "result"] | Workspace
    line_stride: int
    step: int = 2
    outer_stride: int = 0
    offset: int = 0

    def swapped(self) -> Lines:
        return self._replace(line_stride=self.outer_stride, outer_stride=self.line_stride)


@dataclass(frozen=True)
class Sweep:
    """Unscaled transforms of outer * lines lines, times `scale`. Source and target may be the same."""

    source: Lines
    target: Lines
    length: int
    lines: int
    outer: int = 1
    inverse: bool = False
    real: bool = False  # whether one side is real, and the other holds length // 2 + 1 frequencies
    scale: float = 1
    twisted: bool = False  # whether frequency k of line n turns by k * n / (length * lines)
    last_frequency: Lines | None = None  # where the source's last element lies, if apart from the rest

    @property
    def complex_length(self) -> int:
        return self.length // 2 if self.real and self.length % 2 == 0 else self.length


def panel_slots(length: int) -> int:
    return length + 1 if tables.is_smooth(length) else 2 * tables.convolution_length(length)


class Plan:
    """The kernel of an FFT node, as its launches are added."""

    def __init__(self, unit: Unit, node: Node) -> None:
        self.unit, self.node, self.kernel = unit, node, Kernel()
        self.real = F32 if node.dtype.real.bits == 32 else F64
        self.lanes = unit.machine.lanes(self.real.nbytes)
        self._tables: dict[bytes, Table] = {}

    def task(self, name: str) -> Task:
        return Task(self.unit, name, self.node, self.kernel)

    def workspace(self, reals: int) -> Workspace:
        return Workspace("work", reals * self.real.nbytes)

    def table(self, b: Task, numbers: Array) -> Value:
        """Integers become i32, and other numbers take the precision of the transform."""
        types = {"i": "i4", "f": f"f{self.real.nbytes}", "c": f"c{2 * self.real.nbytes}"}
        data = np.ascontiguousarray(numbers, types[numbers.dtype.kind])
        return b.resource(self._tables.setdefault(data.tobytes(), Table(data)))

    def address(self, b: Task, lines: Lines, line: Value, outer: Value | int = 0) -> Value:
        if isinstance(lines.buffer, Workspace):
            base = b.resource(lines.buffer)
        else:
            base = b.operand(0) if lines.buffer == "operand" else b.result()
        return b.offset(base, line * lines.line_stride + outer * lines.outer_stride + lines.offset, self.real)

    def sweep(self, sweep: Sweep) -> None:
        if sweep.lines < min(sweep.outer, self.lanes // 2) and not sweep.twisted:
            source, target = sweep.source.swapped(), sweep.target.swapped()
            sweep = replace(sweep, source=source, target=target, lines=sweep.outer, outer=sweep.lines)
        _Panel(self, sweep).launch()


def _places(order: Array) -> Array:
    """The panel's vectors that hold the two parts of each of these slots."""
    return (2 * order[:, None] + np.arange(2)).ravel()


class _Position(NamedTuple):
    first_line: Value
    outer: Value | int


class _Panel:
    """Builds the task of a sweep. An `order` gives the slot of each element."""

    def __init__(self, plan: Plan, sweep: Sweep) -> None:
        self.plan, self.sweep, self.b = plan, sweep, plan.task("fft")
        self.slots = panel_slots(sweep.complex_length)
        lanes = plan.lanes
        while lanes > 1 and 2 * self.slots * lanes * plan.real.nbytes > LARGEST_PANEL_BYTES:
            lanes //= 2
        self.vector = plan.real.times(lanes)
        self.panel = self.b.scratch(0, 2 * self.slots * self.vector.nbytes)

    def _call(
        self, build: Callable[..., Function], options: tuple[Hashable, ...], *args: Operand | Array
    ) -> None:
        unit = self.plan.unit
        function = unit.shared((build, self.vector, options), lambda: build(unit, self.vector, *options))
        self.b.call(function, *(self.plan.table(self.b, x) if isinstance(x, np.ndarray) else x for x in args))

    def _place(self, place: Value | int) -> Value:
        return self.b.offset(self.panel, place * self.vector.nbytes)

    def _clear(self, first_place: int, stop: int, step: int = 1) -> None:
        with self.b.loop(first_place, stop, step) as place:
            self.b.store(self.b.constant(0, self.vector), self._place(place))

    def _passes(self, panel: Value, length: int) -> Array:
        radices, block = tables.radices(length, self.b.machine.vector_registers), length
        for radix in radices:
            span = block // radix
            twiddles = tables.roots(np.outer(np.arange(span), np.arange(1, radix)), block)
            options = radix, span == 1
            self._call(
                butterflies.butterfly_pass, options, panel, length, span, twiddles if span > 1 else panel
            )
            block = span
        return tables.output_order(radices)

    def _transform(self, length: int) -> Array:
        """Transforms the first slots, and returns their order. The inverse only reverses it."""
        order = natural = np.arange(length)
        if tables.is_smooth(length):
            order = self._passes(self.panel, length)
        else:
            padded = tables.convolution_length(length)
            (chirp, spectrum), second = tables.bluestein(length, padded), self._place(2 * padded)
            self._call(butterflies.weigh, (), self.panel, self.panel, natural, chirp, length)
            self._clear(2 * length, 2 * padded)
            forwards = self._passes(self.panel, padded)
            self._call(butterflies.weigh, (), second, self.panel, forwards, spectrum, padded)
            backwards = self._passes(second, padded)[-natural]
            self._call(butterflies.weigh, (), self.panel, second, backwards, chirp, length)
        return order[-natural] if self.sweep.inverse else order

    def _fold(self, order: Array) -> None:
        half = self.sweep.complex_length
        twiddles = tables.fold_twiddles(half, half // 2 + 1, self.sweep.inverse)
        self._call(butterflies.fold, (), self.panel, order, twiddles, half)

    def _from_reals(self) -> Array:
        """Like `_to_reals`, returns the places of the result."""
        b, length, half = self.b, self.sweep.length, self.sweep.length // 2
        if length % 2:
            self._clear(1, 2 * length, 2)
            return _places(self._transform(length)[: half + 1])
        order = np.append(self._transform(half), half)
        for part in (0, 1):
            b.store(b.load(self.vector, self._place(part)), self._place(2 * half + part))
        self._fold(order)
        return _places(order)

    def _to_reals(self) -> Array:
        b, length, half = self.b, self.sweep.length, self.sweep.length // 2
        self._clear(1, 2)  # the first frequency is taken to be real, and so is the last of an even length
        if length % 2:
            with b.loop(2, length + 1, 2) as place:
                b.store(b.load(self.vector, self._place(place)), self._place(2 * length - place))
                b.store(-b.load(self.vector, self._place(place + 1)), self._place(2 * length + 1 - place))
            return 2 * self._transform(length)
        self._clear(length + 1, length + 2)
        self._fold(np.arange(half + 1))
        return _places(self._transform(half))

    def _twist(self, order: Array, first_line: Value) -> None:
        sweep, lanes = self.sweep, self.vector.lanes
        frequencies, whole = np.arange(sweep.length), sweep.length * sweep.lines
        common = tables.roots(np.outer(np.arange(0, sweep.lines, lanes), frequencies), whole, sweep.inverse)
        by_lane = tables.roots(np.outer(frequencies, np.arange(lanes)), whole, sweep.inverse)
        own = self.b.offset(
            self.plan.table(self.b, common), divide(first_line, lanes)[0] * (2 * sweep.length), self.vector
        )
        parts = np.stack([by_lane.real, by_lane.imag], 1)
        self._call(butterflies.twist, (), self.panel, order, own, parts, sweep.length)

    def _move(self, lines: Lines, panel: _Position, places: Array, scale: float | None = None) -> None:
        """Fills the panel from the lines, or with a `scale` writes it to them."""
        b, lanes, (first, outer) = self.b, self.vector.lanes, panel
        is_ragged = self.sweep.lines % lanes > 0
        count = b.op("smin", self.sweep.lines - first, lanes) if is_ragged else b.constant(lanes)
        array = self.plan.address(b, lines, first, outer)

        def move(mover: Callable[..., Function]) -> None:
            where = array, lines.line_stride, lines.step, count, len(places)
            self._call(mover, (scale is None,), self.panel, places * lanes, *where, scale or 1)

        if lanes > 1 and lines.step == 2 and len(places) >= lanes:
            move(move_along)
        elif not 1 < lanes <= self.sweep.lines or lines.line_stride != 2 or self.sweep.real:
            move(move_scattered)
        elif is_ragged:
            with b.if_(count.eq(lanes)):
                move(move_across)
            with b.else_():
                move(move_scattered)
        else:
            move(move_across)

    def _work(self, panel: _Position) -> None:
        sweep = self.sweep
        if not sweep.real:
            self._move(sweep.source, panel, np.arange(2 * sweep.length))
            order = self._transform(sweep.length)
            if sweep.twisted:
                self._twist(order, panel.first_line)
            self._move(sweep.target, panel, _places(order), sweep.scale)
        elif not sweep.inverse:
            is_odd = sweep.length % 2
            self._move(sweep.source, panel, np.arange(sweep.length) * (2 if is_odd else 1))
            self._move(sweep.target, panel, self._from_reals(), sweep.scale if is_odd else sweep.scale / 2)
        else:
            places = np.arange(2 * (sweep.length // 2 + 1))
            self._move(sweep.source, panel, places[:-2] if sweep.last_frequency else places)
            if sweep.last_frequency:
                self._move(sweep.last_frequency, panel, places[-2:])
            self._move(sweep.target, panel, self._to_reals(), sweep.scale)

    def launch(self) -> None:
        panels = ceil_div(self.sweep.lines, self.vector.lanes)
        cycles = 3 * self.slots * self.slots.bit_length()
        with launch_each(self.b, self.sweep.outer * panels, cycles) as piece:
            outer, panel = divide(piece, panels) if self.sweep.outer > 1 else (0, piece)
            self._work(_Position(panel * self.vector.lanes, outer))
