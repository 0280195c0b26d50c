"""Emits the copies that pack a block of a factor into scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hlow.codegen.indices import Environment
from hlow.codegen.simd.loops import emit_loops
from hlow.codegen.simd.points import Site
from hlow.codegen.simd.spans import Span, nested_blocks
from hlow.kernel.ir import Value
from hlow.nests import index as ix
from hlow.schedule.simd.packing import BlockCopy


def pack(site: Site, copy: BlockCopy, start: Value, block: Sequence[Span], outer: Environment) -> None:
    """Leaves in `site.pointers` the target's pointer that the axes' variables count from."""
    b, address = site.b, copy.target.address(tuple(ix.of(axis.variable) for axis in copy.axes))
    site = replace(site, spans={span.variable: span for span in block})
    site.pointers[copy.target] = start
    site.pointers[copy.target] = site.locate(copy.target, address * -1, block, {})
    if not copy.staging or copy.staged_at is None:
        return emit_loops(site, copy.loops, outer)
    with nested_blocks(b, site.along(copy.staging.axes), [axis.size for axis in copy.staging.axes]) as piece:
        pack(site, copy.staging, b.scratch(copy.staged_at), piece, outer)
        emit_loops(
            replace(site, spans={span.variable: span for span in piece}, since=b.mark()), copy.loops, outer
        )
