"""How many threads a launch's work pays for: its width. No result depends on it.

A thread joins if the time that it takes off the launch is more than it adds. It takes off less if it is on a
slow core or shares a core, and adds more the further it is from the caller. The cost of the second thread was
measured. The other figures are estimates from the usual latencies of caches, and have not been fitted.
"""

from __future__ import annotations

import bisect
import functools
import itertools

from hlow.target.machine import MOST_CORES, PARALLEL_CYCLES, Machine

# A thread's share must repay fetching it from the caches of the threads that made it.
LEAST_SHARE_CYCLES = PARALLEL_CYCLES // 2

# What one more thread adds to a launch, in cycles. Threads are woken in a tree, so this is about one transfer
# of a cache line: within a shared cache, between two of them, and between NUMA nodes.
_NEAR_CYCLES, _OTHER_CACHE_CYCLES, _OTHER_NODE_CYCLES = 100, 250, 400

# What a thread gets done, beside one that has a fast core to itself.
_SLOW_SPEED, _SIBLING_SPEED = 0.5, 0.25


def thread_speed(machine: Machine, thread: int) -> float:
    """Systems fill the fast cores first, then the slow ones, and only then put two threads on a core.

    Code may run on a larger machine than it was made for, whose further cores are taken to be fast.
    """
    whole_cores = machine.cores - machine.smt_siblings
    if thread < whole_cores - machine.slow_cores or thread >= machine.cores:
        return 1
    return _SLOW_SPEED if thread < whole_cores else _SIBLING_SPEED


def thread_cycles(machine: Machine, thread: int) -> int:
    """What this thread adds to a launch by taking part. The caller is thread 0."""
    if thread < 2:
        return thread * LEAST_SHARE_CYCLES
    whole_cores = machine.cores - machine.smt_siblings
    if machine.numa_nodes > 1 and thread * machine.numa_nodes >= whole_cores:
        return _OTHER_NODE_CYCLES
    if machine.shared_caches > 1 and thread * machine.shared_caches >= whole_cores:
        return _OTHER_CACHE_CYCLES
    return _NEAR_CYCLES


@functools.cache
def _least_cycles(machine: Machine) -> list[float]:
    """The work that pays for two threads, for three, and so on."""
    least, speed = [float(PARALLEL_CYCLES)], 1 + thread_speed(machine, 1)
    for thread in range(2, MOST_CORES):
        faster = speed + thread_speed(machine, thread)
        saved = 1 / speed - 1 / faster  # of each cycle of work
        share = 1 - speed / faster
        least.append(max(thread_cycles(machine, thread) / saved, LEAST_SHARE_CYCLES / share))
        speed = faster
    return list(itertools.accumulate(least, max))


def launch_width(machine: Machine, cycles: float, tasks: int) -> int:
    """From 1 to `MOST_CORES`. A run uses this many threads, or all that it has if those are fewer."""
    if cycles < PARALLEL_CYCLES or tasks < 2:
        return 1
    return min(1 + bisect.bisect_right(_least_cycles(machine), cycles), tasks)
