"""Compiles a program and keeps its stages in memory."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from hlow.backends.interface import Backend
from hlow.compiler import pipeline
from hlow.compiler.dump.names import StableNames
from hlow.compiler.dump.writer import as_bytes, files_of
from hlow.compiler.varying.bounds import first_variant
from hlow.errors import FallbackWarning, HlowError
from hlow.explain.diffs import Change, changes, short_text
from hlow.explain.words import count
from hlow.hlo.ir import Module
from hlow.kernel.printer import Listing
from hlow.passes.fusion import unfused
from hlow.passes.relaxed import uses

# What `--emit` calls a file: its stage, and the end of its name.
EMITTED = {
    "hlo": ("optimised", ".hlo"),
    "proto": ("optimised", ".pb"),
    "nests": ("plan", "nests.txt"),
    "schedule": ("plan", "schedule.txt"),
    "buffers": ("plan", "buffers.txt"),
    "thunks": ("plan", "thunks.txt"),
    "kernel": ("kernels", ""),
}


class PassRun(NamedTuple):
    name: str
    module: Module
    seconds: float


class RecordedPiece(NamedTuple):
    """A whole program, or a part between instructions that the target leaves to the CPU."""

    stages: dict[str, Any]
    unfused: list[unfused.Edge]


class _Enough(Exception):
    pass


class Record:
    """`wanted` names the back end's stages to keep. With `stops`, compiling ends once they are there.

    Of a program that is split, `stages` are those of the first piece.
    """

    def __init__(
        self,
        source: object,
        backend: Backend,
        wanted: Collection[str] = (),
        stops: bool = False,
        relaxed: bool = False,
    ) -> None:
        self.backend, self._wanted, self._stops = backend, {"input", "optimised", *wanted}, stops
        self.stages: dict[str, Any] = {}
        self.passes: list[PassRun] = []
        self.pieces: list[RecordedPiece] = []
        self.left_to_cpu: str | None = None
        self._names, self._clock = StableNames(), time.perf_counter()
        self.options = pipeline.options_for(backend, relaxed=relaxed)
        source = first_variant(pipeline.runnable(source), backend)
        with unfused.listening() as self.unfused, uses.listening() as self.relaxations, suppress(_Enough):
            self.compiled = pipeline.build(source, backend, replace(self.options, observe=self._observe))

    def _observe(self, stage: str, make: Callable[[], Any]) -> None:
        seconds = time.perf_counter() - self._clock
        if stage.startswith("pass:"):
            self.passes.append(PassRun(stage.removeprefix("pass:"), make(), seconds))
        if stage in ("input", "optimised") or stage.startswith("pass:"):
            self._names.apply(make())
        if stage == "split":
            self.left_to_cpu, self._stops = make(), False
        if stage == "optimised":
            self.stages = {"input": self.stages["input"]}
            heard = sum(len(piece.unfused) for piece in self.pieces)
            # The last to run comes first.
            self.pieces.insert(0, RecordedPiece(self.stages, self.unfused[heard:]))
        if stage in self._wanted:
            made = self.stages[stage] = make()
            if isinstance(made, Listing) and "llvm" in self._wanted:
                made.mark()
        self.options.observe(stage, make)
        if self._stops and self._wanted <= self.stages.keys():
            raise _Enough
        self._clock = time.perf_counter()

    def pass_changes(self) -> list[Change]:
        modules = [self.stages["input"], *(run.module for run in self.passes)]
        steps = (
            (name, f"{1e3 * seconds:.1f} ms", None if module is before else short_text(module))
            for (name, module, seconds), before in zip(self.passes, modules)
        )
        return changes(short_text(modules[0]), steps)

    def split_in_words(self) -> str:
        pieces = count(len(self.pieces), "piece")
        return f"{self.backend.target} leaves {self.left_to_cpu} to the CPU, and runs {pieces} of the program"


def emit(source: object, backend: Backend, what: str, relaxed: bool = False) -> bytes:
    offered = [name for name, (stage, _) in EMITTED.items() if stage in ("optimised", *backend.stages)]
    offered += [stage for stage in backend.stages if stage not in ("plan", "kernels")]
    if what not in offered:
        raise HlowError(f"cannot emit {what!r}: the target {backend.target} has {', '.join(offered)}")
    stage, ending = EMITTED.get(what, (what, ""))
    record = Record(source, backend, [stage], stops=True, relaxed=relaxed)
    if record.left_to_cpu is not None:
        if what == "proto":
            raise HlowError(f"cannot emit one proto: {record.split_in_words()}")
        warnings.warn(f"{record.split_in_words()}, shown one after another", FallbackWarning, stacklevel=2)
    # A piece that only passes its arguments on has no code.
    return b"".join(_content(stage, ending, x.stages[stage]) for x in record.pieces if stage in x.stages)


def _content(stage: str, ending: str, made: object) -> bytes:
    files = list(files_of(stage, lambda: made))
    return as_bytes(next((file for file in files if file.name.endswith(ending)), files[0]).make())
