"""The processes of a `jax.distributed` job."""

from __future__ import annotations

from typing import NamedTuple

from hlow.errors import HlowError
from hlow.frameworks.jax import internals


class Job(NamedTuple):
    process: int  # this one's index
    device_counts: list[int]  # of each process
    threads: int  # that this process's devices share


def joined(device_count: int) -> Job:
    """Called when the client starts, with the number of this process's devices."""
    from hlow.runtime.threads import thread_count

    if (count := internals.distributed_state().num_processes) > 1:  # Each would take itself for the only one.
        raise HlowError(
            f"the plug-in runs in one process, but jax.distributed has {count}; "
            "for several, use hlow.compile with comm="
        )
    return Job(0, [device_count], thread_count(None))
