"""Checks a plan by walking through it: no thunk may read a buffer whose memory another has since written."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from hlow.plan.thunks import Buffer, Call, Conditional, Plan, Thunk, While, buffers_of, grouped


def _overlap(a: Buffer, b: Buffer) -> bool:
    share_bytes = max(a.number, b.number) < min(a.number + a.nbytes, b.number + b.nbytes)
    return a.kind == b.kind == "temporary" and a is not b and share_bytes


def _check_apart(group: Sequence[Thunk]) -> None:
    for one, other in itertools.permutations(map(buffers_of, group), 2):
        for written, touched in itertools.product(one[1], other[0] + other[1]):
            assert written is not touched and not _overlap(written, touched), (
                f"{written} is written beside a kernel that uses it"
            )


def _check(plan: Plan, thunks: Sequence[Thunk], intact: set[Buffer]) -> set[Buffer]:
    for group in grouped(thunks):
        _check_apart(group)
    for thunk in thunks:
        if isinstance(thunk, While):
            for _ in range(2):  # The second round sees what the first one spoiled.
                intact = _check(plan, thunk.condition, intact)
                assert thunk.predicate in intact or thunk.predicate.kind != "temporary", (
                    "the predicate is lost"
                )
                intact &= _check(plan, thunk.body, set(intact))
            continue
        reads, writes = buffers_of(thunk)
        for buffer in reads:
            is_input = buffer.kind in ("argument", "constant") or not buffer.nbytes
            assert is_input or buffer in intact, f"{buffer} is read, but holds no value"
        for buffer in writes:
            assert buffer.kind != "constant", "a constant is written"
            assert not any(_overlap(buffer, other) for other in reads + writes), (
                f"{buffer} overlaps a live buffer"
            )
            intact = {other for other in intact if not _overlap(buffer, other)} | {buffer}
        if isinstance(thunk, Conditional):
            intact = set.intersection(*(_check(plan, branch, set(intact)) for branch in thunk.branches))
        elif isinstance(thunk, Call):
            intact = _check(plan, plan.routines[thunk.routine], intact)
    return intact


def verify_plan(plan: Plan) -> None:
    """Raises AssertionError on a fault. Quadratic, so for tests and debugging."""
    intact = _check(plan, plan.thunks, set())
    for buffer in plan.results:
        needs_no_write = buffer.kind == "argument" or not buffer.nbytes
        assert needs_no_write or buffer in intact, f"{buffer} is never written"
