"""Finds the kernels that take too little of a run's time to repay good code, such as a schedule of rates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.plan.thunks import Conditional, Plan, Run, Thunk, While, walk
from hlow.target.machine import MOST_CORES, Machine
from hlow.target.widths import launch_width

# Code that LLVM makes in half the time runs about a third as fast, so this costs a run half of one per cent.
_COLD_SHARE = 1 / 400
MOST_COLD_CYCLES = 30_000  # of one run
_STEP_CYCLES = 20  # Even the least kernel has its arguments to fetch.


def cold_kernels(plan: Plan, machine: Machine) -> set[Node]:
    """The nodes whose kernels are cold wherever they run."""
    if plan.sizes is not None:  # The work at the bounds says little about a real call's.
        return set()
    hot: set[int] = set()
    for thunks in _stretches([plan.thunks, *plan.routines]):
        # Each is judged against its own stretch, since nobody knows how often that runs.
        times: dict[int, float] = {}
        for run in (thunk for thunk in thunks if isinstance(thunk, Run)):
            times[id(run.schedule)] = times.get(id(run.schedule), 0) + _time(run, machine)
        budget = _COLD_SHARE * _least_time(thunks, machine)
        for kernel in sorted(times, key=times.__getitem__):
            budget -= times[kernel]
            if budget < 0:
                hot.add(kernel)
    runs = (thunk for thunk in plan.all_thunks() if isinstance(thunk, Run))
    return {run.node for run in runs if id(run.schedule) not in hot and _is_small_fusion(run)}


def _stretches(roots: Sequence[Sequence[Thunk]]) -> Iterator[Sequence[Thunk]]:
    """The sequences whose thunks all run equally often."""
    yield from roots
    for thunk in walk([thunk for root in roots for thunk in root]):
        if isinstance(thunk, While):
            yield thunk.condition + thunk.body
        elif isinstance(thunk, Conditional):
            yield from thunk.branches


def _is_small_fusion(run: Run) -> bool:
    """The library's own estimates are too rough."""
    cycles = run.schedule.inline_cycles
    return run.node.op is ops.FUSION and cycles is not None and cycles <= MOST_COLD_CYCLES


def _time(run: Run, machine: Machine) -> float:
    """In cycles, with as many threads as might help."""
    cycles = run.schedule.inline_cycles or 0
    return _STEP_CYCLES + cycles / min(launch_width(machine, cycles, MOST_CORES), machine.cores)


def _least_time(thunks: Sequence[Thunk], machine: Machine) -> float:
    """A loop is taken to make one trip, and a branch to do nothing."""
    total = 0.0
    for thunk in thunks:
        if isinstance(thunk, Run):
            total += _time(thunk, machine)
        elif isinstance(thunk, While):
            total += _least_time(thunk.condition + thunk.body, machine)
    return total
