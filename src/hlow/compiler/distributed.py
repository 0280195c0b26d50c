"""Compiling for one rank of an MPI job."""

from __future__ import annotations

import warnings
from typing import Any

from hlow.errors import HlowError
from hlow.hlo.exchanges import needs_devices
from hlow.hlo.ir import Module
from hlow.hlo.rewrite import bind_parameters
from hlow.hlo.symbolic import is_symbolic
from hlow.readers import parse
from hlow.readers.source import Source

_PARTITIONED = "_spmd"  # XLA ends the name of an entry so once it has partitioned it.


def warn_if_unsharded(module: Module) -> None:
    if (
        module.devices.count > 1
        and not module.entry.name.endswith(_PARTITIONED)
        and not needs_devices(module)
    ):
        warnings.warn(
            f"{module.name} is written for {module.devices.count} devices but has no collectives, so it runs "
            "unsharded. To divide the work, run its StableHLO under mpiexec",
            stacklevel=2,
        )


def for_ranks(source: Source | Module, comm: Any) -> Module:
    """What every rank runs. They must all ask together. `comm` needs only a `size` and an `allgather`."""
    if isinstance(source, Source) and source.form == "bytecode":
        from hlow.readers.bytecode import decode_bytecode

        source = source._replace(form="stablehlo", content=decode_bytecode(source.content, source.origin))
    if isinstance(source, Source) and source.form == "stablehlo":
        module = _partitioned(parse(source._replace(constants=())), source, comm)
        module = bind_parameters(module, dict(enumerate(source.constants))) if source.constants else module
    else:
        module = parse(source)
    if needs_devices(module) and module.devices.count != comm.size:
        raise HlowError(
            f"{module.name} is written for {module.devices.count} devices, but the job has {comm.size} ranks"
        )
    return module


def _partitioned(module: Module, source: Source, comm: Any) -> Module:
    """Where the partitioner cannot serve, the module is still right as it was read, and only slower."""
    from hlow.compiler.partitioning import whole_arrays

    fits_job = comm.size > 1 and module.devices == (1, comm.size) and not is_symbolic(module)
    if not fits_job or not whole_arrays.has_automatic_shardings(source.content):
        return module
    partitioned, problem = module, ""
    try:
        partitioned = whole_arrays.partitioned(module, source.content, is_from_jax=source.origin == "<jax>")
    except HlowError as error:
        problem = str(error)
    # Ranks that took different ways would wait for each other's messages.
    if problem := next(filter(None, comm.allgather(problem)), ""):
        warnings.warn(f"{module.name} is not partitioned outside its shard_maps: {problem}", stacklevel=4)
        return module
    return partitioned
