"""A runner that adds something to each run of another."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from hlow.backends.interface import Runner
from hlow.hlo.shapes import ArrayShape


class WrappingRunner(Runner):
    def __init__(self, inner: Runner) -> None:
        self.inner, self.donations = inner, inner.donations
        self.temp_bytes, self.reads_unaligned = inner.temp_bytes, inner.reads_unaligned

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        return self.inner.adopt(value, shape)

    def sized(self, arguments: frozenset[int], results: Mapping[int, ArrayShape]) -> Runner | None:
        twin, inner = copy.copy(self), self.inner.sized(arguments, results)
        twin.inner = inner or self.inner
        return inner and twin
