"""The passes in their order, and the one loop that runs, times and verifies them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.passes.cse import cse
from hlow.passes.expand import expand
from hlow.passes.fold import fold_rearrangements
from hlow.passes.fusion.fuse import fuse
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
from hlow.passes.loops.simplify import simplify_loops
from hlow.passes.loops.skip_fills import skip_fills
from hlow.passes.simplify import simplify
from hlow.target.machine import Machine

Observer = Callable[[str, Module, float], None]


class Pass(NamedTuple):
    name: str
    run: Callable[..., Module]
    takes_machine: bool = False


# A pass that finds nothing to do returns its argument, and `simplify` skips what it has already seen.
PASSES = [
    Pass("inline", inline_calls),
    Pass("expand", expand),
    Pass("inline", inline_calls),
    Pass("absorb-transposes", absorb_transposes),
    Pass("simplify", simplify),
    Pass("loops", simplify_loops),
    Pass("dce", dce),
    Pass("privatise-scatters", privatise_scatters, takes_machine=True),
    Pass("contractions", canonicalise_contractions),
    Pass("simplify", simplify),
    Pass("hoist", hoist_invariants),
    Pass("arrange-weights", arrange_weights, takes_machine=True),
    Pass("hoist", hoist_invariants),
    Pass("fold-weights", fold_rearrangements),
    Pass("simplify", simplify),
    Pass("skip-fills", skip_fills),
    Pass("planes", use_planes, takes_machine=True),
    Pass("lay-out-dots", lay_out_dots, takes_machine=True),
    Pass("widen-factors", widen_factors, takes_machine=True),
    Pass("fuse", fuse, takes_machine=True),
]

# Run only by name: `simplify` does their work too.
OPTIONAL_PASSES = [Pass("cse", cse)]

# (a, b, why): some run of a comes before some run of b.
MUST_PRECEDE = [
    ("inline", "expand", "a fusion hides the ops that need expanding"),
    ("expand", "inline", "expansion may emit calls"),
    ("expand", "simplify", "a bitcast needs its layouts, and expansion leaves foldable constants"),
    ("absorb-transposes", "simplify", "simplification moves a transpose away from its dot"),
    ("simplify", "loops", "trip counts need folded bounds"),
    ("loops", "hoist", "constants belong inside a loop, and unrolled loops need no hoisting"),
    ("dce", "hoist", "dead code is not worth hoisting"),
    ("hoist", "simplify", "hoisted code may repeat what is already outside"),
    ("contractions", "hoist", "a loop's weights are rearranged once, outside it"),
    ("contractions", "fold-weights", "constant weights are rearranged at compile time"),
    ("simplify", "skip-fills", "it would merge the blank arrays, and then they would be copied"),
    ("simplify", "planes", "it would put the broadcast's dimensions back in order"),
    ("simplify", "lay-out-dots", "it would move the transposes back into the dot"),
    ("hoist", "arrange-weights", "it looks for weights among a loop's variables"),
    ("arrange-weights", "hoist", "the new layout is made before the loop"),
    ("arrange-weights", "fold-weights", "or at compile time"),
    ("simplify", "widen-factors", "it would move the conversions back"),
    ("contractions", "fuse", "code generation expects convolutions padded, with their axes in its order"),
]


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
    if name not in known:
        raise HlowError(f"there is no pass named '{name}'; the passes are {', '.join(known)}")
    return known[name]


def _verify(module: Module, after: str) -> None:
    from hlow.hlo.verifier import verify

    try:
        verify(module)
    except HlowError as error:
        raise HlowError(f"pass '{after}' made an invalid module: {error}") from error
