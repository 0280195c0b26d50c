"""Executables for the programs of frameworks that are not one pure function of fixed shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hlow.backends.c.shipment import without_state
from hlow.backends.interface import Runner
from hlow.compiler.executable import LoadedProgram
from hlow.compiler.state import State, run_on
from hlow.errors import HlowError
from hlow.hlo.shapes import ArrayShape

if TYPE_CHECKING:
    from hlow.readers.tensorflow.variables import Captures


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
        self.reads_unaligned = inner.runner.reads_unaligned

    @property
    def temp_bytes(self) -> int:  # type: ignore[override]
        return self._inner.runner.temp_bytes

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        return self._inner.runner.adopt(value, shape)

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        results = run_on(self._state, self._names, lambda kept: self._inner.run_unshared((*arguments, *kept)))
        assert results is not None
        return results

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        run = self._inner.runner.run_unchecked
        return run_on(self._state, self._names, lambda kept: run((*arguments, *kept)))


def with_state(inner: LoadedProgram, names: Sequence[str], state: State) -> LoadedProgram:
    """Its last parameters and results are these arrays of the state."""
    if not names:
        return inner
    visible = without_state(inner.signature, len(names))
    donated = [number for number in inner.donated if number < len(visible.parameters)]
    return LoadedProgram(visible, _WithState(inner, names, state), donated, inner.fallbacks)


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
