"""The processes of a `jax.distributed` job.

They learn of each other through JAX's coordinator, which any job has. If an MPI launcher has started them
all, MPI then carries their collectives. If not, each still sees every device, and runs programs on its own.
"""

from __future__ import annotations

import functools
import itertools
import json
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from hlow.errors import HlowError
from hlow.frameworks.jax import internals
from hlow.frameworks.jax.pjrt import jobs
from hlow.runtime import communicators, job, threads
from hlow.runtime.communicators import Place, Transport, neighbours

_ROUNDS = itertools.count()  # The coordinator takes each key once, and JAX may start a client again.


class World(NamedTuple):
    process: int  # this one's index
    device_counts: list[int]  # of each process
    threads: int  # that this process's devices share


def joined(device_count: int) -> World:
    """Called when the client starts, with the number of this process's devices."""
    state = internals.distributed_state()
    if state.num_processes == 1:
        return World(0, [device_count], threads.thread_count(None))
    seat = neighbours.own_seat()
    counts, seats = zip(*_from_everyone([device_count, seat]))
    threads.limit_default(neighbours.share(seat, [neighbours.Seat(*each) for each in seats]))
    communicators.connect(_transport())
    return World(state.process_id, list(counts), threads.thread_count(None))


def _from_everyone(own: object) -> list[Any]:
    """What each process passes, through JSON. The wait has the limit that it has on XLA:CPU."""
    state, folder = internals.distributed_state(), f"hlow/{next(_ROUNDS)}"
    if state.client is None:
        raise HlowError("the plug-in cannot start after jax.distributed.shutdown()")
    minutes = jax.config.values.get("jax_cpu_get_local_topology_timeout_minutes", 2)
    state.client.key_value_set(f"{folder}/{state.process_id}", json.dumps(own))
    values = []
    for process in range(state.num_processes):
        try:
            values.append(state.client.blocking_key_value_get(f"{folder}/{process}", minutes * 60_000))
        except jax.errors.JaxRuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise HlowError(
                f"process {process} has not started hlow. Each needs JAX_PLATFORMS=hlow, and must first use "
                f"JAX within jax_cpu_get_local_topology_timeout_minutes of the others ({cause})"
            ) from None
    return [json.loads(value) for value in values]


class _Unlinked(Transport):
    """Refuses the programs that span processes."""

    def __init__(self, process: int, reason: str) -> None:
        self.process, self._reason = process, reason

    def link(self, own: Place, peer: Place) -> int:
        raise HlowError(
            f"this program spans several processes, which hlow links with MPI, but {self._reason}"
        )

    def fail(self, own: Place, error: BaseException | None) -> None:
        """No such program has started."""


@functools.cache
def _transport() -> Transport:
    """Every process takes each step only if all can, since MPI would wait for ever for one that does not."""
    from hlow.runtime.communicators import mpi

    state = internals.distributed_state()
    own, count = state.process_id, state.num_processes
    remedy = f"Start them with `mpiexec -n {count} python SCRIPT`, after pip install 'hlow[mpi]' mpich"
    launched, tokens = zip(*_from_everyone([job.is_launched(), secrets.token_hex(8)]))
    if not all(launched):
        return _Unlinked(own, f"no MPI launcher has started process {launched.index(False)}. {remedy}")
    if obstacle := next(filter(None, _from_everyone(_obstacle(count, remedy))), None):
        return _Unlinked(own, obstacle)
    comm = job.world().Split(0, own)  # Its ranks are JAX's indices, whatever the world's are.
    if comm.allgather(tokens[own]) != list(tokens):
        return _Unlinked(own, f"they belong to different MPI jobs. {remedy}")
    transport = mpi.MpiTransport(comm, jobs.drain)
    state.shutdown = functools.partial(_leave, transport, state.shutdown)
    return transport


def _obstacle(count: int, remedy: str) -> str | None:
    """Starts MPI, and says what keeps its world from linking that many processes."""
    try:
        size = job.world().size
    except HlowError as error:
        return str(error)
    return None if size == count else f"jax.distributed has {count} processes and MPI has {size}. {remedy}"


def _leave(transport: Any, shut_down: Callable[[], None]) -> None:
    """Stands for `jax.distributed.shutdown`, which JAX also calls at exit, after the script's own handlers.

    The farewell comes first, since JAX's barrier would wait for minutes for those that wait for this process.
    """
    transport.say_farewell()
    try:
        shut_down()
    finally:
        transport.close()
