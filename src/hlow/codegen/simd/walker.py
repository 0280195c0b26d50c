"""Emits the loops over spans, as a `Walk` says. Each item that it yields is one copy of the body to emit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from hlow.codegen.indices import Environment, run_time
from hlow.codegen.simd.points import Place
from hlow.codegen.simd.spans import Span
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, Value
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.schedule.simd.axes import Axis, volume
from hlow.schedule.simd.walks import Walk

_PLAIN = Walk()
# A small array stays in registers from one trip of a loop to the next only if all its indices are constants.
_UNROLLED_VECTORS = 4


def every_point(axes: Sequence[Axis]) -> list[Environment]:
    """Of whole axes, unrolled."""
    points = itertools.product(*(range(axis.size) for axis in axes))
    return [{axis.variable: ix.constant(n) for axis, n in zip(axes, point)} for point in points]


class Walker:
    def __init__(self, b: Builder, walk: Walk = _PLAIN) -> None:
        self.b, self.walk = b, walk
        self.cuts = {axis.variable: cuts for axis, cuts in walk.cuts.items()}

    def _segments(self, axis: Span) -> list[tuple[int, int, Value | int, Value | int]]:
        """For each stretch between cuts: its bounds, and those of its part within the axis's range."""
        extent, segments = axis.variable.extent, []
        for low, high in itertools.pairwise([0, *self.cuts.get(axis.variable, ()), extent]):
            start, stop = (low, high) if axis.is_whole else (axis.start, axis.stop)
            if low and not axis.is_whole:
                start = self.b.op("smax", self.b.coerce(start, I64), low)
            if high < extent and not axis.is_whole:
                stop = self.b.op("smin", stop, high)
            segments.append((low, high, start, stop))
        return segments

    def scalar(self, axes: Sequence[Span], outer: Environment, inner_trips: int = 1) -> Iterator[Environment]:
        if not axes:
            yield outer
            return
        axis, rest = axes[0], axes[1:]
        is_tiny = axis.is_whole and volume(axes) * inner_trips <= self.walk.unrolls_up_to
        for index in self._indices(axis, is_tiny):
            yield from self.scalar(rest, {**outer, axis.variable: index}, inner_trips)

    def _indices(self, axis: Span, unrolls: bool) -> Iterator[Index]:
        for low, high, start, stop in self._segments(axis):
            if unrolls or axis.is_whole and high - low == 1:
                yield from map(ix.constant, range(low, high))
            elif axis.size == 1 and axis.variable not in self.cuts and isinstance(start, Value):
                yield run_time(start, low, high - 1)
            else:
                with self.b.loop(start, stop) as index:
                    yield run_time(index, low, high - 1)

    def in_turns(self, axis: Span, outer: Environment, turns: int) -> Iterator[tuple[int, Environment]]:
        """Unrolls an axis whose count is known, and says which copy each point is in."""
        start, even = self.b.coerce(axis.start, I64), axis.size // turns * turns

        def copies(first: Value, count: int) -> Iterator[tuple[int, Environment]]:
            for turn in range(count):
                yield turn, {**outer, axis.variable: run_time(first, 0, axis.variable.high - turn) + turn}

        with self.b.loop(start, start + even, turns) as index:
            yield from copies(index, turns)
        yield from copies(start + even, axis.size - even)

    def vector(self, axis: Span, outer: Environment, lanes: int, registers: int = 1) -> Iterator[Place]:
        """Vectors of `registers` times `lanes` lanes, and shorter ones at the end."""
        b, step = self.b, lanes * registers
        is_in_a_loop = any(index.terms for index in outer.values())
        unrolled = 0 if is_in_a_loop else min(self.walk.unrolls_up_to, _UNROLLED_VECTORS)

        def place(start: Value, first: int, last: int, width: int, count: Value | int | None = None) -> Place:
            mask = None if count is None else b.first_lanes(count, width)
            return Place({**outer, axis.variable: run_time(start, first, last, is_ramp=True)}, width, mask)

        for low, high, start, stop in self._segments(axis):
            # Every length that the stretch can have is a multiple of the grain.
            grain = high - low if axis.is_whole else 1 if axis.is_ragged else math.gcd(axis.size, low, high)
            most = min(axis.size, high - low)
            always_masks = self.walk.always_masks_from
            if grain % step and always_masks and most >= always_masks * step:
                with b.loop(start, stop, step) as index:
                    yield place(index, low, high - 1, step, stop - index)
                continue
            if axis.is_whole and most // step <= unrolled:
                for first in range(low, high - (step - 1), step):
                    yield place(b.constant(first), first, first + step - 1, step)
            elif most >= step:
                with b.loop(start, stop - (step - 1), step) as index:
                    yield place(index, low, high - 1, step)
            if most >= step and grain % step == 0:
                continue
            if axis.is_whole:
                left = most % step
                width = max(1 << (left - 1).bit_length(), lanes)
                first = high - left
                yield place(b.constant(first), first, high - 1, width, left if left < width else None)
                continue
            if most >= step:
                start = stop - b.op("urem", b.op("smax", b.coerce(stop, I64) - start, 0), step)
            with b.loop(start, stop, lanes) as index:
                yield place(index, low, high - 1, lanes, stop - index if grain % lanes else None)
