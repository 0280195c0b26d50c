"""The sizes that types leave open, written `?`.

Each one in the entry's parameters starts as a symbol of its own. Reading the program shows which are
equal and what their ranges are. Nodes never change, so the program is then read again with better shapes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count

from hlow.hlo import build, custom_calls, dtypes, sizes
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.hlo.sizes import MAX_SIZE, Size, Symbol
from hlow.hlo.symbolic import replace_in_shape
from hlow.readers.stablehlo import conditions
from hlow.readers.stablehlo.conditions import Condition, Truth

_OPEN = "?"


def open_size(bound: int | None = None) -> int:
    """What stands in a declared type for a `?`. No node keeps one."""
    return sizes.of(Symbol(_OPEN, 0, MAX_SIZE if bound is None else min(bound, MAX_SIZE)))


def is_open_size(size: int) -> bool:
    return isinstance(size, Size) and any(symbol.name == _OPEN for symbol in sizes.symbols_in([size]))


def is_open(shape: Shape) -> bool:
    return any(is_open_size(size) for leaf in leaves(shape) for size in leaf.dims)


def bound_of(declared: int) -> int | None:
    """Of a `?` that has one."""
    is_bounded = isinstance(declared, Size) and sizes.greatest(declared) < MAX_SIZE
    return sizes.greatest(declared) if is_bounded else None


def is_bounded(declared: Shape) -> bool:
    return any(bound_of(size) is not None for leaf in leaves(declared) for size in leaf.dims)


def may_be(given: Shape, declared: Shape) -> bool:
    """Whether the two are alike but for sizes that are not numbers."""
    if isinstance(given, TupleShape) and isinstance(declared, TupleShape):
        same_length = len(given.elements) == len(declared.elements)
        return same_length and all(map(may_be, given.elements, declared.elements))
    if not isinstance(given, ArrayShape) or not isinstance(declared, ArrayShape):
        return False
    return (given.dtype, given.rank) == (declared.dtype, declared.rank) and all(
        a == b or isinstance(a, Size) or isinstance(b, Size) for a, b in zip(given.dims, declared.dims)
    )


class ReadAgain(Exception):
    """The nodes so far have shapes that are out of date."""


class SizedByData(Exception):
    """A size is no formula in the parameters' sizes, so the program must be read at its bounds."""


class ParameterSizes:
    """What is known of the shapes of the entry's parameters."""

    def __init__(self, declared: Sequence[Shape], names: Sequence[str], at_bounds: bool) -> None:
        self._order: dict[str, int] = {}  # of the symbols that were made here, by name
        self._shapes = [self._fresh(shape, name, count(), at_bounds) for shape, name in zip(declared, names)]
        self.are_named = False  # by JAX, whose tracing then vouches that all shapes agree
        self._changes: dict[Symbol, int] = {}  # since this reading began
        self._checks: dict[Truth, str] = {}

    def _fresh(self, shape: Shape, name: str, axes: Iterator[int], at_bounds: bool) -> Shape:
        if isinstance(shape, TupleShape):
            return TupleShape(tuple(self._fresh(each, name, axes, at_bounds) for each in shape.elements))
        if not is_open(shape):
            return shape
        dims = []
        for size, axis in zip(shape.dims, axes):
            if isinstance(size, Size):
                bound = bound_of(size)
                size = bound if at_bounds and bound is not None else self._symbol(f"{name}_dim{axis}", bound)
            dims.append(size)
        return ArrayShape(shape.dtype, tuple(dims))

    def _symbol(self, name: str, high: int | None) -> int:
        name = self._unused(name)
        self._order[name] = len(self._order)
        return sizes.symbol(name, 0, high)

    def _unused(self, name: str) -> str:
        name = str(sizes.symbol(name))
        while name in self._order:
            name += "_"
        return name

    def start_reading(self) -> list[Shape]:
        """Gives the parameters' shapes."""
        self._shapes = [replace_in_shape(shape, self._current) for shape in self._shapes]
        self._changes, self._checks = {}, {}
        return self._shapes

    @property
    def have_changed(self) -> bool:
        return bool(self._changes)

    def checks(self) -> list[Node]:
        """For what shapes cannot express. The entry holds them all, so that loops stay free of effects."""
        return [custom_calls.check(_holds(truth), complaint) for truth, complaint in self._checks.items()]

    def assume(self, truth: Truth, complaint: str) -> None:
        """Makes the condition part of the shapes if it can be, and otherwise a check."""
        match truth:
            case Condition("and", parts):
                for part in parts:
                    self.assume(part, complaint)
                return
            case Condition("zero", (size,)):
                truth = conditions.equal(self._current(size), 0)
                is_settled = isinstance(truth, Condition) and self._eliminate(*truth.operands)
            case Condition("nonnegative", (size,)):
                truth = conditions.at_least(self._current(size), 0)
                is_settled = isinstance(truth, Condition) and self._narrow(*truth.operands)
            case _:
                is_settled = False
        require(truth, complaint)
        if isinstance(truth, Condition) and not is_settled:
            self._checks.setdefault(truth, complaint)

    def unify(self, a: int, b: int) -> None:
        if not self.are_named or not conditions.equal(a, b):
            self.assume(conditions.equal(a, b), f"the sizes {a} and {b} must be equal")

    def name(self, values: dict[str, int]) -> None:
        """Takes JAX's variables for the symbols. It finds `t` as `(n - 1) // 2`, so then `n` is `2*t + 1`."""
        self.are_named = True
        for name, value in values.items():
            dividend, divisor = _as_quotient(self._current(value))
            fresh = sizes.symbol(self._unused(name), 1)
            for symbol in [x for x in sizes.symbols_in([dividend]) if x.name in self._order]:
                if (solution := _solved(dividend - divisor * fresh, symbol)) is not None:
                    self._changes[symbol] = solution
                    break

    def _current(self, size: int) -> int:
        while changed := [x for x in sizes.symbols_in([size]) if x in self._changes]:
            size = sizes.substitute(size, {x: self._changes[x] for x in changed})
        return size

    def _eliminate(self, zero: int) -> bool:
        """Prefers to keep the symbols of earlier parameters. JAX's variables all stay."""
        zero //= math.gcd(*sizes.terms_of(zero).values())
        present = [x for x in sizes.symbols_in([zero]) if x.name in self._order]
        for symbol in sorted(present, key=lambda x: self._order[x.name], reverse=True):
            if (solution := _solved(zero, symbol)) is not None:
                self._changes[symbol] = solution
                if isinstance(is_in_range := conditions.at_least(solution, symbol.low), Condition):
                    self._narrow(*is_in_range.operands)
                return True
        return False

    def _narrow(self, nonnegative: int) -> bool:
        offset = sizes.terms_of(nonnegative).get((), 0)
        match list(sizes.terms_of(nonnegative - offset).items()):
            case [((Symbol(name, low, high) as symbol,), factor)]:
                low, high = (-(offset // factor), high) if factor > 0 else (low, offset // -factor)
                self._changes[symbol] = sizes.symbol(name, low, high)
                return True
        return False


def _solved(zero: int, symbol: Symbol) -> int | None:
    """The symbol's value, if it occurs in this size only as a term of its own."""
    factor = sizes.terms_of(zero).get((symbol,), 0)
    rest = zero - sizes.of(symbol) * factor
    return -rest * factor if abs(factor) == 1 and symbol not in sizes.symbols_in([rest]) else None


def _as_quotient(size: int) -> tuple[int, int]:
    for monomial, factor in sizes.terms_of(size).items():
        match monomial:
            case (sizes.Applied("//", dividend, int(divisor)) as atom,) if abs(factor) == 1:
                return factor * dividend + (size - factor * sizes.of(atom)) * divisor, divisor
    return size, 1


def _holds(truth: Truth) -> Node:
    direction, size = "GE", conditions.indicator(truth) - 1
    if isinstance(truth, Condition) and truth.kind in ("zero", "nonnegative"):
        direction, size = "EQ" if truth.kind == "zero" else "GE", truth.operands[0]
    return build.compare(direction, build.constant(size, dtypes.S64), build.constant(0, dtypes.S64))
