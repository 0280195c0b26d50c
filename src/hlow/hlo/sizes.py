"""Sizes that are known only at run time, as polynomials in named symbols.

A reader puts a `Size` wherever a static module has an int: in dimensions, and in attributes such as a slice's
limits. `passes.padding` takes them all out again, so no other pass meets one. Arithmetic gives a plain int
whenever it can. `==` asks whether two sizes are the same formula, and `<` answers only what the symbols'
ranges decide. All else that needs a number raises `NeedsFixedSize`, so nothing takes a bound for the size.
"""

from __future__ import annotations

import itertools
import keyword
import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from hlow.errors import HlowError

MAX_SIZE = 2**31 - 1  # of a symbol with no bound of its own


class NeedsFixedSize(HlowError):
    """Something cannot be done for every size at once. Compiling for each size is the way round it."""


class Symbol(NamedTuple):
    name: str
    low: int = 0
    high: int = MAX_SIZE  # inclusive
    place: int = 0  # among the sizes that a padded module is given


class Applied(NamedTuple):
    """What is no polynomial."""

    function: str  # a key of FUNCTIONS
    left: int
    right: int


Atom = Symbol | Applied
Monomial = tuple[Atom, ...]  # a product, in the order of `repr`

# To the type checker a size is an int, as it stands in for one in every shape and attribute.
if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


def _on_integers(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def checked(self: Size, other: Any) -> Any:
        if isinstance(other, Size | int):
            return method(self, other)
        if isinstance(other, numbers.Integral):
            return method(self, int(other))
        return self.refuse() if isinstance(other, numbers.Number) else NotImplemented

    return checked


class Size(_Number):
    __array_ufunc__ = None  # so that NumPy's integers leave arithmetic to this class
    terms: Mapping[Monomial, int]

    def __add__(self, other: int) -> int:
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return polynomial(terms)

    def __mul__(self, other: int) -> int:
        terms: dict[Monomial, int] = {}
        for ours, a in self.terms.items():
            for theirs, b in terms_of(other).items():
                monomial = tuple(sorted(ours + theirs, key=repr)) if ours and theirs else ours + theirs
                terms[monomial] = terms.get(monomial, 0) + a * b
        return polynomial(terms)

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    @cached_property
    def ordered_terms(self) -> list[tuple[Monomial, int]]:
        """Those of highest degree first."""
        return sorted(self.terms.items(), key=lambda term: (-len(term[0]), repr(term[0])))

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        def product(monomial: Monomial, factor: int) -> str:
            names = "*".join(map(_text, monomial))
            return {1: names, -1: f"-{names}"}.get(factor, f"{factor}*{names}") if names else str(factor)

        return "+".join(itertools.starmap(product, self.ordered_terms)).replace("+-", "-")

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise NeedsFixedSize(f"the size {self} is needed as a number")

    if not TYPE_CHECKING:
        __radd__ = __add__ = _on_integers(__add__)
        __rmul__ = __mul__ = _on_integers(__mul__)
        __sub__ = _on_integers(lambda a, b: a + -b)
        __rsub__ = _on_integers(lambda a, b: -a + b)
        __floordiv__ = _on_integers(lambda a, b: floor_divide(a, b))
        __rfloordiv__ = _on_integers(lambda a, b: floor_divide(b, a))
        __mod__ = _on_integers(lambda a, b: a - a // b * b)
        __rmod__ = _on_integers(lambda a, b: b - b // a * a)
        __ge__ = _on_integers(lambda a, b: _is_at_least(a, b))
        __le__ = _on_integers(lambda a, b: _is_at_least(b, a))
        __gt__ = _on_integers(lambda a, b: not _is_at_least(b, a))
        __lt__ = _on_integers(lambda a, b: not _is_at_least(a, b))
        __index__ = __int__ = __float__ = __array__ = __pow__ = __rpow__ = refuse
        __truediv__ = __rtruediv__ = _on_integers(refuse)


def _text(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.name
    function, *operands = atom
    if function != "//":
        return f"{function}({operands[0]},{operands[1]})"
    left, right = (x if re.fullmatch(r"\w+", x) else f"({x})" for x in map(str, operands))
    return f"({left}//{right})"


def terms_of(size: int) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


def polynomial(terms: Mapping[Monomial, int]) -> int:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    size = Size()
    size.terms = terms
    return size


def of(atom: Atom) -> int:
    return polynomial({(atom,): 1})


def symbol(name: str, low: int = 0, high: int | None = None) -> int:
    """A size from `low` to `high`. One module's symbols need distinct names, which are made identifiers."""
    name = re.sub(r"\W|^(?=\d|$)", "_", name, flags=re.ASCII)
    name += "_" * (keyword.iskeyword(name) or name in FUNCTIONS)
    low, high = max(low, 0), MAX_SIZE if high is None else min(high, MAX_SIZE)
    if low > high:
        raise HlowError(f"the size {name} cannot be at least {low} and at most {high}")
    return low if low == high else of(Symbol(name, low, high))


def as_symbol(size: int) -> Symbol | None:
    """The symbol, if the size is just one."""
    (monomial, factor), *others = terms_of(size).items()
    is_one = not others and factor == len(monomial) == 1
    return monomial[0] if is_one and isinstance(monomial[0], Symbol) else None


def symbols_in(sizes: Iterable[int]) -> list[Symbol]:
    found: dict[Symbol, None] = {}
    for atom in (atom for size in sizes for monomial in terms_of(size) for atom in monomial):
        found |= dict.fromkeys([atom] if isinstance(atom, Symbol) else symbols_in(atom[1:]))
    return list(found)


def floor_divide(dividend: int, divisor: int) -> int:
    if not isinstance(dividend, Size) and not isinstance(divisor, Size):
        return dividend // divisor if divisor else 0  # A size may be 0, and then so is all that it divides.
    if dividend == divisor or dividend == 0:
        return int(dividend != 0)
    if greatest(divisor) < 0:
        return floor_divide(-dividend, -divisor)
    whole, rest = _divide_evenly(dividend, divisor)
    if not isinstance(divisor, Size):  # One spelling for one size, as `==` compares spellings.
        carried = polynomial({monomial: factor // divisor for monomial, factor in terms_of(rest).items()})
        whole, rest = whole + carried, rest - carried * divisor
        for monomial, factor in terms_of(rest).items():
            match monomial:  # (a//b + c)//d is (a + c*b)//(b*d), which keeps repeated halving short.
                case (Applied("//", inner, int(first)) as atom,) if factor == 1 and first > 0:
                    return whole + floor_divide(inner + (rest - of(atom)) * first, first * divisor)
    if not isinstance(divisor, Size) and least(rest) // divisor == greatest(rest) // divisor:
        return whole + least(rest) // divisor
    if rest == 0:
        return whole
    common = math.gcd(*terms_of(rest).values(), *terms_of(divisor).values())
    return whole + of(Applied("//", _divide_evenly(rest, common)[0], _divide_evenly(divisor, common)[0]))


def _divide_evenly(dividend: int, divisor: int) -> tuple[int, int]:
    """(a, b) with dividend = a * divisor + b, by long division. It stops where a term does not divide."""
    head, scale = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), repr(term[0])))
    whole, rest, left = 0, 0, dividend
    while left != 0:
        monomial, factor = max(terms_of(left).items(), key=lambda term: (len(term[0]), repr(term[0])))
        others = list(monomial)
        for atom in head:
            if atom in others:
                others.remove(atom)
        if len(others) + len(head) == len(monomial) and factor % scale == 0:
            part = polynomial({tuple(others): factor // scale})
            whole, left = whole + part, left - part * divisor
        else:
            part = polynomial({monomial: factor})
            rest, left = rest + part, left - part
    return whole, rest


def maximum(a: int, b: int) -> int:
    if least(a - b) >= 0 or greatest(a - b) <= 0:
        return a if least(a - b) >= 0 else b
    return of(Applied("max", *sorted((a, b), key=repr)))


def minimum(a: int, b: int) -> int:
    if least(a - b) >= 0 or greatest(a - b) <= 0:
        return b if least(a - b) >= 0 else a
    return of(Applied("min", *sorted((a, b), key=repr)))


FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": floor_divide, "max": maximum, "min": minimum}


def fold(size: int, value_of: Callable[[Symbol], Any], functions: Mapping[str, Any] = FUNCTIONS) -> Any:
    """Works a size out in any kind of number that adds to and multiplies by ints."""

    def atom_value(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return value_of(atom)
        return functions[atom.function](*(fold(x, value_of, functions) for x in atom[1:]))

    if not isinstance(size, Size):
        return size
    total = None
    for monomial, factor in size.ordered_terms:
        parts = [*map(atom_value, monomial), *[factor] * (factor != 1 or not monomial)]
        product = math.prod(parts[1:], start=parts[0])
        total = product if total is None else total + product
    return total


def substitute(size: int, values: Mapping[Symbol, int]) -> int:
    """The values may be sizes too."""
    return fold(size, lambda x: values[x] if x in values else of(x)) if isinstance(size, Size) else size


def replace_in(value: Any, replace: Callable[[int], Any]) -> Any:
    """An attribute's value, or a tuple of dimensions, with each size replaced."""
    if isinstance(value, Size):
        return replace(value)
    if not isinstance(value, tuple):
        return value
    members = [replace_in(member, replace) for member in value]
    if all(map(operator.is_, members, value)):
        return value
    return type(value)(*members) if hasattr(value, "_fields") else tuple(members)


# What the ranges decide


def least(size: int) -> int:
    """A number that the size is never below."""
    return _least(size) if isinstance(size, Size) else size


def greatest(size: int) -> int:
    return -_least(-size) if isinstance(size, Size) else size


def may_be_ordered(*chain: int) -> bool:
    """a <= b <= ..., unless the ranges rule that out. A reader vouches for the rest."""
    return all(greatest(b - a) >= 0 for a, b in itertools.pairwise(chain))


def _is_at_least(a: int, b: int) -> bool:
    if least(a - b) < 0 <= greatest(a - b):
        raise NeedsFixedSize(f"it matters whether {a} is at least {b}")
    return least(a - b) >= 0


def _range(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    (a, b), (c, d) = ((least(x), greatest(x)) for x in atom[1:])
    if atom.function == "//":
        corners = [x // y for x in (a, b) for y in (max(c, 1), max(d, 1))] + [0] * (c < 1)
        return min(corners), max(corners)
    choose = max if atom.function == "max" else min
    return choose(a, c), choose(b, d)


@lru_cache(maxsize=4096)
def _least(size: Size) -> int:
    # Counted from their lowest values, no atoms are negative, and those of `a*b - b` do not hide its sign.
    atoms = list(dict.fromkeys(atom for monomial in size.terms for atom in monomial))
    ranges = {atom: _range(atom) for atom in atoms}
    shifted = sum(math.prod((of(x) + ranges[x][0] for x in m), start=k) for m, k in size.terms.items())
    found = sum(
        factor * math.prod(ranges[atom][1] - ranges[atom][0] for atom in monomial)
        for monomial, factor in terms_of(shifted).items()
        if factor < 0 or not monomial
    )
    # An atom's range forgets how it depends on the symbols, as in `n - n//2`, so try one of them spelt out.
    for atom in atoms:
        if isinstance(atom, Applied) and [m for m in size.terms if atom in m] == [(atom,)]:
            spelt = _least_with(atom, size.terms[(atom,)], size)
            if spelt is not None:
                return max(found, spelt)
    return found


def _least_with(atom: Applied, factor: int, size: Size) -> int | None:
    function, a, b = atom
    rest = size - of(atom) * factor
    if function == "//":
        if isinstance(b, Size):
            return None
        return -(-least(rest * b + (a - (b - 1) * (factor > 0)) * factor) // b)
    is_either = (function == "min") == (factor > 0)  # Otherwise both bound it.
    return (min if is_either else max)(least(rest + x * factor) for x in (a, b))
