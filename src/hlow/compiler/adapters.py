"""Executables for the programs of frameworks that are not one pure function of fixed shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlow.backends.c.shipment import without_state
from hlow.backends.interface import Runner
from hlow.compiler.executable import LoadedProgram
from hlow.compiler.state import State, run_on
from hlow.errors import HlowError
from hlow.hlo.shapes import ArrayShape
from hlow.runtime import memory

if TYPE_CHECKING:
    from hlow.readers.tensorflow.variables import Captures

_Run = Callable[[tuple[Any, ...]], Sequence[Any] | None]


class _WithCaptures(Runner):
    def __init__(self, inner: LoadedProgram, captures: Captures) -> None:
        self._inner, self._captures = inner, captures
        self.temp_bytes = inner.runner.temp_bytes

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        results = self._inner.run_unshared((*arguments, *self._captures.read()))
        self._captures.write(results)
        return results[: self._captures.result_count]


class _WithState(Runner):
    def __init__(self, inner: LoadedProgram, names: Sequence[str], state: State) -> None:
        self._inner, self._names, self._state = inner, names, state
        self._shapes = inner.signature.parameters[-len(names) :]
        self.reads_unaligned = inner.runner.reads_unaligned
        self.signature = without_state(inner.signature, len(names))
        self.donated = [number for number in inner.donated if number < len(self.signature.parameters)]

    @property
    def temp_bytes(self) -> int:  # type: ignore[override]
        return self._inner.runner.temp_bytes

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        return self._inner.runner.adopt(value, shape)

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        results = self._on_state(self._inner.run_unshared, arguments)
        assert results is not None
        return results

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        return self._on_state(self._inner.runner.run_unchecked, arguments)

    def _on_state(self, run: _Run, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        place = len(self.signature.results)

        def with_arrays(kept: list[Any]) -> Sequence[Any] | None:
            results = run((*arguments, *map(self._within_reach, kept, self._shapes)))
            if results is None or not self.donated:
                return results
            given_up = [arguments[number] for number in self.donated]
            return [*results[:place], *(_apart_from(given_up, array) for array in results[place:])]

        return run_on(self._state, self._names, place, with_arrays)

    def _within_reach(self, array: Any, shape: ArrayShape) -> Any:
        """A program for another target may have been the last to run on the state."""
        if isinstance(array, np.ndarray) or self.adopt(array, shape) is not None:
            return array
        return memory.aligned(np.array(array))


def _apart_from(donated: Sequence[Any], array: Any) -> Any:
    """A result may lie in a donated argument, which its owner is free to fill again for the next call."""
    if not isinstance(array, np.ndarray):
        is_shared = any(getattr(x, "address", None) == getattr(array, "address", 0) for x in donated)
        return array.copy() if is_shared else array
    is_shared = any(isinstance(x, np.ndarray) and np.may_share_memory(x, array) for x in donated)
    return memory.aligned(array.copy()) if is_shared else array


def with_state(inner: LoadedProgram, names: Sequence[str], state: State) -> LoadedProgram:
    """Its last parameters and results are these arrays of the state."""
    if not names:
        return inner
    runner = _WithState(inner, names, state)
    return LoadedProgram(runner.signature, runner, runner.donated, inner.fallbacks)


def with_captures(inner: LoadedProgram, captures: Captures) -> LoadedProgram:
    """Reads a TensorFlow function's variables before each call, and assigns to them after it."""
    signature, count = inner.signature, captures.argument_count
    if any(number >= count for number in inner.donated):
        raise HlowError("only a TensorFlow function's own arguments can be donated, not its variables")
    visible = signature._replace(
        parameter_names=signature.parameter_names[:count],
        parameters=signature.parameters[:count],
        results=signature.results[: captures.result_count],
    )
    return LoadedProgram(visible, _WithCaptures(inner, captures), inner.donated, inner.fallbacks)
