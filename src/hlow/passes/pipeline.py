"""The passes in their order, and the one loop that runs, times and verifies them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.passes.complex_planes import split_complex_arrays
from hlow.passes.cse import cse
from hlow.passes.decoding import count_shifts
from hlow.passes.expand import expand
from hlow.passes.fold import fold_rearrangements
from hlow.passes.fusion.fuse import fuse, fuse_for_grid
from hlow.passes.grid.concatenations import split_concatenations
from hlow.passes.grid.scans import split_scans
from hlow.passes.grid.scatters import sort_scatters
from hlow.passes.inline import inline_calls
from hlow.passes.layout.contractions import canonicalise_contractions
from hlow.passes.layout.dot_layouts import lay_out_dots
from hlow.passes.layout.dot_transposes import absorb_transposes
from hlow.passes.layout.planes import use_planes
from hlow.passes.layout.private_scatter import privatise_scatters
from hlow.passes.layout.weights import arrange_weights
from hlow.passes.layout.wide_factors import widen_factors
from hlow.passes.loops.dce import dce
from hlow.passes.loops.hoist import hoist_invariants
from hlow.passes.loops.recurrences import sweep_recurrences
from hlow.passes.loops.simplify import simplify_loops
from hlow.passes.loops.stacks import skip_fills
from hlow.passes.precompute import precompute
from hlow.passes.relaxed import relax
from hlow.passes.simplify import simplify
from hlow.passes.sparse.updates import update_in_place
from hlow.passes.spmd.collectives import lower_collectives
from hlow.passes.strips.mine import strip_mine
from hlow.target.machine import Machine

Observer = Callable[[str, Module, float], None]


class Pass(NamedTuple):
    name: str
    run: Callable[..., Module]
    takes_machine: bool = False


# Cores with vectors, devices with grids of threads, or both.
SIMD, SIMT, BOTH = "simd", "simt", "both"
RELAXED = "relaxed"  # For both, but only if the user allows values to change.

# A pass that finds nothing to do returns its argument, and `simplify` skips what it has already seen.
TABLE = [
    (BOTH, Pass("inline", inline_calls)),
    (BOTH, Pass("collectives", lower_collectives)),
    (BOTH, Pass("expand", expand)),
    (BOTH, Pass("inline", inline_calls)),
    (SIMD, Pass("split-complex", split_complex_arrays)),
    (BOTH, Pass("absorb-transposes", absorb_transposes)),
    (BOTH, Pass("simplify", simplify)),
    (BOTH, Pass("loops", simplify_loops)),
    (BOTH, Pass("dce", dce)),
    (BOTH, Pass("precompute", precompute)),
    (BOTH, Pass("sparse-updates", update_in_place)),
    (SIMD, Pass("recurrences", sweep_recurrences, takes_machine=True)),
    (SIMD, Pass("privatise-scatters", privatise_scatters, takes_machine=True)),
    (BOTH, Pass("contractions", canonicalise_contractions)),
    (RELAXED, Pass("relax", relax, takes_machine=True)),
    (BOTH, Pass("simplify", simplify)),
    (BOTH, Pass("hoist", hoist_invariants)),
    (BOTH, Pass("strip-mine", strip_mine, takes_machine=True)),
    (SIMD, Pass("arrange-weights", arrange_weights, takes_machine=True)),
    (BOTH, Pass("hoist", hoist_invariants)),
    (BOTH, Pass("fold-weights", fold_rearrangements)),
    (BOTH, Pass("simplify", simplify)),
    (BOTH, Pass("skip-fills", skip_fills)),
    (SIMD, Pass("planes", use_planes, takes_machine=True)),
    (SIMD, Pass("lay-out-dots", lay_out_dots, takes_machine=True)),
    (SIMD, Pass("widen-factors", widen_factors, takes_machine=True)),
    (SIMD, Pass("count-shifts", count_shifts)),
    (SIMD, Pass("fuse", fuse, takes_machine=True)),
    (SIMT, Pass("split-scans", split_scans, takes_machine=True)),
    (SIMT, Pass("sort-scatters", sort_scatters)),
    (SIMT, Pass("split-concatenations", split_concatenations)),
    (SIMT, Pass("fuse", fuse_for_grid, takes_machine=True)),
]


def standard_passes(relaxed: bool = False) -> list[Pass]:
    """What every back end is offered."""
    return [step for kind, step in TABLE if kind != SIMT and (relaxed or kind != RELAXED)]


PASSES = standard_passes()

# Run only by name: `simplify` does their work too.
OPTIONAL_PASSES = [Pass("cse", cse)]


def grid_passes(standard: Sequence[Pass] = PASSES) -> list[Pass]:
    """The standard passes, perhaps changed by a back end, with a `Gpu`'s in place of a CPU's."""
    for_cores = {step.name for kind, step in TABLE if kind == SIMD}
    chosen = []
    for step in standard:
        if step.name == "fuse":
            chosen += [own for kind, own in TABLE if kind == SIMT]
        elif step.name not in for_cores:
            chosen.append(step)
    return chosen


class Order(Enum):
    AFTER = "must come after some"
    BEFORE = "must come before some"
    NEVER_BEFORE = "must not come before any"


# Kinds of pass, which a rule may name in place of one pass.
_KINDS = {
    "simplifying pass": {"simplify", "cse", "loops", "recurrences"},
    "pass": {step.name for _, step in TABLE} | {step.name for step in OPTIONAL_PASSES},
}

# Each rule holds for every run of the pass that it starts with.
ORDER = [
    ("collectives", Order.AFTER, "inline", "only those of one computation can share a message"),
    ("collectives", Order.BEFORE, "expand", "it applies combiners with `map`"),
    ("expand", Order.AFTER, "inline", "a fusion hides the ops that need expanding"),
    ("expand", Order.BEFORE, "inline", "expansion may emit calls"),
    ("simplify", Order.AFTER, "expand", "a bitcast needs its layouts, and a narrow constant its dot"),
    ("simplify", Order.NEVER_BEFORE, "absorb-transposes", "it moves a transpose away from its dot"),
    ("loops", Order.AFTER, "simplify", "trip counts need folded bounds"),
    ("split-complex", Order.AFTER, "expand", "only moves of complex arrays are left"),
    ("split-complex", Order.BEFORE, "loops", "that flattens the pairs of parts"),
    ("sparse-updates", Order.AFTER, "dce", "it follows a loop's variables by their places in a flat tuple"),
    ("privatise-scatters", Order.NEVER_BEFORE, "sparse-updates", "that would not know a scatter's copies"),
    ("hoist", Order.NEVER_BEFORE, "loops", "that would sink constants again, and unroll hoisted loops"),
    ("recurrences", Order.AFTER, "dce", "a state that nothing reads is not worth a table"),
    ("hoist", Order.NEVER_BEFORE, "recurrences", "that simplifies loops again"),
    ("hoist", Order.AFTER, "dce", "dead code is not worth hoisting"),
    ("hoist", Order.BEFORE, "simplify", "hoisted code may repeat what is already outside"),
    ("contractions", Order.BEFORE, "hoist", "a loop's weights are rearranged once, outside it"),
    ("contractions", Order.BEFORE, "fold-weights", "constant weights are rearranged at compile time"),
    ("precompute", Order.BEFORE, "simplify", "that folds the arithmetic on its results"),
    ("relax", Order.AFTER, "contractions", "it expects convolutions padded, with their features last"),
    ("relax", Order.BEFORE, "hoist", "a loop's weights are rounded or transformed once, outside it"),
    ("relax", Order.BEFORE, "simplify", "it leaves views of views"),
    ("strip-mine", Order.AFTER, "hoist", "what a loop's trips share is computed once, not in strips on each"),
    ("strip-mine", Order.NEVER_BEFORE, "loops", "that would unroll the strips"),
    ("strip-mine", Order.BEFORE, "hoist", "a head's keys are sliced once for all its rows"),
    ("strip-mine", Order.BEFORE, "simplify", "it leaves its index arithmetic unfolded"),
    ("arrange-weights", Order.AFTER, "hoist", "it looks for weights among a loop's variables"),
    ("arrange-weights", Order.BEFORE, "hoist", "the new layout is made before the loop"),
    ("arrange-weights", Order.BEFORE, "fold-weights", "or at compile time"),
    ("skip-fills", Order.NEVER_BEFORE, "simplifying pass", "that would merge the blank arrays"),
    ("planes", Order.NEVER_BEFORE, "simplifying pass", "that would reorder a broadcast's dimensions"),
    ("lay-out-dots", Order.NEVER_BEFORE, "simplifying pass", "that would move transposes into the dot"),
    ("widen-factors", Order.NEVER_BEFORE, "simplifying pass", "that would move conversions into the dot"),
    ("count-shifts", Order.NEVER_BEFORE, "simplifying pass", "that would fold the amounts again"),
    ("fuse", Order.AFTER, "contractions", "code generation expects convolutions padded, and in its order"),
    ("fuse", Order.NEVER_BEFORE, "pass", "a fusion names its stages by their places in its body"),
]


def check_order(table: Sequence[Pass]) -> None:
    """For hlow's own tables. A back end's list is its own affair."""
    names = [step.name for step in table]
    for name, order, other, why in ORDER:
        for place in (n for n, each in enumerate(names) if each == name):
            side = names[:place] if order is Order.AFTER else names[place + 1 :]
            is_there = not _KINDS.get(other, {other}).isdisjoint(side)
            if is_there == (order is Order.NEVER_BEFORE):
                raise HlowError(f"the pass '{name}' {order.value} {other}: {why}")


check_order(standard_passes(relaxed=True))
check_order(grid_passes(standard_passes(relaxed=True)))


def run_passes(
    module: Module,
    machine: Machine,
    *,
    table: Sequence[Pass] = PASSES,
    names: Iterable[str] | None = None,
    verify: bool = False,
    observer: Observer | None = None,
) -> Module:
    """Run the whole table, or the named passes in the order given."""
    for step in table if names is None else [_find(name, table) for name in names]:
        start = time.perf_counter()
        try:
            result = step.run(module, machine) if step.takes_machine else step.run(module)
        except HlowError as error:
            raise HlowError(f"{error} (in pass '{step.name}')") from error
        except Exception as error:
            error.add_note(f"in pass '{step.name}'")
            raise
        seconds = time.perf_counter() - start
        if verify and result is not module:
            _verify(result, step.name)
        module = result
        if observer:
            observer(step.name, module, seconds)
    return module


def _find(name: str, table: Sequence[Pass]) -> Pass:
    known = {step.name: step for step in (*PASSES, *OPTIONAL_PASSES, *table)}
    if name not in known and any(step.name == name for kind, step in TABLE if kind == RELAXED):
        raise HlowError(f"the pass '{name}' changes values, so it needs --relaxed")
    if name not in known:
        raise HlowError(f"there is no pass named '{name}'; the passes are {', '.join(known)}")
    return known[name]


def _verify(module: Module, after: str) -> None:
    from hlow.hlo.verifier import verify

    try:
        verify(module)
    except HlowError as error:
        raise HlowError(f"pass '{after}' made an invalid module: {error}") from error
