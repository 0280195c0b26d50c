"""The loops of a nest within one tile: split where an index divides, merged where memory is contiguous."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from hlow.nests import index as ix
from hlow.nests.forms import forms_of, index_forms, quotients, split_factors
from hlow.nests.index import Atom, Index, Scaled, Var
from hlow.nests.ir import Array, Clamped, Expr, Indices, Load, Nest, Store, reachable

Role = Literal["parallel", "reduced", "serial"]


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop over part of a variable's range. It starts at a multiple of `size`; only the last is shorter."""

    variable: Var
    size: int
    role: Role = "parallel"
    is_ragged: bool = False  # Then it may start anywhere, and any part may be shorter.

    def __str__(self) -> str:
        return f"{self.variable}:{self.size}"

    def __eq__(self, other: object) -> bool:
        """By name, which is a variable's own in its nest, so that two schedules of one nest can be equal."""
        if not isinstance(other, Axis):
            return False
        return self.variable.name == other.variable.name and self.size == other.size

    def __hash__(self) -> int:
        return hash(self.variable.name)

    @property
    def is_whole(self) -> bool:
        return self.size == self.variable.extent and not self.variable.is_limited

    @property
    def is_even(self) -> bool:
        return not self.is_ragged and self.variable.extent % self.size == 0

    def block(self, size: int) -> Axis:
        """The loop within one block of this one."""
        if size >= self.size:
            return self
        is_ragged = self.is_ragged or not self.is_whole and self.size % size != 0
        return Axis(self.variable, size, self.role, is_ragged)


def volume(axes: Iterable[Axis]) -> int:
    """The points in one tile."""
    return math.prod(axis.size for axis in axes)


def full_volume(axes: Iterable[Axis]) -> int:
    """The points in all tiles."""
    return math.prod(axis.variable.extent for axis in axes)


def _rebind(index: Index, values: Mapping[Atom, Index]) -> Index:
    def replace_atom(atom: Atom) -> Index:
        if isinstance(atom, Clamped):
            renamed = (values[v].variables if v in values else {v} for v in atom.variables)
            return ix.of(Clamped(atom.value, atom.low, atom.high, frozenset().union(*renamed)))
        return values.get(atom) or ix.of(atom)

    return index.map_atoms(replace_atom)


class Loops:
    """A nest's axes, and its indices in terms of them."""

    def __init__(self, nest: Nest, tile: Mapping[Var, int], strides: Mapping[Array, tuple[int, ...]]) -> None:
        """`tile` has the sizes of the variables that are cut, and `strides` those of arrays kept by tile."""
        self.strides = strides
        roles: dict[Var, Role] = dict.fromkeys(nest.serial, "serial")
        roles |= dict.fromkeys(nest.reduced, "reduced")
        self.axes = [
            Axis(v, tile.get(v, v.extent), roles.get(v, "parallel"), v.is_limited) for v in nest.variables
        ]
        # An axis that is not whole runs between multiples of the tile's bounds along one of the nest's own.
        self.follows = {variable: (variable, Fraction(1)) for variable in nest.variables}
        self._binding: dict[Atom, Index] = {variable: ix.of(variable) for variable in nest.variables}
        self._is_changed = False  # by a split or a merge
        self._bound: dict[Index, Index] = {}
        self._addresses: dict[tuple[Array, Indices], Index] = {}
        self._forms = index_forms(nest, self.flatten)
        while self._split() or self._merge():
            pass

    def flatten(self, array: Array, indices: Indices) -> Index:
        """An element's offset, over the nest's own variables."""
        return ix.combine(indices, self.strides.get(array, array.strides))

    def bound(self, index: Index) -> Index:
        if not self._is_changed:
            return index
        if index not in self._bound:
            self._bound[index] = _rebind(index, self._binding)
        return self._bound[index]

    def address(self, array: Array, indices: Indices) -> Index:
        """An element's offset, over the axes."""
        if (array, indices) not in self._addresses:
            self._addresses[array, indices] = self.bound(self.flatten(array, indices))
        return self._addresses[array, indices]

    def address_of(self, access: Load | Store) -> Index:
        return self.address(access.array, access.indices)

    def plain_address(self, expr: Expr | None) -> Index | None:
        """None unless it is a load that needs no test."""
        return self.address_of(expr) if isinstance(expr, Load) and not expr.tests else None

    def variables_of(self, expr: Expr) -> frozenset[Var]:
        """Those of the axes that its value moves along."""
        forms = forms_of(reachable([expr]), self.flatten)
        return frozenset().union(*(self.bound(form).variables for form in forms))

    def test(self, index: Index) -> Index:
        return ix.simplest_test(self.bound(index))

    def _substitute(self, values: Mapping[Atom, Index]) -> None:
        self._is_changed = True
        self._binding = {variable: _rebind(index, values) for variable, index in self._binding.items()}
        self._forms = [_rebind(form, values) for form in self._forms]

    def _follow(self, new: Var, old: Var, ratio: Fraction) -> None:
        source, scale = self.follows[old]
        self.follows[new] = source, scale * ratio

    def _split(self) -> bool:
        dividing = [form for form in self._forms if not all(type(atom) is Var for atom in form.terms)]
        for position, axis in enumerate(self.axes if dividing else ()):
            old = axis.variable
            for factor in split_factors(dividing, old):
                if axis.size % factor == 0 and axis.role != "serial":
                    outer = Var(old.extent // factor, f"{old}a", old.limit // factor)
                    inner = Var(factor, f"{old}b")
                    runs = Axis(outer, axis.size // factor, axis.role, axis.is_ragged)
                    halves = runs, Axis(inner, factor, axis.role)
                    self.axes[position : position + 1] = halves
                    self._follow(outer, old, Fraction(1, factor))
                    self.follows[inner] = inner, Fraction(1)
                    self._substitute({old: ix.of(outer) * factor + ix.of(inner)})
                    return True
        return False

    def _are_contiguous(self, outer: Var, inner: Var) -> bool:
        for form in self._forms:
            if form.terms.get(outer, 0) != form.terms.get(inner, 0) * inner.extent:
                return False
        scaled = (atom for form in self._forms for atom in form.terms if isinstance(atom, Scaled))
        return not any({outer, inner} & atom.variables for atom in (*quotients(self._forms), *scaled))

    def _merge(self) -> bool:
        for role in ("parallel", "reduced"):
            alike = [axis for axis in self.axes if axis.role == role]
            for outer, inner in zip(alike, alike[1:]):
                if inner.is_whole and self._are_contiguous(outer.variable, inner.variable):
                    name, limit = f"{outer.variable}{inner.variable}", outer.variable.limit * inner.size
                    merged = Var(outer.variable.extent * inner.size, name, limit)
                    axis = Axis(merged, outer.size * inner.size, outer.role, outer.is_ragged)
                    self.axes = [axis if old is inner else old for old in self.axes if old is not outer]
                    self._follow(merged, outer.variable, Fraction(inner.size))
                    self._substitute({outer.variable: ix.constant(0), inner.variable: ix.of(merged)})
                    return True
        return False
