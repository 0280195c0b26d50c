"""Lists the offset of each point of some loops, for a microkernel to find its rows and its runs of depth."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hlow.codegen.indices import Environment
from hlow.codegen.simd.points import Place, Point, Site
from hlow.codegen.simd.spans import Span
from hlow.codegen.simd.walker import Walker
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Function, Operand, Unit, Value
from hlow.nests.index import Index
from hlow.schedule.simd.axes import Axis
from hlow.target.matrix_units import MAX_ROWS

_EVEN_AXES = 3  # enough for the images, rows and columns of a convolution


def terms_along(index: Index, axes: Sequence[Axis]) -> Index:
    """The part of an address that moves along these axes."""
    variables = {axis.variable for axis in axes}
    return Index({atom: factor for atom, factor in index.terms.items() if atom.variables & variables})


def offset_at(site: Site, address: Index, spans: Sequence[Span], environment: Environment) -> Value:
    point = Point(site, Place(environment))
    return point.integer(point.resolve(terms_along(address, spans)))


def fill_table(site: Site, table: Value, spans: Sequence[Span], address: Index) -> Value:
    """Gives the number of points. `MAX_ROWS` copies of the last offset follow them."""
    b = site.b
    moving = [span for span in spans if span.size > 1 or not span.is_even]
    steps = [address.stride(span.variable) for span in moving]
    if not 0 < len(moving) <= _EVEN_AXES or None in steps:
        return _write(b, table, (offset_at(site, address, spans, at) for at in Walker(b).scalar(spans, {})))
    # These loops would be a fifth of a model's code if each matmul had its own.
    first = offset_at(site, address, spans, {span.variable: span.first for span in spans})
    loops: list[Operand] = [1, 0] * (_EVEN_AXES - len(moving))
    for span, step in zip(moving, steps):
        loops += span.count, step or 0
    return b.call(b.shared_function(_fill_evenly), table, first, *loops)


def _write(b: Builder, table: Value, offsets: Iterable[Value]) -> Value:
    count, last = b.variable(0), b.variable(0)
    for offset in offsets:
        last.set(offset)
        b.store(offset, table, position := count.get())
        count.set(position + 1)
    b.store(b.splat(last.get(), MAX_ROWS), table, total := count.get())
    return total


def _fill_evenly(unit: Unit) -> Function:
    """i64 f(table, the first offset, then a count and a step for each loop from the outermost)."""
    b = Builder(unit, "fill_table", [POINTER] + [I64] * (1 + 2 * _EVEN_AXES), I64)
    table, first, *loops = b.parameters

    def offsets(start: Value, loops: Sequence[Value]) -> Iterable[Value]:
        if not loops:
            yield start
            return
        with b.loop(0, loops[0]) as n:
            yield from offsets(start + n * loops[1], loops[2:])

    b.return_(_write(b, table, offsets(first, loops)))
    return b.function
