"""Emits the loops over spans, as a `Walk` says."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlow.codegen.simd.points import Environment, Known, Place
from hlow.codegen.simd.spans import Span
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, Value
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.schedule.simd.axes import volume
from hlow.schedule.simd.walks import Walk

_PLAIN = Walk()


class Walker:
    def __init__(self, b: Builder, walk: Walk = _PLAIN) -> None:
        self.b, self.walk = b, walk
        self.cuts = {axis.variable: cuts for axis, cuts in walk.cuts.items()}

    def _segments(self, axis: Span) -> list[tuple[int, int, Value | int, Value | int]]:
        """For each stretch between cuts: its bounds, and those of its part within the axis's range."""
        extent = axis.variable.extent
        edges = [0, *self.cuts.get(axis.variable, ()), extent]
        if axis.is_whole:
            return [(low, high, low, high) for low, high in zip(edges, edges[1:])]
        op = self.b.op
        return [
            (
                low,
                high,
                op("smax", axis.start, low) if low else axis.start,
                op("smin", axis.stop, high) if high < extent else axis.stop,
            )
            for low, high in zip(edges, edges[1:])
        ]

    def scalar(
        self,
        axes: Sequence[Span],
        environment: Environment,
        body: Callable[[Environment], None],
        inner_trips: int = 1,
    ) -> None:
        if not axes:
            return body(environment)
        axis, rest = axes[0], axes[1:]
        is_tiny = axis.is_whole and volume(axes) * inner_trips <= self.walk.unrolls_up_to

        def visit(index: Index) -> None:
            self.scalar(rest, {**environment, axis.variable: index}, body, inner_trips)

        for low, high, start, stop in self._segments(axis):
            if is_tiny or axis.is_whole and high - low == 1:
                for number in range(low, high):
                    visit(ix.constant(number))
            elif axis.size == 1 and axis.variable not in self.cuts and isinstance(start, Value):
                visit(ix.of(Known(start, low, high - 1)))
            else:
                with self.b.loop(start, stop) as index:
                    visit(ix.of(Known(index, low, high - 1)))

    def in_turns(
        self, axis: Span, environment: Environment, turns: int, body: Callable[[Environment, int], None]
    ) -> None:
        """Unrolls an axis whose count is known, and tells `body` which copy it is."""
        start, even = self.b.coerce(axis.start, I64), axis.size // turns * turns

        def visit(first: Value, count: int) -> None:
            for turn in range(count):
                body(
                    {**environment, axis.variable: ix.of(Known(first, 0, axis.variable.high - turn)) + turn},
                    turn,
                )

        with self.b.loop(start, start + even, turns) as index:
            visit(index, turns)
        visit(start + even, axis.size - even)

    def vector(
        self, axis: Span, environment: Environment, lanes: int, registers: int, body: Callable[[Place], None]
    ) -> None:
        """Calls `body` on vectors of `registers` times `lanes` lanes, and on shorter ones at the end."""
        b, step = self.b, lanes * registers

        def visit(start: Value, first: int, last: int, width: int, count: Value | int | None = None) -> None:
            ramp = ix.of(Known(start, first, last, is_ramp=True))
            mask = None if count is None else b.first_lanes(count, width)
            body(Place({**environment, axis.variable: ramp}, width, mask))

        for low, high, start, stop in self._segments(axis):
            # Every length that the stretch can have is a multiple of the grain.
            grain = high - low if axis.is_whole else 1 if axis.is_ragged else math.gcd(axis.size, low, high)
            most = min(axis.size, high - low)
            always_masks = self.walk.always_masks_from
            if grain % step and always_masks and most >= always_masks * step:
                with b.loop(start, stop, step) as index:
                    visit(index, low, high - 1, step, stop - index)
                continue
            if most >= step:
                with b.loop(start, stop - (step - 1), step) as index:
                    visit(index, low, high - 1, step)
                if grain % step == 0:
                    continue
            if axis.is_whole:
                left = most % step
                width = max(1 << (left - 1).bit_length(), lanes)
                visit(b.constant(high - left), high - left, high - 1, width, left if left < width else None)
                continue
            if most >= step:
                start = stop - b.op("urem", b.op("smax", b.coerce(stop, I64) - start, 0), step)
            with b.loop(start, stop, lanes) as index:
                visit(index, low, high - 1, lanes, stop - index if grain % lanes else None)
