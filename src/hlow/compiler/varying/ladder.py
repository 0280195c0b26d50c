"""Which variant serves given sizes. That depends on nothing but the program, so neither do a result's bits.

Where loops stop at the real sizes, a bound costs only address space, so bounds are generous and variants few.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from hlow.hlo import ops, sizes, symbolic
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import VIEWS, axis_of_rows
from hlow.hlo.shapes import ceil_div, leaves
from hlow.hlo.sizes import MAX_SIZE, Size, Symbol

Ranges = tuple[tuple[int, int], ...]  # for each symbol, its least and greatest value in a variant

# The first bounds: of a size that leads a shape in which another varies, as a batch does, and of any other.
_FIRST_BATCH, _FIRST_LENGTH = 32, 512
# Later ones grow by the first of these factors under which the arrays alive at once stay within these bytes.
_GROWTHS = (16, 4)
_GENEROUS_BYTES = 3 << 29
_SMALLEST_TIGHT_BOUND = 8
_CLOSE_STEPS = 16  # up to a power of two, so that such a bound is within an eighth of its size
_FREE = VIEWS | {ops.GET_TUPLE_ELEMENT}
_WHOLE_ARRAY_OPS = (ops.SORT, ops.TOPK, ops.FFT, ops.CHOLESKY, ops.TRIANGULAR_SOLVE, ops.CUSTOM_CALL)


def _rung(value: int, first: int, growth: int) -> int:
    while first < value:
        first *= growth
    return first


class Ladder(NamedTuple):
    symbols: tuple[Symbol, ...]
    firsts: tuple[int, ...]
    peak_bytes: int  # a `Size`, and a rough one
    tight: tuple[Symbol, ...]  # Some work follows their bounds, which therefore only double.
    rows: tuple[Symbol, ...]  # of matmuls with fixed weights. With one row, another kernel is best.
    array_bytes: tuple[int, ...] = ()  # the `Size`s of all arrays, since even a view may have to be stored

    @staticmethod
    def of(module: Module, loops_follow: bool) -> Ladder:
        symbols, nodes = symbolic.argument_symbols(module), module.nodes
        given = [leaf.dims for node in module.entry.parameters for leaf in leaves(node.shape)]
        batches = sizes.symbols_in(dims[0] for dims in given if len(sizes.symbols_in(dims)) > 1)
        lengths = sizes.symbols_in(size for dims in given for size in dims[1:])
        firsts = [_FIRST_BATCH if x in batches and x not in lengths else _FIRST_LENGTH for x in symbols]
        peak_bytes = sum(_peak_bytes(each, dict(zip(symbols, firsts))) for each in module.computations)
        sets_sizes = any(node.op is ops.SET_DIMENSION_SIZE for node in nodes)
        array_bytes = _array_bytes(nodes)
        # A quotient is greatest where its divisor is least, so generous bounds would make it huge.
        tight = _tight(nodes) if loops_follow and not sets_sizes and not _divisors(array_bytes) else symbols
        factors = (node.operands for node in nodes if node.op is ops.DOT)
        rows = _symbols_of(left for left, right in factors if not _symbols_of([right]))

        def among(found: list[Symbol]) -> tuple[Symbol, ...]:
            return tuple(x for x in symbols if x in found)

        ladder = Ladder(tuple(symbols), (), peak_bytes, among(tight), among(rows), array_bytes)
        firsts = [min(first, symbol.high) for first, symbol in zip(firsts, symbols)]
        while not ladder._is_affordable(firsts) and max(firsts, default=0) > 4 * _SMALLEST_TIGHT_BOUND:
            firsts[firsts.index(max(firsts))] //= 4
        return ladder._replace(firsts=tuple(firsts))

    def _fits(self, nbytes: int, bounds: Sequence[int]) -> bool:
        return sizes.greatest(sizes.substitute(nbytes, dict(zip(self.symbols, bounds)))) <= _GENEROUS_BYTES

    def _is_affordable(self, bounds: Sequence[int]) -> bool:
        return all(self._fits(nbytes, bounds) for nbytes in (self.peak_bytes, *self.array_bytes))

    @property
    def is_one_rung(self) -> bool:
        """Whether the symbols' own bounds will do for every size."""
        highs = [symbol.high for symbol in self.symbols]
        return not self.tight and MAX_SIZE not in highs and self._is_affordable(highs)

    def _bounds(self, values: Mapping[Symbol, int]) -> list[int]:
        if self.is_one_rung:
            return [symbol.high for symbol in self.symbols]
        doubling = [min(_rung(values[x], _SMALLEST_TIGHT_BOUND, 2), x.high) for x in self.symbols]
        smallest = (_SMALLEST_TIGHT_BOUND,) * len(self.symbols)
        for firsts, growth in (*((self.firsts, growth) for growth in _GROWTHS), (smallest, _GROWTHS[-1])):
            bounds = [
                least if x in self.tight else min(_rung(values[x], first, growth), x.high)
                for x, first, least in zip(self.symbols, firsts, doubling)
            ]
            if self._is_affordable(bounds):
                return bounds
        doubled = [_rung(values[x], 1, 2) for x in self.symbols]
        if self.needs_strips(doubled):
            steps = (max(bound // _CLOSE_STEPS, 1) for bound in doubled)
            doubled = [ceil_div(values[x], step) * step for x, step in zip(self.symbols, steps)]
        return [min(bound, x.high) for x, bound in zip(self.symbols, doubled)]

    def needs_strips(self, bounds: Sequence[int]) -> bool:
        """Whether it has huge arrays that grow as a square, as long attention does.

        Only static loops can make those in strips, so the variant gets close bounds and masks instead.
        """
        has_a_square = any(len(set(term)) < len(term) for term in sizes.terms_of(self.peak_bytes))
        return has_a_square and not self._fits(self.peak_bytes, bounds)

    @property
    def small(self) -> dict[Symbol, int]:
        """The smallest sizes above 1."""
        return {x: min(max(x.low, 2), x.high) for x in self.symbols}

    @property
    def usual(self) -> Ranges:
        return self.ranges(self.small)

    def narrowed(self, module: Module, ranges: Ranges) -> Module:
        values = {x: sizes.symbol(x.name, low, high) for x, (low, high) in zip(self.symbols, ranges)}
        return symbolic.substituted(module, values)

    def ranges(self, values: Mapping[Symbol, int], fixed: Iterable[Symbol] = ()) -> Ranges:
        """The `fixed` symbols keep their values. So does one that is 0, which spares all others a test."""
        fixed = {*fixed, *(x for x in self.symbols if not values[x])}
        if all(values[x] == 1 for x in self.rows):
            fixed.update(self.rows)
        lows = {x: max(x.low, 1) for x in self.symbols}
        for x in set(_divisors(self.array_bytes)).intersection(self.symbols):
            lows[x] = max(x.low, _rung(values[x], 1, 2) // 2 + 1)
        return tuple(
            (values[x], values[x]) if x in fixed else (lows[x], bound)
            for x, bound in zip(self.symbols, self._bounds(values))
        )


def _peak_bytes(computation: Computation, typical: Mapping[Symbol, int]) -> int:
    """Of the arrays that vary and are alive at once, as if nothing but views were fused."""
    sources: dict[Node, Node] = {}
    for node in computation.nodes:
        sources[node] = sources[node.operands[0]] if node.op in _FREE else node
    last_use = {sources[x]: node for node in computation.nodes for x in node.operands}
    alive: Counter[int] = Counter()  # how many arrays of each size
    numbers = cache(lambda size: sizes.greatest(sizes.substitute(size, typical)))
    total, most, peak = 0, 0, Counter(alive)
    for node in computation.nodes:
        dying = {sources[x] for x in node.operands if last_use[sources[x]] is node}
        for x, change in ((node, 1), *((x, -1) for x in dying)):
            if sources[x] is x and x.op is not ops.TUPLE and x.operands:
                for nbytes in (leaf.nbytes for leaf in leaves(x.shape) if isinstance(leaf.nbytes, Size)):
                    alive[nbytes] += change
                    total += change * numbers(nbytes)
        if total > most:
            most, peak = total, Counter(alive)
    return sum(nbytes * count for nbytes, count in peak.items())


def _array_bytes(nodes: Iterable[Node]) -> tuple[int, ...]:
    """Of those that differ only by a factor, just the largest."""
    largest: dict[int, int] = {}
    for leaf in dict.fromkeys(leaf for node in nodes for leaf in leaves(node.shape)):
        if isinstance(leaf.nbytes, Size):
            factor = math.gcd(*leaf.nbytes.terms.values())
            largest[leaf.nbytes // factor] = max(largest.get(leaf.nbytes // factor, 0), factor)
    return tuple(size * factor for size, factor in largest.items())


def _divisors(formulas: Iterable[int]) -> list[Symbol]:
    """The symbols by which these divide."""
    atoms = (atom for size in formulas for term in sizes.terms_of(size) for atom in term)
    found = []
    for function, left, right in (atom for atom in atoms if isinstance(atom, sizes.Applied)):
        found += _divisors([left, right]) + (sizes.symbols_in([right]) if function == "//" else [])
    return found


def _symbols_of(nodes: Iterable[Node]) -> list[Symbol]:
    return symbolic.symbols_of([node.shape for node in nodes])


def _tight(nodes: Iterable[Node]) -> list[Symbol]:
    """A sort can stop after its real rows, but such ops otherwise work on their padding too."""
    padded: list[int] = []
    for node in (node for node in nodes if node.op in _WHOLE_ARRAY_OPS):
        for leaf in (leaf for x in node.operands for leaf in leaves(x.shape)):
            padded += [size for axis, size in enumerate(leaf.dims) if axis != axis_of_rows(node)]
    return sizes.symbols_in(padded)
