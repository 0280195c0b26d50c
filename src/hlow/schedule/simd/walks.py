"""How loops are written out: cut where a test changes its answer, unrolled where tiny, with masked tails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hlow.nests.index import Index, Var
from hlow.schedule.simd.axes import Axis
from hlow.target.machine import Machine

# The most instructions that all copies of a body may come to. LLVM's time grows with them.
_UNROLLED_WORK, _CUT_WORK = 48, 160
# Where masks are cheap, a body this long is not worth a second copy for the tail of a loop of so many trips.
_MASKED_BODY_WORK, _MASKED_TRIPS = 48, 8


@dataclass(frozen=True)
class Walk:
    cuts: Mapping[Axis, tuple[int, ...]] = field(default_factory=dict)  # a loop for each stretch between them
    unrolls_up_to: int = 1  # points
    always_masks_from: int | None = None  # trips; a shorter vector loop has a masked copy for its tail


def uncut_walk(machine: Machine) -> Walk:
    """For a long body that tests nothing."""
    return Walk(always_masks_from=_MASKED_TRIPS if machine.has_cheap_masks else None)


def _turning_points(tests: Sequence[Index], variable: Var) -> set[int]:
    lone = [(test.terms[variable], test.offset) for test in tests if list(test.terms) == [variable]]
    return {-(offset // factor) if factor > 0 else offset // -factor + 1 for factor, offset in lone}


def choose_walk(
    axes: Sequence[Axis], tests: Sequence[Index], vector: Axis | None, lanes: int, work: int, machine: Machine
) -> Walk:
    """Cuts from the inside out, while the copies of the body stay small."""
    cuts, copies = {}, 1
    for axis in sorted(axes, key=lambda axis: axis is vector)[::-1]:
        points = _turning_points(tests, axis.variable)
        if axis is vector:  # The one vector that straddles a turning point gets a stretch of its own.
            points = {edge for p in points for edge in (p // lanes * lanes, -(-p // lanes) * lanes)}
        inside = tuple(sorted(point for point in points if 0 < point < axis.variable.extent))
        if inside and (copies == 1 or copies * (len(inside) + 1) * work <= _CUT_WORK):
            cuts[axis] = inside
            copies *= len(inside) + 1
    # A limited loop never knows that its last vector is full, so it would pay for masks at every size.
    is_limited = vector is not None and vector.variable.is_limited
    always_masks = machine.has_cheap_masks and work >= _MASKED_BODY_WORK and not is_limited
    return Walk(cuts, _UNROLLED_WORK // max(work, 1), _MASKED_TRIPS if always_masks else None)
