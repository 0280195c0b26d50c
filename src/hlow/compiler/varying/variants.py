"""Builds the variants of a symbolic program as they are needed, and keeps them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from hlow.backends.interface import Options
from hlow.compiler import pipeline
from hlow.compiler.compiled import Function, Program, Variant
from hlow.compiler.executable import LoadedProgram
from hlow.compiler.varying.bounds import bounded, follows_sizes
from hlow.compiler.varying.ladder import Ranges
from hlow.compiler.working import compiling
from hlow.errors import HlowError, RecompilationWarning
from hlow.hlo.ir import Module
from hlow.hlo.sizes import NeedsFixedSize, Symbol
from hlow.hlo.symbolic import Interface

KEPT_VARIANTS = 64
_QUIET_COMPILATIONS = 2


class Recompilations:
    """Says once that a program is compiled for each size, when that has turned out to matter."""

    def __init__(self) -> None:
        self._count = 0

    def note(self, program: str, cause: str) -> None:
        self._count += 1
        if self._count == _QUIET_COMPILATIONS + 1:
            message = f"hlow compiles {program} again for each new size, because {cause}"
            warnings.warn(message, RecompilationWarning, stacklevel=2)


class Variants:
    def __init__(self, function: Function, program: Program, options: Options) -> None:
        """The function's source is not read while its variants so far will do."""
        assert function.outline and function.variants is not None
        self.outline, self.built = function.outline, function.variants
        self.backend, self.options = program.backend, options
        self._source, self._bounds = function.source, program.bounds
        self._lock = threading.RLock()
        self._fixed: dict[Symbol, str] = {}  # those that cannot be padded, each with the reason
        self._recompilations = Recompilations()
        self._loaded: dict[Ranges, LoadedProgram] = {}

    @cached_property
    def module(self) -> Module:
        return bounded(pipeline.runnable(self._source), self._bounds)

    def build_usual(self) -> None:
        """Readies the variant for small sizes, unless each size needs its own."""
        try:
            self._variant(self.outline.ladder.usual)
        except NeedsFixedSize:
            if not self.outline.ladder.symbols:
                raise

    def build_for_a_file(self) -> None:
        """So that whoever loads it need not compile: for small sizes, and for one row, as in decoding."""
        ladder = self.outline.ladder
        with self._lock:
            self.build_usual()
            if ladder.rows and all(symbol.low <= 1 for symbol in ladder.rows):
                with suppress(HlowError):  # One row may break a constraint, which a call then reports.
                    self._variant(ladder.ranges(ladder.small | dict.fromkeys(ladder.rows, 1)))

    def loaded(self, values: Mapping[Symbol, int]) -> tuple[Interface, LoadedProgram]:
        """The variant for these sizes."""
        with compiling(), self._lock:
            ladder = self.outline.ladder
            try:
                variant = self._variant(ranges := ladder.ranges(values, self._fixed))
            except NeedsFixedSize:
                self._fixed = self._unpaddable(values)
                variant = self._variant(ranges := ladder.ranges(values, self._fixed))
            if ranges not in self._loaded:
                self._loaded[ranges] = pipeline.loaded(variant.compiled, self.backend, self.options)
            return variant.interface, self._loaded[ranges]

    @property
    def programs(self) -> list[LoadedProgram]:
        """Those that have been loaded."""
        return list(self._loaded.values())

    def _unpaddable(self, values: Mapping[Symbol, int]) -> dict[Symbol, str]:
        """Frees one symbol after another, if the program can still be padded."""
        from hlow.passes.padding import pad_to_bounds

        ladder = self.outline.ladder
        fixed = dict.fromkeys(ladder.symbols, "")
        for symbol in ladder.symbols:
            try:
                pad_to_bounds(ladder.narrowed(self.module, ladder.ranges(values, fixed.keys() - {symbol})))
                del fixed[symbol]
            except NeedsFixedSize as error:
                fixed[symbol] = str(error)
        return fixed

    def _variant(self, ranges: Ranges) -> Variant:
        if ranges not in self.built:
            if len(self.built) >= KEPT_VARIANTS:
                oldest = next(iter(self.built))
                del self.built[oldest]
                self._loaded.pop(oldest, None)
            key = ranges, self.outline.donated, sorted(self._bounds.items())
            build = partial(self._build, ranges)
            self.built[ranges] = pipeline.cached(self._source, self.backend, self.options, key, build)
            if self._fixed:
                self._recompilations.note(self.outline.signature.name, next(iter(self._fixed.values())))
        return self.built[ranges]

    def _build(self, ranges: Ranges) -> Variant:
        from hlow.compiler.lowering import Lowering
        from hlow.hlo.verifier import verify
        from hlow.passes.padding import pad_to_bounds

        module = self.outline.ladder.narrowed(self.module, ranges)
        if any(low == high for low, high in ranges):  # Sizes that break a constraint may fit no op.
            verify(module)
        needs_strips = self.outline.ladder.needs_strips([high for _, high in ranges])
        module, interface = pad_to_bounds(module, follows_sizes(self.backend) and not needs_strips)
        options = replace(self.options, donated=self.outline.donated)
        return Variant(interface, Lowering(self.backend, options).compile(module))
