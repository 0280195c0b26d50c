"""Finalisers that run no Python code. Python raises Ctrl-C in whatever code runs next, and drops what a
finaliser raises. In a loop such as `x = step(x)`, the next code would often be the old result's finaliser.
"""

import weakref
from functools import partial
from operator import attrgetter
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Finalised:
    """Calls its `on_drop` when nothing refers to it. Make that a built-in, or a `partial` of one."""

    on_drop: object = tuple  # does nothing
    __del__ = property(attrgetter("on_drop"))


class WeakValues(Generic[K, V]):
    """A `WeakValueDictionary` that forgets without Python code.

    A value may be forgotten early if it takes the key of one that the collector is just then freeing.
    """

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return reference() if reference else None

    def put(self, key: K, value: V) -> V:
        self._references[key] = weakref.ref(value, partial(self._references.pop, key))
        return value

    def values(self) -> list[V]:
        return [value for key in list(self._references) if (value := self.get(key)) is not None]
