"""Weights that are mapped from a file are checked around each run, so that loading need not wait."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from hlow.backends.artifact import Artifact
from hlow.backends.interface import Runner
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.weight_store import Lease


def checks_of(artifact: Artifact) -> set[Callable[[], None]]:
    leases = filter(None, map(Lease.behind, artifact.blobs))
    return {lease.store.check for lease in leases if lease.store.check}


class CheckingWeights(Runner):
    def __init__(self, inner: Runner, checks: Collection[Callable[[], None]]) -> None:
        self._inner, self._checks = inner, checks
        self.temp_bytes, self.reads_unaligned = inner.temp_bytes, inner.reads_unaligned

    def _check(self) -> None:
        for check in self._checks:
            check()

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        self._check()
        results = self._inner.run(arguments)
        self._check()  # The file may have been written to meanwhile.
        return results

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        self._check()
        results = self._inner.run_unchecked(arguments)
        self._check()
        return results

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        return self._inner.adopt(value, shape)

    def sized(self, arguments: frozenset[int], results: Mapping[int, ArrayShape]) -> Runner | None:
        inner = self._inner.sized(arguments, results)
        return inner and CheckingWeights(inner, self._checks)
