"""Runs a program that its framework lowers only for given shapes, by compiling it for those of each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hlow.backends.interface import Runner, Signature
from hlow.compiler.executable import LoadedProgram
from hlow.compiler.varying.variants import KEPT_VARIANTS, Recompilations
from hlow.compiler.working import compiling
from hlow.errors import HlowError
from hlow.readers.record import EachSize, Source

Load = Callable[[Source], LoadedProgram]


class _EachSizeRunner(Runner):
    def __init__(self, source: Source, load: Load) -> None:
        self._source, self._load = source, load
        self._recompilations = Recompilations()
        self._program_for = functools.lru_cache(KEPT_VARIANTS)(self._compiled)

    def _compiled(self, shapes: tuple[tuple[int, ...], ...]) -> LoadedProgram:
        content: EachSize = self._source.content
        with compiling():
            exact = content.for_shapes(shapes)
            program = self._load(exact._replace(shares_weights=True))
        self.temp_bytes = max(self.temp_bytes, program.runner.temp_bytes)
        self._recompilations.note(content.name, content.cause)
        return program

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        return self._program_for(tuple(x.shape for x in arguments)).run_unshared(arguments)


def loaded(source: Source, donated: Sequence[int], load: Load) -> LoadedProgram:
    """`load` compiles and loads the source for one set of shapes."""
    name, names, parameters, results, *_ = source.content
    count = len(parameters) - len(source.state)
    if outside := [number for number in donated if not 0 <= number < count]:
        raise HlowError(f"cannot donate argument {outside[0]}: the program takes {count}")
    signature = Signature(name, names, parameters, results)
    return LoadedProgram(signature, _EachSizeRunner(source, load), [*donated, *range(count, len(parameters))])
