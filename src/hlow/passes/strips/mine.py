"""Strip mining: makes and uses a huge intermediate array a strip at a time, so that it is never whole.

    dot(softmax(dot(q, k)), v)  ->  for each head h, and each 256 rows r:
                                        result[h, r] = dot(softmax(dot(q[h, r], k[h])), v[h])

A strip holds whole rows of whatever is reduced and read again, so only sums across strips change their order.
A gradient's loop recomputes what it needs of the forward loop's arrays, from their inputs and row statistics.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import rewrite_computations
from hlow.hlo.shapes import leaves
from hlow.passes.fusion.fuse import fuse, fuse_for_grid
from hlow.passes.layout.dot_layouts import lay_out_dots
from hlow.passes.loops.closures import index, unless
from hlow.passes.strips.cuts import choose_cuts
from hlow.passes.strips.families import SHRINKING, Families, size_of
from hlow.passes.strips.limits import FOR_CORES, FOR_GRIDS, Limits
from hlow.passes.strips.masks import remake_after_barriers
from hlow.passes.strips.region import Region
from hlow.passes.strips.scans import recompute_in_loops
from hlow.passes.strips.skipping import Skipping, find_skipping
from hlow.passes.strips.sweep import Span, Sweep, Total
from hlow.target.gpu import Gpu
from hlow.target.machine import Machine

Fuser = Callable[[Module], Module]

_HOLDING_NOTHING_NEW = (ops.PARAMETER, ops.CONSTANT, ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.RESHAPE)


class _Choice(NamedTuple):
    region: Region
    skipping: Skipping | None


def strip_mine(module: Module, machine: Machine) -> Module:
    if module.varying:  # Strips would be counted from the bounds.
        return module
    if isinstance(machine, Gpu):
        return strip_mine_within(module, FOR_GRIDS, lambda whole: fuse_for_grid(whole, machine))
    return strip_mine_within(module, FOR_CORES, lambda whole: fuse(lay_out_dots(whole, machine), machine))


def strip_mine_within(module: Module, limits: Limits, fused: Fuser) -> Module:
    """What `fused` would not store is left alone, unless some of it can be skipped."""
    # A checkpoint's barrier may stand before a scan or inside it.
    module = remake_after_barriers(module, limits)
    module = remake_after_barriers(recompute_in_loops(module, limits), limits)
    return rewrite_computations(module, partial(_mine, limits=limits, fused=fused))


def _mine(computation: Computation, limits: Limits, fused: Fuser) -> Computation:
    shrunk = (node.operands for node in computation.nodes_of(SHRINKING))
    if not any(size_of(x) >= limits.huge for operands in shrunk for x in operands):
        return computation

    families = Families(computation, limits)
    if not families.worthwhile:
        return computation
    stored = _stored_sizes(computation, fused)
    places = {node: place for place, node in enumerate(computation.nodes)}
    chosen: dict[Node, _Choice] = {}
    for family in families.worthwhile:
        regions = [Region(sinks, families, places) for sinks in family.rounds.values()]
        if not all(choose_cuts(region, region.sizes, limits) for region in regions):
            continue
        # Masks count too: fusion may store one to share it among heads.
        made = {step.node for region in regions for step in region.steps if step.axes}
        swollen = [x for x in made if x in families.members and families.members[x].is_swollen]
        is_stored = not stored.isdisjoint(map(size_of, swollen))
        for region in regions:
            skipping = find_skipping(region, limits)
            if is_stored or skipping:
                chosen |= {sink.node: _Choice(region, skipping) for sink in region.sinks}
    if not chosen:
        return computation
    return _with_choices(computation, families, chosen, limits)


def _stored_sizes(computation: Computation, fused: Fuser) -> set[int]:
    nodes = fused(Module("trial", computation)).entry.nodes
    made = [node for node in nodes if node.op not in _HOLDING_NOTHING_NEW]
    return {leaf.size for node in made for leaf in leaves(node.shape)}


def _with_choices(
    computation: Computation, families: Families, chosen: dict[Node, _Choice], limits: Limits
) -> Computation:
    new: dict[Node, Node] = {}
    # In this order, all of a region's inputs come before its first sink.
    for node in sorted(computation.nodes, key=families.ready.__getitem__):
        if node not in chosen:
            new[node] = node.with_operands([new[x] for x in node.operands]) if node.operands else node
        elif node not in new:
            new |= _in_strips(chosen[node], limits, new)
    effects = [new[node] for node in computation.effects]
    return Computation(computation.name, computation.parameters, new[computation.root], effects)


def _in_strips(choice: _Choice, limits: Limits, values: dict[Node, Node]) -> dict[Node, Node]:
    """What stands for each of the region's sinks."""
    region, skipping = choice
    sweep = Sweep(region, values)
    cuts = choose_cuts(region, region.sizes, limits)
    blank = sweep.blank_totals([cut.label for cut in cuts])
    if not skipping:
        return _by_sink(region, [total.array for total in sweep.run(blank, sweep.whole, cuts)])
    arrays = [total.array for total in _in_bands(region, sweep, skipping, limits)]
    is_exact = skipping.is_exact(ChainMap(_by_sink(region, arrays), values))
    # What is overwritten anyway starts from the first attempt, and so needs no memory of its own.
    again = [total if total.accumulates else total._replace(array=x) for total, x in zip(blank, arrays)]
    in_full = [total.array for total in sweep.run(again, sweep.whole, cuts)]
    return _by_sink(region, unless(is_exact, arrays, in_full, sweep.inputs))


def _in_bands(region: Region, sweep: Sweep, skipping: Skipping, limits: Limits) -> list[Total]:
    plans = []
    for band in skipping.bands:
        ranges = {skipping.rows: band.rows, skipping.columns: band.columns}
        window = {**sweep.whole, **{label: Span(index(x.start), len(x)) for label, x in ranges.items()}}
        extents = {label: span.extent for label, span in window.items()}
        plans.append((window, choose_cuts(region, extents, limits)))
    totals = sweep.blank_totals([skipping.rows, *(cut.label for _, cuts in plans for cut in cuts)])
    for window, cuts in plans:
        totals = sweep.run(totals, window, cuts)
    return totals


def _by_sink(region: Region, arrays: list[Node]) -> dict[Node, Node]:
    remaining = iter(arrays)
    return {sink.node: build.nested(remaining, sink.node.shape) for sink in region.sinks}
