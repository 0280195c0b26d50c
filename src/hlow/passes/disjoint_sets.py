"""Union-find, for passes that sort nodes or axes into families."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, x: T) -> T:
        while (parent := self._parents.get(x, x)) != x:
            self._parents[x] = self._parents.get(parent, parent)
            x = self._parents[x]
        return x

    def join(self, x: T, y: T) -> None:
        self._parents[self.find(x)] = self.find(y)
