"""Runs a program as one rank of an MPI job, for `hlow.compile(comm=...)`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlow.backends.interface import Runner
from hlow.compiler.executable import LoadedProgram
from hlow.hlo.shapes import ArrayShape
from hlow.runtime.communicators import Group, Place
from hlow.runtime.communicators.mpi import transport_for


def group_for(comm: Any) -> Group:
    """One device for each of the communicator's ranks, which must all ask together."""
    transport = transport_for(comm)
    return Group([Place(rank, 0) for rank in range(comm.size)], transport)


def as_rank(program: LoadedProgram, group: Group) -> LoadedProgram:
    return replace(program, runner=AsRank(program.runner, group))


class AsRank(Runner):
    def __init__(self, inner: Runner, group: Group) -> None:
        self.inner, self._group = inner, group
        (self._rank,) = group.local_ranks
        self.temp_bytes, self.reads_unaligned = inner.temp_bytes, inner.reads_unaligned
        self.donations = inner.donations

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        return self.inner.adopt(value, shape)

    def sized(self, arguments: frozenset[int], results: Mapping[int, ArrayShape]) -> Runner | None:
        twin, inner = copy.copy(self), self.inner.sized(arguments, results)
        twin.inner = inner or self.inner
        return inner and twin

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        with self._group.ends()[self._rank]:
            return self.inner.run(arguments)

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        with self._group.ends()[self._rank]:
            return self.inner.run_unchecked(arguments)
