"""Keeps NumPy views of the jax Arrays that come back call after call, as a model's weights do.

Asking JAX for an array's memory takes microseconds, and a step of decoding passes hundreds of arrays. A view
keeps its array alive, so views go like spare memory: after a few seconds unused, or on `jax.clear_caches`.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlow.runtime.recycling import WATCHED_BYTES, Recycler

FEWEST_ARRAYS = 32  # Fewer stay in the cache from call to call, and JAX then lends each quickly.


class _Kept(NamedTuple):
    pick: Callable[[list[Any]], Sequence[Any]]  # the steady leaves
    arrays: Sequence[Any]
    views: list[Any]
    merge: Callable[[list[Any]], Sequence[Any]]  # of the leaves and then the views
    others: list[int]  # the unready leaves that have no view


class SteadyViews(Recycler):
    """Everything that is done for each leaf of each call is a loop in C."""

    def __init__(self, candidates: Sequence[int], unready: Sequence[int]) -> None:
        """The `candidates` are leaves that are jax Arrays of their parameters' types, and are not donated."""
        self._candidates, self._unready = candidates, unready
        self._kept: _Kept | None = None
        self._sighted: list[weakref.ref[Any]] = []
        self._misses, self._is_idle = 0, False
        super().__init__()

    def swapped(self, leaves: list[Any]) -> tuple[list[Any], Sequence[int]]:
        """A copy of the leaves with views for the steady ones, and the numbers of those still unready."""
        kept, self._is_idle = self._kept, False
        if kept and all(map(operator.is_, kept.pick(leaves), kept.arrays)) and _are_whole(kept.arrays):
            return list(kept.merge(leaves + kept.views)), kept.others
        self._kept = None
        self._look_for_steady(leaves)
        return leaves.copy(), self._unready

    def _look_for_steady(self, leaves: list[Any]) -> None:
        """On two calls in a row, and ever more rarely if the arrays keep changing."""
        sighted, self._sighted = self._sighted, []
        self._misses += 1
        steady = [n for n, before in zip(self._candidates, sighted) if before() is leaves[n]]
        if len(steady) >= FEWEST_ARRAYS and _are_whole(arrays := [leaves[n] for n in steady]):
            places = dict(zip(steady, range(len(leaves), len(leaves) + len(steady))))
            merge = operator.itemgetter(*(places.get(n, n) for n in range(len(leaves))))
            others = [n for n in self._unready if n not in places]
            self._kept = _Kept(
                operator.itemgetter(*steady), arrays, [*map(np.asarray, arrays)], merge, others
            )
            self._misses = 0
            self.watch()
        elif self._misses.bit_count() == 1:
            self._sighted = [weakref.ref(leaves[n]) for n in self._candidates]

    def owned_bytes(self) -> int:
        """However small the arrays are, they must not be held for ever."""
        return WATCHED_BYTES + 1 if self._kept else 0

    def sweep(self) -> None:
        if self._is_idle:
            self.release()
        self._is_idle = True

    def release(self) -> None:
        self._kept = None


def _are_whole(arrays: Sequence[Any]) -> bool:
    return not any(map(type(arrays[0]).is_deleted, arrays))
