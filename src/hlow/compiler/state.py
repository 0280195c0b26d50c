"""The values of a program's state, for one caller."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hlow.compiler.arguments import Array, fitted
from hlow.errors import HlowError
from hlow.readers.state import StateArray
from hlow.runtime import memory


class State(Mapping[str, Array]):
    """The arrays that an executable keeps between calls, by name. Reading or assigning one copies it."""

    def __init__(self, declared: Sequence[StateArray] = ()) -> None:
        self._declared = {array.name: array for array in declared}
        # Each is in the host's memory or a device's, and nobody else sees it. One that is absent is initial.
        self._values: dict[str, Any] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        nbytes = sum(array.shape.nbytes for array in self._declared.values())
        return f"<hlow state of {len(self)} array{'s' * (len(self) != 1)}, {nbytes:,} bytes>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __contains__(self, name: object) -> bool:
        return name in self._declared

    def __getitem__(self, name: str) -> Array:
        with self._lock:
            return np.array(self._values[name]) if name in self._values else self._declared[name].fresh()

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._declared:
            known = ", ".join(map(repr, list(self)[:10])) + ", ..." * (len(self) > 10)
            raise HlowError(f"the state has no array {name!r}; it has {known or 'none'}")
        array = fitted(value, self._declared[name].shape, lambda: f"the state {name!r}")
        with self._lock:
            self._values[name] = memory.aligned(array.copy())

    def reset(self) -> None:
        """Gives every array the value that it had when the program was exported."""
        with self._lock:
            self._values.clear()

    def fresh(self) -> State:
        """Another state for the same program, with the first values."""
        return State(list(self._declared.values()))

    def copy(self) -> State:
        """A state that starts with these values, and goes its own way."""
        other = self.fresh()
        with self._lock:
            other._values = {name: memory.aligned(np.array(value)) for name, value in self._values.items()}
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> State:
        return self.copy()


def check_alike(given: object, own: State) -> None:
    if not isinstance(given, State):
        raise HlowError(f"with_state takes the `state` of an executable, not a {type(given).__name__}")
    theirs, ours = ({name: x.shape for name, x in state._declared.items()} for state in (given, own))
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            here, there = ours.get(name, "absent"), theirs.get(name, "absent")
            raise HlowError(f"this state is another program's: {name!r} is {there} in it, and {here} here")


def run_on(
    state: State, names: Sequence[str], run: Callable[[list[Any]], Sequence[Any] | None]
) -> Sequence[Any] | None:
    """Lends `run` these arrays to overwrite, keeps its last results in their place, and gives the others.

    If it fails, or declines with None, the state keeps the memory that it lent.
    """
    values = state._values
    with state._lock:
        for name in names:
            if name not in values:
                values[name] = memory.aligned(state._declared[name].fresh())
        if (results := run([values[name] for name in names])) is None:
            return None
        count = len(results) - len(names)
        values.update(zip(names, results[count:]))
    return results[:count]
