"""Finds the kernels whose own code takes too little of a run's time to repay compiling it well.

LLVM's quick level takes half the time. Its loops run up to three times slower, and light ones about half as
slow again. The two levels give the same numbers, but may give a NaN different signs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.plan.thunks import Conditional, Plan, Run, Thunk, While
from hlow.schedule.base import Schedule
from hlow.schedule.simd.fusion import TiledFusion
from hlow.schedule.simd.own_share import own_share
from hlow.target.machine import PARALLEL_CYCLES, Machine

_MOST_OWN_SHARE = 0.02  # of a large kernel, in light loops around its microkernel
_SMALL_CYCLES = 30_000
_SMALL_SHARE = 1 / 400  # of a run, for all the small kernels that are cold
_ASSUMED_CORES = 16  # on any machine, so that the host does not decide a NaN's sign
_ASSUMED_TRIPS = 8  # A loop that is known to make fewer is usually unrolled.
_STEP_CYCLES = 20  # Even the least kernel has its arguments to fetch.


def is_small(schedule: Schedule) -> bool:
    """Then only the whole plan can tell whether it is cold."""
    return schedule.inline_cycles is not None and schedule.inline_cycles <= _SMALL_CYCLES


def mostly_calls(schedule: Schedule, machine: Machine) -> bool:
    """Whether a large kernel is cold, because shared functions do its work."""
    if not isinstance(schedule, TiledFusion) or schedule.reads_sizes:
        return False
    return own_share(schedule.launches, machine) <= _MOST_OWN_SHARE


def cold_kernels(plan: Plan) -> set[Node]:
    """The nodes whose kernels are small, and cold wherever they run, such as a schedule of learning rates."""
    if plan.sizes is not None:  # The work at the bounds says little about a real call's.
        return set()
    hot: set[int] = set()
    for thunks in _stretches(plan):
        # Each is judged against its own stretch, since nobody knows how often that runs.
        times: dict[int, float] = {}
        for run in (thunk for thunk in thunks if isinstance(thunk, Run)):
            times[id(run.schedule)] = times.get(id(run.schedule), 0) + _time(run)
        budget = _SMALL_SHARE * _likely_time(thunks)
        for kernel in sorted(times, key=times.__getitem__):
            budget -= times[kernel]
            if budget < 0:
                hot.add(kernel)
    # The library's own estimates are too rough to go by.
    runs = (thunk for thunk in plan.all_thunks() if isinstance(thunk, Run) and thunk.node.op is ops.FUSION)
    return {run.node for run in runs if id(run.schedule) not in hot and is_small(run.schedule)}


def _stretches(plan: Plan) -> Iterator[Sequence[Thunk]]:
    """The sequences whose thunks all run equally often."""
    yield from (plan.thunks, *plan.routines)
    for thunk in plan.all_thunks():
        if isinstance(thunk, While):
            yield thunk.condition + thunk.body
        elif isinstance(thunk, Conditional):
            yield from thunk.branches


def _time(run: Run) -> float:
    cycles = run.schedule.inline_cycles or 0
    return _STEP_CYCLES + max(min(cycles, PARALLEL_CYCLES), cycles / _ASSUMED_CORES)


def _likely_time(thunks: Sequence[Thunk]) -> float:
    """A branch is taken to do nothing."""
    total = 0.0
    for thunk in thunks:
        if isinstance(thunk, Run):
            total += _time(thunk)
        elif isinstance(thunk, While):
            total += _ASSUMED_TRIPS * _likely_time(thunk.condition + thunk.body)
    return total
