"""Compiling for one rank of an MPI job."""

from __future__ import annotations

import os
import warnings
from typing import Any

from hlow.errors import HlowError
from hlow.hlo.collectives import COLLECTIVES, DEVICE_NUMBERS
from hlow.hlo.ir import Module
from hlow.runtime import limits, mpi
from hlow.runtime.threads import thread_count


def warn_if_unsharded(module: Module) -> None:
    if module.devices.count > 1:
        warnings.warn(
            f"{module.name} is written for {module.devices.count} devices but has no collectives, so it runs "
            "unsharded. To divide the work, use shard_map, or pass the HLO that XLA has partitioned",
            stacklevel=2,
        )


def for_ranks(module: Module, comm: Any) -> Module:
    """The module with its collectives lowered."""
    from hlow.passes.spmd.collectives import lower_collectives

    if not any(node.op.name in COLLECTIVES + DEVICE_NUMBERS for node in module.nodes):
        return module
    if module.devices.count != comm.size:
        raise HlowError(
            f"{module.name} is written for {module.devices.count} devices, but the job has {comm.size} ranks"
        )
    return lower_collectives(module)


def threads_for(comm: Any, requested: int | None) -> int:
    """Unless the launcher has bound each rank to its own cores, the ranks on one machine share them out."""
    neighbours = mpi.ranks_on_this_machine(comm)
    if requested is not None or os.environ.get("HLOW_THREADS"):
        return thread_count(requested)
    shared = int(min(os.cpu_count() or 1, limits.cpu_quota()))
    return min(thread_count(None), max(shared // neighbours, 1))
