"""Works out the memory of the right factor that the microkernel fetches while it multiplies by one panel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.codegen.indices import Environment
from hlow.codegen.simd.microkernel import PACE_UNIT, PanelFetch
from hlow.codegen.simd.points import Site
from hlow.codegen.simd.spans import Span
from hlow.kernel.ir import I64, POINTER, Value
from hlow.nests.index import Index
from hlow.nests.ir import Packed
from hlow.schedule.simd.axes import volume
from hlow.schedule.simd.products import main_load
from hlow.schedule.simd.register_tiles import RegisterTiles, Upcoming
from hlow.target.machine import LINE_BYTES

_FEWEST_PACED_ROWS = 12  # With fewer, a whole panel would be asked for in a burst.


def next_panel(
    site: Site,
    schedule: RegisterTiles,
    block: Sequence[Span],
    outer: Environment,
    is_stale: Value | None,
    row_count: Value,
) -> PanelFetch:
    """`block` is the present panel's depths and columns. The fetches last as long as its register tiles."""
    *depths, panel = block
    steps = math.ceil(volume(schedule.matmul.rows) / schedule.tiles[0].rows) * volume(depths)
    b, matmul, right, width = site.b, schedule.matmul, schedule.right, schedule.width
    if right.prefetch is None:
        return PanelFetch(b.constant(0, POINTER), 0, 0, 0)
    load = main_load(matmul.right)
    assert load
    address, itemsize = site.loops.address_of(load), load.dtype.itemsize

    def paced(start: Value, step_bytes: int, run_bytes: int, runs: int) -> PanelFetch:
        pace = math.ceil(runs * math.ceil(run_bytes / LINE_BYTES) * PACE_UNIT / steps)
        hurried: Value | int = pace
        if any(axis.variable.is_limited for axis in matmul.rows):  # Fewer rows leave less time.
            hurried = b.op("udiv", pace * volume(matmul.rows), b.op("smax", row_count, _FEWEST_PACED_ROWS))
        only_if_stale = hurried if is_stale is None else b.select(is_stale, b.coerce(hurried, I64), 0)
        return PanelFetch(start, step_bytes, run_bytes, only_if_stale)

    if right.prefetch is Upcoming.CODES_OF_NEXT_PANEL:
        pitch = address.terms[panel.variable] * itemsize
        start = b.offset(site.start_of(load, block, outer), width * pitch)
        return paced(start, pitch, math.ceil(pitch * volume(depths) / volume(matmul.depths)), width)

    assert right.depth_step and right.column_step
    rows_in_a_word = len(matmul.right.args) if isinstance(matmul.right, Packed) else 1
    rows = volume(depths) * rows_in_a_word
    row_bytes = right.depth_step // rows_in_a_word * itemsize

    if right.prefetch is Upcoming.ROWS_OF_NEXT_BLOCK:  # Row after row, which memory delivers fastest.
        column = site.spans[matmul.column.variable]
        fetched = (b.coerce(panel.start, I64) - column.start) * rows
        row, across = b.op("udiv", fetched, column.size), b.op("urem", fetched, column.size)
        start = b.offset(site.start_of(load, [*depths, column], outer), (row + rows) * row_bytes)
        pace = math.ceil(rows * width * itemsize / LINE_BYTES * PACE_UNIT / steps)
        return PanelFetch(start, row_bytes, column.size * itemsize, pace, across * itemsize)

    distance = _distance(site, schedule, address, depths, panel)
    start = b.offset(site.start_of(load, block, outer), distance * itemsize)
    if right.column_step != 1:
        return paced(start, right.column_step * itemsize, rows * itemsize, width)
    # A run that starts within a line shares that line with the current panel.
    return paced(b.offset(start, min(width * itemsize, LINE_BYTES) - 1), row_bytes, width * itemsize, rows)


def _distance(
    site: Site, schedule: RegisterTiles, address: Index, depths: Sequence[Span], panel: Span
) -> Value:
    """In elements, to the next panel: along the tile's columns, down the depth, or in the next tile."""
    b, matmul, right = site.b, schedule.matmul, schedule.right
    assert right.depth_step and right.column_step
    if right.prefetch is Upcoming.NEXT_OUTER_COLUMN:
        return b.constant(address.terms.get(matmul.outer_columns[-1].variable, 0))
    beside = b.constant(schedule.width * right.column_step)
    if right.prefetch is Upcoming.NEXT_PANEL:
        return beside
    column = site.spans[matmul.column.variable]
    strides = (address.terms.get(span.variable, 0) // right.depth_step for span in depths)
    done = sum((b.coerce(span.start, I64) * stride for span, stride in zip(depths, strides)), b.constant(0))
    block = math.prod((span.count for span in depths), start=b.constant(1))
    next_block = block * right.depth_step + (b.coerce(column.start, I64) - panel.start) * right.column_step
    beyond = b.select(block + done < volume(matmul.depths), next_block, beside - done * right.depth_step)
    return b.select(b.coerce(panel.stop, I64) < column.stop, beside, beyond)
