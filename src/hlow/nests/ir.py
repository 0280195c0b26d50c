"""Loop nests of scalar expressions: what a fusion computes, before any choice of order or vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Attrs, Computation, Node, Op
from hlow.hlo.shapes import ArrayShape, row_major_strides
from hlow.hlo.sizes import Size, least, terms_of
from hlow.nests.index import Atom, Index, Quotient, Scaled, SizeValue, Var, combine, of, reach, volume
from hlow.target.matrix_units import MatrixUnit

Indices = tuple[Index, ...]
# Tests hold when none of their indices is negative.
Tests = tuple[Index, ...]


class Array:
    """Memory that a nest reads or writes. A schedule may keep just one tile of it, with other strides."""

    def __init__(
        self,
        name: str,
        shape: ArrayShape,
        origin: Node | None = None,
        strides: tuple[int, ...] | None = None,
        is_updated: bool = False,
        memory: Array | None = None,
    ) -> None:
        self.name, self.shape, self.origin = name, shape, origin
        self.strides = row_major_strides(shape.dims) if strides is None else strides
        self.is_updated = is_updated  # read and written by one nest, so its loads stay where they are
        self.memory = memory or self  # another array, if this is only a view of that as wider elements

    def __repr__(self) -> str:
        return self.name

    def address(self, indices: Indices) -> Index:
        return combine(indices, self.strides)

    @property
    def live_elements(self) -> int | None:
        """A `Size`, if it is a caller's array, whose memory ends with its real elements."""
        return self.origin.attrs.get("live_elements") if self.origin else None

    def end_tests(self, indices: Indices) -> Tests:
        """That the element lies before such an end, unless the limits of the loops see to it."""
        if not isinstance(self.live_elements, Size):
            return ()
        row = math.gcd(*terms_of(self.live_elements).values())  # One test then serves a vector along a row.
        rows, place = self.live_elements // row, self.address(indices) // row
        return () if least(rows - reach(place)) >= 0 else (of(SizeValue(rows)) - 1 - place,)


class Expr:
    dtype: DType
    args: tuple[Expr, ...] = ()
    indices: Indices = ()
    tests: Tests = ()
    origin: Node | None = None


class Constant(Expr):
    def __init__(self, value: Any, dtype: DType) -> None:
        self.value, self.dtype = value, dtype


class Position(Expr):
    """The value of an index, as s32 or s64."""

    def __init__(self, index: Index, dtype: DType) -> None:
        self.indices, self.dtype = (index,), dtype


class Load(Expr):
    """Guards itself: where an index is out of bounds it touches nothing, and its value is arbitrary."""

    def __init__(self, array: Array, indices: Indices, tests: Tests | None = None) -> None:
        """`tests` stand in for those of the bounds."""
        self.array, self.indices, self.dtype, self.origin = array, indices, array.shape.dtype, array.origin
        if tests is None:
            tests = ()
            for index, size in zip(indices, array.shape.dims):
                if index.low < 0 or index.high >= size:
                    tests += open_tests(inside(index, size))
            tests += array.end_tests(indices)
        self.tests = tests


class Apply(Expr):
    def __init__(self, op: Op, attrs: Attrs, dtype: DType, args: Sequence[Expr], cost: int = 1) -> None:
        self.op, self.attrs, self.dtype, self.args, self.cost = op, attrs, dtype, tuple(args), cost


class Choose(Expr):
    def __init__(self, tests: Tests, if_so: Expr, otherwise: Expr) -> None:
        self.tests, self.args, self.dtype = tests, (if_so, otherwise), if_so.dtype


class Packed(Expr):
    """A word of a matrix unit: values side by side, each widened to `part`. The first lies lowest."""

    def __init__(self, values: Sequence[Expr], part: DType) -> None:
        self.args, self.part, self.dtype = tuple(values), part, dtypes.signed(part.bits * len(values))


class WidenedPair(Expr):
    """The two bytes of a 16-bit value, each widened to half a word of 32 bits."""

    def __init__(self, pair: Expr, byte: DType) -> None:
        self.args, self.byte, self.dtype = (pair,), byte, dtypes.S32


class Product(Expr):
    """A term of a sum, which `unit` multiplies and adds in one step. Only a reduction's value can be one."""

    def __init__(self, left: Expr, right: Expr, unit: MatrixUnit) -> None:
        self.args, self.unit, self.dtype = (left, right), unit, dtypes.BY_NAME[unit.total]


@dataclass(unsafe_hash=True)
class Clamped(Atom):
    """An integer from the program's data, held between two bounds."""

    value: Expr
    low: int
    high: int
    variables: frozenset[Var] = field(compare=False)


def inside(index: Index, size: int) -> list[Index]:
    """The tests for 0 <= index < size that might fail."""
    return [index] * (index.low < 0) + ([size - 1 - index] if index.high >= size else [])


def open_tests(tests: Iterable[Index]) -> Tests:
    return tuple([test for test in tests if test.low < 0])


def _data_in(indices: Iterable[Index]) -> list[Expr]:
    found = []
    for index in indices:
        for atom in index.terms:
            if type(atom) is Var:
                continue
            if isinstance(atom, Clamped):
                found.append(atom.value)
            elif isinstance(atom, Quotient):
                found += _data_in([atom.dividend])
            elif isinstance(atom, Scaled):
                found += _data_in([of(atom.atom)])
    return found


def reachable(
    roots: Iterable[Expr], indices: Iterable[Index] = (), known: Container[Expr] = ()
) -> list[Expr]:
    """Every expression that these roots and indices need, where the search stops at what is `known`."""
    found = list(dict.fromkeys([*roots, *_data_in(indices)]))
    seen = set(found)
    for expr in found:
        children = expr.args
        if type(expr) is not Apply:
            children = (*children, *_data_in(expr.indices + expr.tests))
        for child in children:
            if child not in seen and child not in known:
                seen.add(child)
                found.append(child)
    return found


def unevaluated(
    root: Expr, known: Container[Expr], arguments: Callable[[Expr], Sequence[Expr]] = attrgetter("args")
) -> Iterator[Expr]:
    """Each comes after its arguments, and the caller makes it `known`. A chain may be too deep to recurse."""
    pending = [root]
    while pending:
        if pending[-1] in known:
            pending.pop()
        elif missing := [arg for arg in arguments(pending[-1]) if arg not in known]:
            pending += reversed(missing)
        else:
            yield pending.pop()


def variables_of(expr: Expr) -> frozenset[Var]:
    return frozenset().union(*(i.variables for part in reachable([expr]) for i in part.indices + part.tests))


class Store(NamedTuple):
    array: Array
    indices: Indices
    value: Expr
    tests: Tests = ()


@dataclass(frozen=True, eq=False)
class Reduction:
    """Combines `values` along the nest's reduced variables, or, if running, along its serial one."""

    arrays: list[Array]
    indices: Indices
    values: Sequence[Expr]
    initial: Sequence[Expr]
    combiner: Computation
    can_reorder: bool
    is_running: bool = False

    @property
    def product(self) -> Product | None:
        return self.values[0] if isinstance(self.values[0], Product) else None


@dataclass(frozen=True, eq=False)
class Nest:
    variables: list[Var]  # outermost first
    reduced: frozenset[Var] = frozenset()
    serial: frozenset[Var] = frozenset()
    stores: Sequence[Store] = ()
    reductions: Sequence[Reduction] = ()
    tiled: tuple[Var, ...] = ()  # the variable that runs along each of the fusion's shared axes
    is_matmul: bool = False
    # If a convolution pads its input itself: a nest that fills a padded array, and the left factor in that.
    halo: tuple[Nest, Load] | None = None

    @property
    def kept(self) -> list[Var]:
        """The variables that it does not reduce."""
        return [variable for variable in self.variables if variable not in self.reduced]

    @cached_property
    def size(self) -> int:
        return volume(self.variables)

    @property
    def is_running(self) -> bool:
        return any(reduction.is_running for reduction in self.reductions)

    @property
    def origin(self) -> Node | None:
        """The instruction that its loops are mainly for."""
        return (self.reductions[0].arrays[0] if self.reductions else self.stores[-1].array).origin

    @cached_property
    def expressions(self) -> Sequence[Expr]:
        return self.expressions_beyond(())

    def expressions_beyond(self, known: Container[Expr]) -> list[Expr]:
        roots = [store.value for store in self.stores]
        roots += [expr for reduction in self.reductions for expr in (*reduction.values, *reduction.initial)]
        indices = [index for store in self.stores for index in store.indices + store.tests]
        return reachable(roots, indices, known)

    def writes(self) -> list[tuple[Array, Indices]]:
        found = [(store.array, store.indices) for store in self.stores]
        return found + [(array, each.indices) for each in self.reductions for array in each.arrays]

    def reads(self) -> list[tuple[Array, Indices]]:
        return [(expr.array, expr.indices) for expr in self.expressions if isinstance(expr, Load)]


@dataclass(eq=False)
class Nests:
    """A fusion. Its nests run in order, on one tile of the shared axes at a time or on all at once."""

    nests: list[Nest]
    operands: list[Array]
    results: list[Array]
    updates: dict[int, int]  # result -> the operand whose value it starts from


def work(expressions: Iterable[Expr]) -> int:
    """Roughly how many instructions one evaluation takes."""
    return sum(
        expr.cost if isinstance(expr, Apply) else not isinstance(expr, Constant) for expr in expressions
    )
