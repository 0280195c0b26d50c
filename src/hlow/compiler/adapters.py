"""Executables for the programs of frameworks that are not one pure function of fixed shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlow.backends.c.shipment import without_state
from hlow.backends.interface import Runner
from hlow.compiler.arguments import flatten
from hlow.compiler.executable import Executable, LoadedProgram
from hlow.compiler.state import State, run_on
from hlow.errors import HlowError
from hlow.hlo.shapes import ArrayShape
from hlow.readers import jax_export

if TYPE_CHECKING:
    from hlow.readers.tensorflow.variables import Captures

KEPT_SHAPES = 64


class Specialising(Executable):
    """A `jax.export` artifact with symbolic shapes, compiled for the shapes that each call brings."""

    def __init__(self, exported: Any, compile: Callable[[object], Executable]) -> None:
        self._description, self._avals = jax_export.describe(exported), exported.in_avals
        self._for_shapes = functools.lru_cache(KEPT_SHAPES)(
            lambda shapes: compile(jax_export.specialised(exported, shapes))
        )

    def __repr__(self) -> str:
        return f"<hlow executable {self._description}>"

    def __getattr__(self, name: str) -> Any:
        if name in ("memory", "fallbacks", "_program", "_save"):
            raise HlowError(f"{self._description} has symbolic shapes, so it is not one compiled program")
        raise AttributeError(name)

    def __call__(self, *arguments: Any) -> Any:
        values, count = list(flatten(arguments)), len(self._avals)
        if len(values) != count:
            raise HlowError(
                f"{self._description} takes {count} argument{'s' * (count != 1)}, not {len(values)}"
            )
        # The array of a random key has more dimensions than its type. Other misfits are refused by the call.
        shapes = tuple(tuple(np.shape(x))[: aval.ndim] for x, aval in zip(values, self._avals))
        return self._for_shapes(shapes)(*values)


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
