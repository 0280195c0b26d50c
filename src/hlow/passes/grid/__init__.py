"""The passes for devices that run grids of threads."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.passes.grid.fusion import fuse_for_grid, split_concatenations
from hlow.passes.grid.scans import split_scans
from hlow.passes.grid.scatters import sort_scatters
from hlow.passes.pipeline import PASSES, Pass

_FOR_CORES_ONLY = ("privatise-scatters", "arrange-weights", "planes", "lay-out-dots", "widen-factors")

# These come after the last simplification, which would undo some of them.
_LAST = [
    Pass("split-scans", split_scans, takes_machine=True),
    Pass("sort-scatters", sort_scatters),
    Pass("split-concatenations", split_concatenations),
    Pass("fuse", fuse_for_grid, takes_machine=True),
]


def grid_passes(standard: Sequence[Pass] = PASSES) -> list[Pass]:
    """The standard passes, changed to suit a `Gpu`."""
    kept = [step for step in standard if step.name not in _FOR_CORES_ONLY]
    return [new for step in kept for new in (_LAST if step.name == "fuse" else [step])]
