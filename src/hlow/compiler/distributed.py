"""Compiling for one rank of an MPI job."""

from __future__ import annotations

import warnings
from typing import Any

from hlow.errors import HlowError
from hlow.hlo.exchanges import needs_devices
from hlow.hlo.ir import Module


def warn_if_unsharded(module: Module) -> None:
    if module.devices.count > 1 and not needs_devices(module):
        warnings.warn(
            f"{module.name} is written for {module.devices.count} devices but has no collectives, so it runs "
            "unsharded. To divide the work, use shard_map, or pass the HLO that XLA has partitioned",
            stacklevel=2,
        )


def for_ranks(module: Module, comm: Any) -> Module:
    if needs_devices(module) and module.devices.count != comm.size:
        raise HlowError(
            f"{module.name} is written for {module.devices.count} devices, but the job has {comm.size} ranks"
        )
    return module
