"""Where the axes of a schedule start and stop at run time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction

from hlow.codegen.indices import run_time
from hlow.codegen.kernels import Task
from hlow.kernel.builder import Builder
from hlow.kernel.ir import Value
from hlow.nests.index import Index, Var, constant
from hlow.schedule.simd.axes import Axis, Loops


@dataclass(frozen=True, eq=False, kw_only=True)
class Span(Axis):
    start: Value | int
    stop: Value | int

    @staticmethod
    def of(axis: Axis, start: Value | int, stop: Value | int) -> Span:
        return Span(axis.variable, axis.size, axis.role, axis.is_ragged, start=start, stop=stop)

    @property
    def count(self) -> Value | int:
        return self.size if self.is_even else self.stop - self.start

    @property
    def first(self) -> Index:
        return constant(self.start) if isinstance(self.start, int) else self.at(self.start)

    def at(self, position: Value, is_ramp: bool = False) -> Index:
        return run_time(position, 0, self.variable.high, is_ramp)

    def part(self, b: Builder, start: Value, size: int) -> Span:
        block = self.block(size)
        return Span.of(block, start, start + size if block.is_even else b.op("smin", start + size, self.stop))


Spans = Mapping[Var, Span]


def whole_span(b: Task, variable: Var) -> Span:
    return Span(
        variable, variable.extent, is_ragged=variable.is_limited, start=0, stop=b.size(variable.limit)
    )


def spans_of(b: Task, loops: Loops, tile: Spans) -> dict[Var, Span]:
    """Those of the loops' axes, given the tile's along the nest's own variables."""

    def scaled(bound: Value | int, scale: Fraction) -> Value | int:
        if isinstance(bound, int):
            return int(bound * scale)
        return (bound if scale.denominator == 1 else b.op("udiv", bound, scale.denominator)) * scale.numerator

    spans = {}
    for axis in loops.axes:
        if axis.is_whole:
            spans[axis.variable] = Span.of(axis, 0, axis.size)
        else:
            source, scale = loops.follows[axis.variable]
            along = tile.get(source) or whole_span(b, source)
            start, stop = scaled(along.start, scale), scaled(along.stop, scale)
            spans[axis.variable] = Span.of(axis, start, stop)
    return spans


@contextmanager
def blocks(b: Builder, span: Span, size: int) -> Iterator[Span]:
    """Loops over parts of a span."""
    if size >= span.size and not span.variable.is_limited:  # A limited one may be empty.
        yield span
    else:
        with b.loop(span.start, span.stop, size) as start:
            yield span.part(b, start, size)


@contextmanager
def nested_blocks(b: Builder, spans: Sequence[Span], sizes: Sequence[int]) -> Iterator[list[Span]]:
    with ExitStack() as stack:
        yield [stack.enter_context(blocks(b, span, size)) for span, size in zip(spans, sizes)]
