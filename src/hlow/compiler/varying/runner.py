"""Calls a program whose sizes vary: reads them off the arguments, and runs the variant for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlow.backends.interface import Runner
from hlow.compiler.executable import LoadedProgram
from hlow.compiler.varying.variants import Variants
from hlow.errors import HlowError
from hlow.hlo import sizes, symbolic
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Symbol
from hlow.hlo.symbolic import Interface

_KEPT_CALLS = 1024


def _varying(shapes: Sequence[ArrayShape]) -> dict[ArrayShape, list[int]]:
    """The numbers of the arrays whose shape varies, by that shape. A model has hundreds, of a few shapes."""
    found: dict[ArrayShape, list[int]] = {}
    for number, shape in enumerate(shapes):
        if symbolic.symbols_of([shape]):
            found.setdefault(shape, []).append(number)
    return found


def _concrete(shape: ArrayShape, values: Mapping[Symbol, int]) -> ArrayShape:
    dims = tuple(sizes.substitute(size, values) for size in shape.dims)
    if min(dims) < 0:
        known = " and ".join(f"{x.name} = {values[x]}" for x in symbolic.symbols_of([shape]))
        raise HlowError(f"the shapes break a constraint: a result is {shape}, which cannot be with {known}")
    return ArrayShape(shape.dtype, dims)


def _first_elements(padded: Any, dims: tuple[int, ...]) -> np.ndarray[Any, Any]:
    """A copy, so that the padding can be freed."""
    return np.asarray(padded).reshape(-1)[: int(np.prod(dims))].reshape(dims).copy()


class _Arrays:
    """Which of a variant's arrays vary."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.arguments = frozenset(n for numbers in _varying(interface.parameters).values() for n in numbers)
        self.results = _varying(interface.results)
        from_data = set(interface.result_symbols)
        self.set_by_data = {
            x: ns for x, ns in self.results.items() if from_data & set(symbolic.symbols_of([x]))
        }


class _Call:
    """A variant, readied for one set of sizes."""

    def __init__(self, arrays: _Arrays, program: LoadedProgram, given: Mapping[str, int]) -> None:
        interface = arrays.interface
        self._program, self._from_data = program, interface.result_symbols
        self._values = {symbol: given[symbol.name] for symbol in interface.symbols}
        self._sizes = (np.array(list(self._values.values()), np.int32),) if self._values else ()
        exact: dict[int, ArrayShape] = {}
        for shape, numbers in arrays.results.items():
            if shape not in arrays.set_by_data:
                exact |= dict.fromkeys(numbers, _concrete(shape, self._values))
        sized = program.runner.sized(arrays.arguments, exact) if interface.follows_sizes else None
        self._runner = sized or program.runner
        self._needing_room = () if sized else arrays.arguments
        self._to_trim = arrays.set_by_data if sized else arrays.results

    def _finished(self, results: Sequence[Any]) -> Sequence[Any]:
        results, values = list(results), self._values
        if self._from_data:
            values = values | dict(zip(self._from_data, np.asarray(results.pop()).tolist()))
        for shape, numbers in self._to_trim.items():
            for number in numbers:
                results[number] = _first_elements(results[number], _concrete(shape, values).dims)
        return results

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        roomy = list(arguments)
        for number in self._needing_room:
            shape = self._program.signature.parameters[number]
            roomy[number] = np.zeros(shape.dims, shape.dtype.numpy)
            roomy[number].reshape(-1)[: arguments[number].size] = arguments[number].reshape(-1)
        return self._finished(self._runner.run((*roomy, *self._sizes)))

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        results = None if self._needing_room else self._runner.run_unchecked(arguments + self._sizes)
        return self._finished(results) if results is not None and self._to_trim else results


class VaryingRunner(Runner):
    def __init__(self, variants: Variants) -> None:
        self.variants, self._signature = variants, variants.outline.signature
        self._shapes = _varying(self._signature.parameters)
        self._numbers = [number for numbers in self._shapes.values() for number in numbers]
        self._calls: dict[tuple[tuple[int, ...], ...], _Call] = {}
        self._arrays: dict[int, _Arrays] = {}  # by the identity of a variant's interface

    @property
    def temp_bytes(self) -> int:  # type: ignore[override]
        """Of the largest variant so far. A run touches only what its sizes need of that."""
        return max((program.runner.temp_bytes for program in self.variants.programs), default=0)

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        programs = self.variants.programs
        return programs[0].runner.adopt(value, shape) if programs and shape not in self._shapes else None

    def _call(self, arguments: tuple[Any, ...]) -> _Call:
        key = tuple([arguments[number].shape for number in self._numbers])
        if (call := self._calls.get(key)) is None:
            if len(self._calls) >= _KEPT_CALLS:
                self._calls.clear()
                self._arrays.clear()
            call = self._calls[key] = self._new_call(arguments)
        return call

    def _new_call(self, arguments: tuple[Any, ...]) -> _Call:
        distinct: list[int] = []  # Of arguments that tell the same about the sizes, the first is enough.
        for numbers in self._shapes.values():
            distinct += {arguments[n].shape: n for n in reversed(numbers)}.values()
        distinct.sort()
        shapes = [self._signature.parameters[n] for n in distinct]
        dims = [arguments[n].shape for n in distinct]
        values = symbolic.solve(shapes, dims, lambda n: self._signature.describe(distinct[n]))
        interface, program = self.variants.loaded(values)
        if (arrays := self._arrays.get(id(interface))) is None:  # Another thread may clear them at any time.
            arrays = self._arrays[id(interface)] = _Arrays(interface)
        return _Call(arrays, program, {symbol.name: value for symbol, value in values.items()})

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        return self._call(arguments).run(arguments)

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        if {type(arguments[number]) for number in self._numbers} - {np.ndarray}:
            return None
        return self._call(arguments).run_unchecked(arguments)


def loaded(variants: Variants) -> LoadedProgram:
    """If one variant serves all sizes it is built now, so that errors come early."""
    signature, donated, ladder = variants.outline
    if ladder.is_one_rung and not variants.built:
        variants.build_usual()
    fallbacks = (each for variant in variants.built.values() for each in variant.compiled.fallbacks or ())
    return LoadedProgram(signature, VaryingRunner(variants), donated, tuple(fallbacks))
