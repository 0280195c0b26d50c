"""Index arithmetic: sums of integer multiples of atoms, with known bounds.

An atom is a loop variable, a floor division, or something that the code generator defines. There is no
remainder: x % c is x - c * (x // c), so taking an index apart and putting it together again cancels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hlow.hlo.shapes import row_major_strides
from hlow.hlo.sizes import Size, greatest, least, minimum


class Atom:
    low: int
    high: int  # inclusive
    variables: frozenset[Var] = frozenset()


class Var(Atom):
    def __init__(self, extent: int, name: str = "_", limit: int | None = None) -> None:
        """With a `Size` as its limit, it stops there at run time, and `extent` is the bound."""
        self.extent, self.name = extent, name
        self.is_limited = isinstance(limit, Size)
        self.limit = limit if limit is not None and self.is_limited else extent
        self.low, self.high = 0, extent - 1
        self.variables = frozenset({self})
        self.index = Index({self: 1})

    def __repr__(self) -> str:
        return self.name


@dataclass
class Quotient(Atom):
    dividend: Index
    divisor: int

    def __post_init__(self) -> None:
        self.low, self.high = self.dividend.low // self.divisor, self.dividend.high // self.divisor
        self.variables = self.dividend.variables
        self._hash = hash((self.dividend, self.divisor))

    def __hash__(self) -> int:
        return self._hash


@dataclass(unsafe_hash=True)
class SizeValue(Atom):
    size: int  # a `Size`

    def __post_init__(self) -> None:
        self.low, self.high = least(self.size), greatest(self.size)

    def __repr__(self) -> str:
        return f"({self.size})"


@dataclass(unsafe_hash=True)
class Scaled(Atom):
    """A stride that is known only at run time."""

    atom: Atom
    size: int  # a `Size`

    def __post_init__(self) -> None:
        ends = [
            x * y for x in (self.atom.low, self.atom.high) for y in (least(self.size), greatest(self.size))
        ]
        self.low, self.high, self.variables = min(ends), max(ends), self.atom.variables


class Index:
    __slots__ = ("terms", "offset", "low", "high", "_hash", "_variables")

    def __init__(self, terms: dict[Atom, int], offset: int = 0, known: tuple[int, int] | None = None) -> None:
        """`known` has bounds that hold, though the terms may not show them."""
        self.terms, self.offset = terms, offset
        low = high = offset
        for atom, factor in terms.items():
            if factor > 0:
                low += factor * atom.low
                high += factor * atom.high
            else:
                low += factor * atom.high
                high += factor * atom.low
        if known:
            low = known[0] if known[0] > low else low
            high = known[1] if known[1] < high else high
        self.low, self.high, self._hash = low, high, 0
        self._variables: frozenset[Var] | None = None

    def __repr__(self) -> str:
        return self.text(str)

    def text(self, name_of: Callable[[Atom], str]) -> str:
        terms = []
        for atom, factor in self.terms.items():
            if isinstance(atom, Quotient):
                name = f"(({atom.dividend.text(name_of)}) // {atom.divisor})"
            elif isinstance(atom, Scaled):
                name = f"({atom.size})*{of(atom.atom).text(name_of)}"
            else:
                name = name_of(atom)
            terms.append({1: "", -1: "-"}.get(factor, f"{factor}*") + name)
        if self.offset or not terms:
            terms.append(str(self.offset))
        return " + ".join(terms).replace("+ -", "- ")

    def __eq__(self, other: object) -> bool:
        return type(other) is Index and self.offset == other.offset and self.terms == other.terms

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((frozenset(self.terms.items()), self.offset))
        return self._hash

    def within(self, low: int, high: int) -> Index:
        """The same index, where it is known to stay within these bounds."""
        if low <= self.low and self.high <= high:
            return self
        return Index(self.terms, self.offset, (max(self.low, low), min(self.high, high)))

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*[atom.variables for atom in self.terms])
        return self._variables

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, int):
            return combine((self, other), (1, 1))
        return (
            Index(self.terms, self.offset + other, (self.low + other, self.high + other)) if other else self
        )

    def __sub__(self, other: Index | int) -> Index:
        return self + -other if isinstance(other, int) else combine((self, other), (1, -1))

    def __rsub__(self, other: int) -> Index:
        return combine((self,), (-1,), other)

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else combine((self,), (factor,))

    def _divide_evenly(self, divisor: int) -> tuple[Index, Index]:
        """(a, b) with self = a * divisor + b, where a takes every term that it can."""
        even = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if atom not in even}
        return Index(even, self.offset // divisor), Index(rest, self.offset % divisor)

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        low, high = self.low // divisor, self.high // divisor
        if low == high:
            return constant(low)
        whole, rest = self._divide_evenly(divisor)
        return (whole + _quotient(rest, divisor)).within(low, high)

    def __mod__(self, divisor: int) -> Index:
        return (self - self // divisor * divisor).within(0, divisor - 1)

    def stride(self, variable: Var) -> int | None:
        """How far one step of the variable moves the index, or None if that varies."""
        for atom in self.terms:
            if atom is not variable and variable in atom.variables:
                return None
        return self.terms.get(variable, 0)

    def map_atoms(self, replace: Callable[[Atom], Index]) -> Index:
        """Replaces every atom but those that hold others, which are worked out again."""
        if not self.terms:
            return constant(self.offset)
        mapped = [
            _worked_out_again(atom, replace) if type(atom) in _COMPOUND else replace(atom)
            for atom in self.terms
        ]
        if len(mapped) == 1 and 1 in self.terms.values():
            return mapped[0] + self.offset
        return combine(mapped, self.terms.values(), self.offset)

    def times(self, size: int) -> Index:
        """By an int or a `Size`."""
        if not isinstance(size, Size):
            return self * size
        terms: dict[Atom, int] = {Scaled(atom, size): factor for atom, factor in self.terms.items()}
        return Index(terms | ({SizeValue(size): self.offset} if self.offset else {}))

    def substitute(self, values: Mapping[Atom, Index]) -> Index:
        return self.map_atoms(lambda atom: values.get(atom) or of(atom))


_COMPOUND = (Quotient, Scaled)


def _worked_out_again(atom: Atom, replace: Callable[[Atom], Index]) -> Index:
    if isinstance(atom, Quotient):
        return atom.dividend.map_atoms(replace) // atom.divisor
    return (
        _worked_out_again(atom.atom, replace).times(atom.size) if isinstance(atom, Scaled) else replace(atom)
    )


def _quotient(dividend: Index, divisor: int) -> Index:
    if dividend.low // divisor == dividend.high // divisor:
        return constant(dividend.low // divisor)
    common_factors = {math.gcd(factor, divisor) for factor in dividend.terms.values()} - {1}
    for common in sorted(common_factors, reverse=True):
        coarse, fine = dividend._divide_evenly(common)
        if fine.low // common == fine.high // common:
            return (coarse + fine.low // common) // (divisor // common)
    if len(dividend.terms) == 1:
        ((atom, factor),) = dividend.terms.items()
        if isinstance(atom, Quotient) and factor == 1:
            return (atom.dividend + dividend.offset * atom.divisor) // (atom.divisor * divisor)
    return of(Quotient(dividend, divisor))


def constant(value: int) -> Index:
    return Index({}, value)


ZERO = constant(0)


def of(atom: Atom) -> Index:
    return atom.index if type(atom) is Var else Index({atom: 1})


def combine(indices: Iterable[Index], factors: Iterable[int], offset: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    low = high = offset
    for index, factor in zip(indices, factors):
        offset += index.offset * factor
        if factor > 0:
            low += factor * index.low
            high += factor * index.high
        else:
            low += factor * index.high
            high += factor * index.low
        for atom, inner in index.terms.items():
            if atom in terms:
                terms[atom] += inner * factor
                if not terms[atom]:
                    del terms[atom]
            elif factor and inner:
                terms[atom] = inner * factor
    return Index(terms, offset, (low, high))


def ravel(indices: Iterable[Index], sizes: Iterable[int]) -> Index:
    """A point's row-major position."""
    return combine(indices, row_major_strides(tuple(sizes)))


def ravel_real(indices: Sequence[Index], sizes: Sequence[int]) -> Index:
    """The same, where some sizes are `Size`s."""
    return combine((x.times(math.prod(sizes[d + 1 :])) for d, x in enumerate(indices)), itertools.repeat(1))


def unravel(position: Index, sizes: Sequence[int]) -> list[Index]:
    """The inverse. Only the first index can be out of range. Dense addresses cancel the divisions."""
    whole = [position // stride for stride in row_major_strides(tuple(sizes))]
    inner = zip(whole, whole[1:], sizes[1:])
    return whole[:1] + [(quotient - outer * size).within(0, size - 1) for outer, quotient, size in inner]


def volume(variables: Iterable[Var]) -> int:
    return math.prod([variable.extent for variable in variables])


def reach(index: Index) -> int:
    """A `Size` that the index stays below, as its loops stop at their limits."""

    def last(atom: Atom, factor: int) -> int:
        if isinstance(atom, SizeValue):
            return atom.size
        if isinstance(atom, Scaled):
            return last(atom.atom, factor) * atom.size
        if factor < 0:
            return atom.low
        if isinstance(atom, Quotient):
            return (reach(atom.dividend) - 1) // atom.divisor
        return atom.limit - 1 if isinstance(atom, Var) else atom.high

    total = sum(factor * last(atom, factor) for atom, factor in index.terms.items()) + index.offset
    return minimum(total, index.high) + 1


def simplest_test(index: Index) -> Index:
    """An index with fewer terms, if possible, that is negative exactly when this one is."""
    if len(index.terms) > 1:
        coarse = index // max(map(abs, index.terms.values()))
        if coarse.terms.keys() < index.terms.keys():
            return simplest_test(coarse)
    return index
