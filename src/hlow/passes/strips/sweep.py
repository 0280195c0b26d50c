"""Writes the loops that compute a region's sinks strip by strip."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, leaves
from hlow.passes.loops.closures import counted_loop, index
from hlow.passes.strips.axes import combining_op, resized
from hlow.passes.strips.cuts import Cut
from hlow.passes.strips.region import Labels, Region, Step


class Span(NamedTuple):
    start: Node
    extent: int


Window = Mapping[int, Span]  # by label


class Total(NamedTuple):
    """An array of a sink, which the strips fill in or add to."""

    sink: Step
    array: Node
    window: Window  # what it covers
    accumulates: bool


def _dims(sizes: Sequence[int], labels: Labels, window: Window) -> tuple[int, ...]:
    return tuple(size if label is None else window[label].extent for size, label in zip(sizes, labels))


def _narrowed(window: Window, label: int, offset: Node, extent: int) -> Window:
    return {**window, label: Span(build.make(ops.ADD, window[label].start, offset), extent)}


class Sweep:
    def __init__(self, region: Region, values: Mapping[Node, Node]) -> None:
        """`values` holds what stands for each of the region's inputs."""
        self._region = region
        self._values = {step: values[step.node] for step in region.steps if not step.axes}
        self.inputs = {x for x in self._values.values() if x.op is not ops.CONSTANT or x.array.size > 1}
        self.whole: Window = {label: Span(index(0), size) for label, size in region.sizes.items()}

    def blank_totals(self, cut_labels: Sequence[int]) -> list[Total]:
        return [
            self._blank(sink, leaf, self.whole, accumulates=any(map(sink.reduces, cut_labels)))
            for sink in self._region.sinks
            for leaf in leaves(sink.node.shape)
        ]

    def _blank(self, sink: Step, like: ArrayShape, window: Window, accumulates: bool) -> Total:
        dims = _dims(like.dims, sink.result_labels, window)
        if accumulates and sink.node.op is ops.REDUCE:
            initial = self._pieces(window)[sink.operands[1]]
            return Total(sink, build.broadcast(initial, dims, ()), window, accumulates)
        return Total(sink, build.full(dims, 0, like.dtype), window, accumulates)

    def run(self, totals: list[Total], window: Window, cuts: Sequence[Cut]) -> list[Total]:
        """The totals, with the window's part put in."""
        if not cuts:
            pieces = self._pieces(window)
            arrays = [x for sink in self._region.sinks for x in build.elements(pieces[sink])]
            return [_with_part(total, part, window) for total, part in zip(totals, arrays)]
        # Each loop starts its own sums, which keeps both them and their chains of additions short.
        restarts = [total.sink.reduces(cuts[0].label) for total in totals]
        inner = [
            self._blank(total.sink, total.array.array, window, accumulates=True) if restart else total
            for total, restart in zip(totals, restarts)
        ]
        return [
            _with_part(total, done.array, window) if restart else done
            for total, done, restart in zip(totals, self._loop(inner, window, cuts), restarts)
        ]

    def _loop(self, totals: list[Total], window: Window, cuts: Sequence[Cut]) -> list[Total]:
        (label, extent), *inner = cuts
        trips, rest = divmod(window[label].extent, extent)

        def trip(counter: Node, state: list[Node]) -> list[Node]:
            strip = _narrowed(window, label, build.make(ops.MULTIPLY, counter, index(extent)), extent)
            return [total.array for total in self.run(holding(totals, state), strip, inner)]

        if trips:
            totals = holding(totals, counted_loop(trips, [x.array for x in totals], trip, self.inputs))
        if rest:
            totals = self.run(totals, _narrowed(window, label, index(trips * extent), rest), inner)
        return totals

    def _pieces(self, window: Window) -> dict[Step, Node]:
        pieces: dict[Step, Node] = {}
        for step in self._region.steps:
            if not step.axes:
                pieces[step] = _part_of(self._values[step], step.labels, self.whole, window)
                continue
            sizes = _dims(step.axes.sizes, step.labels, window)
            piece = resized(step.node, step.axes, sizes, [pieces[x] for x in step.operands])
            if piece.op is ops.IOTA and (label := step.labels[piece.attrs["dimension"]]) is not None:
                piece = _counting_from(window[label].start, piece, self._region.sizes[label])
            pieces[step] = piece
        return pieces


def holding(totals: Sequence[Total], arrays: Sequence[Node]) -> list[Total]:
    return [total._replace(array=array) for total, array in zip(totals, arrays)]


def _counting_from(start: Node, iota: Node, size: int) -> Node:
    """Counted in integers, since a float's iota rounds each number once."""
    dtype = dtypes.S32 if size < 2**31 else dtypes.S64
    first = build.broadcast(build.convert(start, dtype), iota.dims, ())
    numbers = build.make(ops.ADD, build.iota(iota.dims, iota.attrs["dimension"], dtype), first)
    return build.convert(numbers, iota.dtype)


def _starts(labels: Labels, outer: Window, inner: Window) -> list[Node]:
    return [
        index(0)
        if label is None or inner[label].extent == outer[label].extent
        else build.make(ops.SUBTRACT, inner[label].start, outer[label].start)
        for label in labels
    ]


def _part_of(x: Node, labels: Labels, outer: Window, inner: Window) -> Node:
    dims = _dims(x.dims, labels, inner)
    return (
        x if dims == x.dims else build.make(ops.DYNAMIC_SLICE, x, *_starts(labels, outer, inner), sizes=dims)
    )


def _with_part(total: Total, part: Node, window: Window) -> Total:
    labels = total.sink.result_labels
    if total.accumulates and (op := combining_op(total.sink.node)):
        part = build.make(op, _part_of(total.array, labels, total.window, window), part)
    if part.dims != total.array.dims:
        part = build.make(ops.DYNAMIC_UPDATE_SLICE, total.array, part, *_starts(labels, total.window, window))
    return total._replace(array=part)
