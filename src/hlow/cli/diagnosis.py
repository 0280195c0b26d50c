"""`hlow run --check` and `--find-nan`."""

from __future__ import annotations

from collections.abc import Sequence

import click
import numpy as np

from hlow.cli.common import print_lines, progress
from hlow.compiler.arguments import Array
from hlow.compiler.dump.request import quietly
from hlow.compiler.entry import compile
from hlow.compiler.pipeline import backend_for
from hlow.errors import HlowError
from hlow.explain import nans, results, wrong_numbers
from hlow.explain.cases import Case
from hlow.hlo.ir import Module
from hlow.hlo.shapes import leaves


def examine(
    module: Module,
    arguments: Sequence[Array],
    values: Sequence[Array],
    target: str | None,
    seed: int,
    check: bool,
    find_nan: bool,
    relaxed: bool,
) -> int:
    """Prints the findings, and gives the exit status."""
    case = Case.seeded(module, arguments, seed)
    # The run gave results, so its checks passed.
    statuses = [np.zeros((), np.int32)] * (len(leaves(case.module.entry.root.shape)) - len(values))
    found_nan = find_nan and any(map(nans.has_nan, values))
    with quietly():
        if found_nan:
            check |= not _explain_nan(case)
        elif find_nan:
            click.echo("no result has a NaN")
        differs = check and _differs(case, [*values, *statuses], target, relaxed)
    if (found_nan or differs) and case.module is not module:
        click.echo(f"the program draws random numbers: --seed {seed} draws these again")
    return int(found_nan or differs)


def _explain_nan(case: Case) -> bool:
    """Whether the reference evaluator makes one too."""
    with progress("looking for the NaN"):
        lines = nans.find_nan(case)
    print_lines(lines or ["the reference evaluator makes no NaN, so the compiled code differs from it"])
    return bool(lines)


def _differs(case: Case, values: Sequence[Array], target: str | None, relaxed: bool) -> bool:
    """Relaxed results are meant to differ, so the strict test goes to the program without that option."""
    with progress("running the reference evaluator"):
        expected = results.as_tuple(compile(case.module, "reference")(*case.arrays))
    too_far: list[str] = []
    if relaxed:
        distances, too_far = results.relaxed_distances(case.module, values, expected)
        print_lines(distances)
        with progress("running without --relaxed"):
            values = results.as_tuple(compile(case.module, target, relaxed=False)(*case.arrays))
    differences = results.differences(case.module, values, expected)
    passed = f"check passed: {'without --relaxed, ' * relaxed}the results agree with the reference evaluator"
    print_lines(differences or too_far or [passed])
    if differences:
        try:
            with progress("looking for the cause"):
                lines = wrong_numbers.diagnose(case, backend_for(target))
        except HlowError as error:
            lines = [f"the search for the cause stopped: {error}"]
        print_lines(lines)
    return bool(differences or too_far)
