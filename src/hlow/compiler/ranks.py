"""Runs a program as one rank of an MPI job, for `hlow.compile(comm=...)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hlow.backends.interface import Runner
from hlow.compiler.executable import LoadedProgram
from hlow.compiler.wrapping import WrappingRunner
from hlow.runtime.communicators import Group, Place
from hlow.runtime.communicators.mpi import transport_for


def group_for(comm: Any) -> Group:
    """One device for each of the communicator's ranks, which must all ask together."""
    transport = transport_for(comm)
    return Group([Place(rank, 0) for rank in range(comm.size)], transport)


def as_rank(program: LoadedProgram, group: Group) -> LoadedProgram:
    return replace(program, runner=AsRank(program.runner, group))


class AsRank(WrappingRunner):
    def __init__(self, inner: Runner, group: Group) -> None:
        super().__init__(inner)
        self._group = group
        (self._rank,) = group.local_ranks

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        with self._group.ends()[self._rank]:
            return self.inner.run(arguments)

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        with self._group.ends()[self._rank]:
            return self.inner.run_unchecked(arguments)
