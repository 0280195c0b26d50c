"""Checks a plan by walking through it: no thunk may read a buffer whose memory another has since written."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlow.plan.thunks import Buffer, Call, Conditional, Plan, Run, Thunk, While, buffers_of, grouped, walk


def _overlap(a: Buffer, b: Buffer) -> bool:
    share_bytes = max(a.number, b.number) < min(a.number + a.nbytes, b.number + b.nbytes)
    return a.kind == b.kind == "temporary" and a is not b and share_bytes


def _is_spoilt(buffer: Buffer, written: Iterable[Buffer]) -> bool:
    return any(_overlap(buffer, other) for other in written)


def _check_apart(group: Sequence[Thunk]) -> None:
    for one, other in itertools.permutations(map(buffers_of, group), 2):
        for written, touched in itertools.product(one[1], other[0] + other[1]):
            assert written is not touched and not _overlap(written, touched), (
                f"{written} is written beside a kernel that uses it"
            )


def _check_in_flight(thunks: Sequence[Thunk]) -> None:
    """Between a post and its wait, nothing may change what is sent, or touch what is received."""
    posts: list[Run] = []
    for thunk in thunks:
        if isinstance(thunk, Run) and thunk.phase == "wait":
            posts.remove(next(post for post in posts if post.workspaces == thunk.workspaces))
        for post, (reads, writes) in itertools.product(posts, map(buffers_of, walk([thunk]))):
            owned = post.results + post.workspaces
            for used, touched in [
                *itertools.product(owned, reads),
                *itertools.product(owned + post.operands, writes),
            ]:
                assert used is not touched and not _overlap(used, touched), f"{used} is used while in flight"
        if isinstance(thunk, Run) and thunk.phase == "post":
            posts.append(thunk)
    assert not posts, f"nothing waits for {posts[0]}"


class _Effect(NamedTuple):
    """Sums up some thunks, so that loops and routines are walked once however deeply they nest."""

    needed: set[Buffer]  # They must hold a value beforehand.
    written: set[Buffer]  # on any path
    intact: set[Buffer]  # afterwards, on every path


def _in_turn(effects: Iterable[_Effect]) -> _Effect:
    needed, written, intact = set[Buffer](), set[Buffer](), set[Buffer]()
    for effect in effects:
        for buffer in effect.needed - intact:
            assert not _is_spoilt(buffer, written), f"{buffer} is read, but holds no value"
            needed.add(buffer)
        written |= effect.written
        intact = {each for each in intact if not _is_spoilt(each, effect.written)} | effect.intact
    return _Effect(needed, written, intact)


def _any_of(effects: Iterable[_Effect]) -> _Effect:
    needed, written, intact = zip(*effects)
    return _Effect(set.union(*needed), set.union(*written), set.intersection(*intact))


def _own_effect(reads: Sequence[Buffer], writes: Sequence[Buffer]) -> _Effect:
    for buffer in writes:
        assert buffer.kind != "constant", "a constant is written"
        assert not _is_spoilt(buffer, (*reads, *writes)), f"{buffer} overlaps a live buffer"
    needed = {each for each in reads if each.kind not in ("argument", "constant") and each.nbytes}
    return _Effect(needed, set(writes), set(writes))


def verify_plan(plan: Plan) -> None:
    """Raises AssertionError on a fault. Quadratic, so for tests and debugging."""

    @functools.cache
    def of_routine(number: int) -> _Effect:
        return of_sequence(plan.routines[number])

    def of_sequence(thunks: Sequence[Thunk]) -> _Effect:
        _check_in_flight(thunks)
        for group in grouped(thunks):
            _check_apart(group)
        return _in_turn(map(of_thunk, thunks))

    def of_thunk(thunk: Thunk) -> _Effect:
        own = _own_effect(*buffers_of(thunk))
        match thunk:
            case While():
                test, body = _in_turn([of_sequence(thunk.condition), own]), of_sequence(thunk.body)
                # The second trip sees what the first one spoiled.
                return _any_of([test, _in_turn([test, body, test, body, test])])
            case Conditional():
                return _in_turn([own, _any_of(map(of_sequence, thunk.branches))])
            case Call():
                return of_routine(thunk.routine)
        return own

    whole = of_sequence(plan.thunks)
    assert not whole.needed, f"{next(iter(whole.needed))} is read, but holds no value"
    for buffer in plan.results:
        needs_no_write = buffer.kind == "argument" or not buffer.nbytes
        assert needs_no_write or buffer in whole.intact, f"{buffer} is never written"
