"""Gives each call a fresh seed, and raises the complaint of a check that failed."""

from __future__ import annotations

import itertools
import operator
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlow.backends.interface import SEED_STEP, Runner
from hlow.compiler.wrapping import WrappingRunner
from hlow.errors import FailedCheck, HlowError
from hlow.hlo.ir import Implicit


def _unpredictable() -> int:
    """It keeps no state, so forked processes do not repeat each other."""
    return secrets.randbits(64)


_next_seed: Callable[[], int] = _unpredictable


def seed(number: int | None) -> None:
    """Makes the random numbers that programs draw from now on repeatable, or with None, unpredictable.

    This is for programs with a hidden state, such as TensorFlow's dropout, and serves the whole process.
    """
    global _next_seed
    try:
        _next_seed = (
            _unpredictable if number is None else itertools.count(operator.index(number), SEED_STEP).__next__
        )
    except TypeError:
        raise HlowError(f"a seed must be an integer or None, not {number!r}") from None


class WithImplicit(WrappingRunner):
    """Runs a program that `passes.implicit` has made a pure function, as the user wrote it."""

    def __init__(self, inner: Runner, implicit: Implicit) -> None:
        super().__init__(inner)
        self._takes_seed, self._statuses = implicit.takes_seed, implicit.statuses

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        return self._checked(self.inner.run(self.completed(arguments)))

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        if self._takes_seed:  # A short cut that fails would use up a seed.
            return None
        results = self.inner.run_unchecked(arguments)
        return None if results is None else self._checked(results)

    def completed(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*arguments, np.array(_next_seed() % 2**64, np.uint64)) if self._takes_seed else arguments

    def _checked(self, results: Sequence[Any]) -> Sequence[Any]:
        if not self._statuses:
            return results
        if status := int(np.asarray(results[-1])):
            raise FailedCheck(self._statuses[status], results[:-1])
        return results[:-1]
