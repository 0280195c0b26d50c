"""The values of a program's state, for one caller."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from hlow.compiler.arguments import Array, fitted
from hlow.errors import FailedCheck, HlowError
from hlow.finalisers import WeakValues
from hlow.readers.state import StateArray
from hlow.runtime import memory

_STATES: WeakValues[int, State] = WeakValues()


class State(Mapping[str, Array]):
    """The arrays that an executable keeps between calls, by name. Reading or assigning one copies it."""

    def __init__(self, declared: Sequence[StateArray] = ()) -> None:
        self._declared = {array.name: array for array in declared}
        # Each is in the host's memory or a device's, and nobody else sees it. One that is absent is initial.
        self._values: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._is_torn = False
        _STATES.put(id(self), self)

    def _check_whole(self) -> None:
        if self._is_torn:
            raise HlowError("another thread was using this state when the process forked: reset it")

    def __eq__(self, other: object) -> bool:
        """A mapping's own would ask for the truth of whole arrays."""
        if not isinstance(other, Mapping) or self.keys() != other.keys():
            return False
        return all(np.array_equal(self[name], other[name]) for name in self)

    def __reduce__(self) -> NoReturn:
        raise HlowError("a state cannot be pickled: store `dict(state)`, and assign its arrays back")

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
            self._check_whole()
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
            self._is_torn = False

    def fresh(self) -> State:
        """Another state for the same program, with the first values."""
        return State(list(self._declared.values()))

    def copy(self) -> State:
        """A state that starts with these values, and goes its own way."""
        other = self.fresh()
        with self._lock:
            self._check_whole()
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
    state: State, names: Sequence[str], place: int, run: Callable[[list[Any]], Sequence[Any] | None]
) -> Sequence[Any] | None:
    """Lends `run` these arrays to overwrite, keeps its results from `place` on instead, and gives the others.

    If it declines with None, or fails in any way but a check, the state keeps the memory that it lent.
    """
    values = state._values
    with state._lock:
        state._check_whole()
        for name in names:
            if name not in values:
                values[name] = memory.aligned(state._declared[name].fresh())
        try:
            results = run([values[name] for name in names])
        except FailedCheck as failure:  # The values are the old ones, but maybe in other memory.
            values.update(zip(names, failure.results[place:]))
            failure.results = ()
            raise
        if results is None:
            return None
        values.update(zip(names, results[place:]))
    return results[:place]


def _after_fork() -> None:
    """The thread that was using a state has not come along, and so will never finish."""
    for state in _STATES.values():
        if state._lock.locked():
            state._lock, state._is_torn = threading.Lock(), True


os.register_at_fork(after_in_child=_after_fork)
