"""A run of ops that hlow compiles: once for all its sizes, or for each set of them if an op needs that."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import fx

from hlow.compiler.entry import compile
from hlow.compiler.executable import program_of
from hlow.compiler.varying.variants import Recompilations
from hlow.compiler.working import compiling
from hlow.errors import HlowError
from hlow.frameworks.torch.layouts import Layout, array_maker, is_row_major
from hlow.frameworks.torch.sources import SymbolSource, roles, symbol_sources
from hlow.hlo import dtypes, ops, sizes
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.symbolic import symbols_of
from hlow.readers.aten.arrays import permute
from hlow.readers.aten.numbers import type_of
from hlow.readers.aten.precision import Precision
from hlow.readers.aten.symbols import Symbols, dimensions
from hlow.readers.aten.translate import Translation, is_number
from hlow.readers.aten.types import Array, to_tensor

KEPT_VERSIONS = 32


def _work(nodes: Sequence[Node], known: Mapping[sizes.Symbol, int]) -> float:
    """Roughly, the elements that it takes to compute these nodes."""
    needed = [node for node in post_order(nodes) if node.operands and not node.is_tuple]
    if any(node.op in (ops.DOT, ops.CONVOLUTION, ops.WHILE, ops.CONDITIONAL) for node in post_order(nodes)):
        return math.inf
    read = (x for node in needed if node.op in (ops.REDUCE, ops.REDUCE_WINDOW) for x in node.operands)
    return sizes.substitute(sum(node.array.size for node in (*needed, *read)), known)


class _ForSizes(NamedTuple):
    """What a call needs that depends only on its symbols' values."""

    arguments: list[Array]  # a pred[n,0] for each size that no tensor tells
    layouts: dict[int, Layout]  # of the results that are not row-major


class _Version:
    """A segment as one program. `given` replaces symbols by others, or with `fixed` all by numbers."""

    def __init__(
        self, segment: Segment, values: Sequence[Any], given: Mapping[sympy.Symbol, Any], fixed: bool
    ) -> None:
        self._segment = segment
        nodes = [*segment.inputs, *segment.nodes]
        examples = {node: node.meta.get("val") for node in nodes}
        if fixed:
            examples |= {node: value for node, value in zip(segment.inputs, values) if is_number(node)}
        symbols = Symbols(nodes, given)
        symbols.leave_to_caller(dimensions(nodes))
        translation = Translation(examples, symbols)
        self._arguments: list[tuple[int, Callable[[Any], Array]]] = []
        self._receive(translation, symbols, examples, values, fixed)
        for node in segment.nodes:
            translation.add(node)

        outputs = [examples[node] for node in segment.outputs]
        tensors = {n: x for n, x in enumerate(outputs) if isinstance(x, torch.Tensor)}
        orders = {n: symbols.order(x) for n, x in tensors.items()}
        results = [translation.array(node) for node in segment.outputs]
        results = [permute(x, order) if (order := orders.get(n)) else x for n, x in enumerate(results)]
        self._numbers = [n for n in range(len(outputs)) if n not in tensors]
        self._strided = {
            n: (x, orders[n] is not None) for n, x in tensors.items() if not is_row_major(symbols, x)
        }
        self._assumed, self._meanings = symbols.assumed, symbols.meanings
        self._for_sizes = functools.lru_cache(KEPT_VERSIONS)(self._checked_sizes)
        self._takes_seed = translation.takes_seed

        self._updates = {
            result: place
            for result, place in segment.updates.items()
            if symbols.shape(outputs[result]) == symbols.shape(old := examples[segment.inputs[place]])
            and orders[result] == symbols.order(old)
            and not symbols_of([symbols.shape(old)])  # Such an argument has no room for a padded result.
        }
        self._translated = self._modules(translation, results, segment.symbol_values(values))

    def _modules(
        self, translation: Translation, results: Sequence[Term], known: Sequence[int]
    ) -> list[Module]:
        """A check that fails must find the inputs as they were. So either the checks run first, on their own,
        or the new values go elsewhere and torch copies them back: whichever is less work.
        """
        if self._updates and translation.checks:
            copied = sum(results[result].node.array.size for result in self._updates)
            if _work(translation.checks, self._by_symbol(known)) < copied:
                return [translation.module([]), translation.module(results, checked=False)]
            self._updates = {}
        return [translation.module(results)]

    def _receive(
        self,
        translation: Translation,
        symbols: Symbols,
        examples: Mapping[fx.Node, Any],
        values: Sequence[Any],
        fixed: bool,
    ) -> None:
        told: set[int] = set()
        for place, node in enumerate(self._segment.inputs):
            example = examples[node]
            if isinstance(example, torch.Tensor):
                order = symbols.order(example)
                translation.receive(node, order)
                told.update(symbols.shape(example).dims)
                is_constant = not dimensions([node]) and place not in self._segment.updates.values()
                is_weight = is_constant and type(values[place]) is torch.nn.Parameter
                self._arguments.append((place, array_maker(order, is_weight)))
            elif not fixed and symbols.size_or_none(example) is None and not isinstance(example, float):
                translation.receive(node)
                self._arguments.append((place, partial(np.asarray, dtype=type_of(example).numpy)))
        self._untold = [symbol for symbol in symbols.meanings if sizes.of(symbol) not in told]
        for symbol in self._untold:
            translation.parameter(ArrayShape(dtypes.PRED, (sizes.of(symbol), 0)), symbol.name)

    def compiled(self) -> _Version:
        """A step of its own, since only a failure to translate is a reason to try fixed sizes."""
        options, (*checks, main) = self._segment.options, self._translated
        del self._translated
        self._checks = [program_of(compile(module, **options)) for module in checks]
        updated = set(self._updates.values())
        places = [place for place, _ in self._arguments]
        donated = [places.index(place) for place in sorted(updated)]
        self._program = program_of(compile(main, donate=donated, **options))
        return self

    def _by_symbol(self, known: Sequence[int]) -> dict[sizes.Symbol, int]:
        theirs = dict(zip(self._segment.sources, known))
        return {symbol: int(formula.xreplace(theirs)) for symbol, formula in self._meanings.items()}

    def admits(self, known: Sequence[int]) -> bool:
        """An integer may be too large for a size, and still set one, as in `n // 2**32`."""
        if max(known, default=0) <= sizes.MAX_SIZE:
            return True
        return all(value <= sizes.MAX_SIZE for value in self._by_symbol(known).values())

    def _checked_sizes(self, known: Sequence[int]) -> _ForSizes:
        now = self._by_symbol(known)
        for size in self._assumed:
            if sizes.substitute(size, now) < 0:
                raise HlowError(f"the tensors' sizes do not fit each other: {size} is negative")
        layouts = {}
        if self._strided:
            symbols = Symbols((), dict(zip(self._segment.sources, known)))
            for number, (x, is_dense) in self._strided.items():
                layouts[number] = Layout(
                    symbols.shape(x).dims, tuple(map(symbols.size, x.stride())), is_dense
                )
        return _ForSizes([np.empty((now[symbol], 0), np.bool_) for symbol in self._untold], layouts)

    def run(self, values: Sequence[Any], known: tuple[int, ...]) -> list[Any]:
        size_arguments, layouts = self._for_sizes(known)
        arrays = [make(values[place]) for place, make in self._arguments] + size_arguments
        if self._takes_seed:
            arrays.append(torch.empty((), dtype=torch.int64, device="cpu").random_().numpy().view(np.uint64))
        for checks in self._checks:
            checks.run_unshared(tuple(arrays))
        # An updated input may overlap another, so the rule of donation must look at each call.
        run = self._program.run_checked if self._updates else self._program.run_unshared
        results: list[Any] = [to_tensor(np.asarray(array)) for array in run(tuple(arrays))]
        for number, layout in layouts.items():
            results[number] = layout.given_to(results[number])
        if self._updates:
            self._settle(results, values)
        for number in self._numbers:
            results[number] = results[number].item()
        return results

    def _settle(self, results: list[torch.Tensor], values: Sequence[Any]) -> None:
        """A result that took its own input's memory becomes that input. One that took another's moves out."""
        owners = {values[place].data_ptr(): result for result, place in self._updates.items()}
        for number, tensor in enumerate(results):
            if tensor.numel() and (owner := owners.get(tensor.data_ptr())) is not None:
                results[number] = values[self._updates[number]] if owner == number else tensor.clone()


class Segment:
    def __init__(
        self, inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node], options: Mapping[str, Any]
    ) -> None:
        self.inputs, self.nodes, self.outputs, self.options = inputs, nodes, outputs, options
        self.sources: dict[sympy.Symbol, SymbolSource] = symbol_sources(inputs)
        self.updates: dict[int, int] = {}  # result -> the input that it may overwrite
        self._readers = [(inputs.index(source.node), source.read) for source in self.sources.values()]
        self._numbers = [place for place, node in enumerate(inputs) if is_number(node)]
        # Symbols of one role are compiled as one, until a call tells them apart.
        self._roles = roles(inputs)
        # With the place of each symbol's stand-in. torch does not trace again when the precision changes.
        self._general: dict[Precision, tuple[_Version, list[int]]] = {}
        self._obstacle = ""  # to one program for all sizes
        # For each of the last sets of sizes, a list that holds its version once that is compiled.
        self._fixed = functools.lru_cache(KEPT_VERSIONS)(lambda *key: [])
        self._recompilations = Recompilations()

    def symbol_values(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple([read(values[place]) for place, read in self._readers])

    def run(self, *values: Any) -> list[Any]:
        known = self.symbol_values(values)
        version = self._for_all_sizes(values, known)
        if version is None:
            version = self._for_these_sizes(values, known, self._obstacle)
        elif not version.admits(known):
            version = self._for_these_sizes(
                values, known, f"an integer above {sizes.MAX_SIZE} that sets a size"
            )
        return version.run(values, known)

    def _for_all_sizes(self, values: Sequence[Any], known: tuple[int, ...]) -> _Version | None:
        precision = Precision.current()
        if general := self._general.get(precision):
            version, stand_ins = general
            if tuple(map(known.__getitem__, stand_ins)) == known:
                return version
        if self._obstacle:
            return None
        symbols = list(self.sources)
        self._roles = {x: (self._roles.get(x, x), value) for x, value in zip(symbols, known)}
        firsts: dict[Hashable, int] = {}
        stand_ins = [firsts.setdefault(self._roles[x], place) for place, x in enumerate(symbols)]
        merged = {symbol: symbols[place] for symbol, place in zip(symbols, stand_ins)}
        with compiling():
            try:
                version = _Version(self, values, merged, fixed=False)
            except HlowError as error:  # One that is not about sizes comes again with fixed ones.
                self._obstacle = str(error)
                return None
            self._general[precision] = version.compiled(), stand_ins
        return version

    def _for_these_sizes(self, values: Sequence[Any], known: Sequence[int], cause: str) -> _Version:
        numbers = [repr(values[place]) for place in self._numbers]  # `==` would take -0.0 for 0.0.
        kept: list[_Version] = self._fixed(Precision.current(), *known, *numbers)
        if not kept:
            with compiling():
                kept.append(_Version(self, values, dict(zip(self.sources, known)), fixed=True).compiled())
            self._recompilations.note("a graph of torch's", f"of {cause}")
        return kept[0]
