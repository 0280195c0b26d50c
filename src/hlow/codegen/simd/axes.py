"""The loops of a nest within one tile: split where an index divides, merged where memory is contiguous."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from hlow.kernel.builder import Builder
from hlow.kernel.ir import Value
from hlow.nests import index as ix
from hlow.nests.forms import index_forms, quotients, split_factors
from hlow.nests.index import Atom, Index, Var
from hlow.nests.ir import Array, Clamped, Indices, Nest

Role = Literal["parallel", "reduced", "serial"]


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop over part of a variable's range. It starts at a multiple of `size`; only the last is shorter."""

    variable: Var
    start: Value | int
    stop: Value | int
    size: int
    role: Role = "parallel"
    is_ragged: bool = False  # Then it may start anywhere, and any part may be shorter.

    @staticmethod
    def whole(variable: Var, role: Role = "parallel") -> Axis:
        return Axis(variable, 0, variable.extent, variable.extent, role)

    @property
    def is_whole(self) -> bool:
        return self.size == self.variable.extent

    @property
    def is_even(self) -> bool:
        return not self.is_ragged and self.variable.extent % self.size == 0

    @property
    def count(self) -> Value | int:
        return self.size if self.is_even else self.stop - self.start

    def part(self, b: Builder, start: Value, size: int) -> Axis:
        is_ragged = self.is_ragged or not self.is_whole and self.size % size != 0
        part = replace(self, start=start, stop=start + size, size=size, is_ragged=is_ragged)
        return part if part.is_even else replace(part, stop=b.op("smin", part.stop, self.stop))


@contextmanager
def blocks(b: Builder, axis: Axis, size: int) -> Iterator[Axis]:
    """Loops over parts of an axis."""
    if size >= axis.size:
        yield axis
    else:
        with b.loop(axis.start, axis.stop, size) as start:
            yield axis.part(b, start, size)


def _rebind(index: Index, values: Mapping[Atom, Index]) -> Index:
    def replace_atom(atom: Atom) -> Index:
        if isinstance(atom, Clamped):
            renamed = (values[v].variables if v in values else {v} for v in atom.variables)
            return ix.of(Clamped(atom.value, atom.low, atom.high, frozenset().union(*renamed)))
        return values.get(atom) or ix.of(atom)

    return index.map_atoms(replace_atom)


class Loops:
    """A nest's axes, and its indices in terms of them."""

    def __init__(self, b: Builder, nest: Nest, parts: Mapping[Var, Axis]) -> None:
        self.axes: list[Axis] = []
        for variable in nest.variables:
            role: Role = (
                "reduced" if variable in nest.reduced else "serial" if variable in nest.serial else "parallel"
            )
            self.axes.append(
                replace(parts.get(variable) or Axis.whole(variable), variable=variable, role=role)
            )
        self._binding: dict[Atom, Index] = {variable: ix.of(variable) for variable in nest.variables}
        self._bound: dict[Index, Index] = {}
        self._addresses: dict[tuple[Array, Indices], Index] = {}
        self._forms = index_forms(nest)
        while self._split(b) or self._merge():
            pass

    def bound(self, index: Index) -> Index:
        if index not in self._bound:
            self._bound[index] = _rebind(index, self._binding)
        return self._bound[index]

    def address(self, array: Array, indices: Indices) -> Index:
        if (array, indices) not in self._addresses:
            self._addresses[array, indices] = self.bound(array.address(indices))
        return self._addresses[array, indices]

    def test(self, index: Index) -> Index:
        return ix.simplest_test(self.bound(index))

    def _substitute(self, values: Mapping[Atom, Index]) -> None:
        self._binding = {variable: _rebind(index, values) for variable, index in self._binding.items()}
        self._forms = [_rebind(form, values) for form in self._forms]

    def _split(self, b: Builder) -> bool:
        for position, axis in enumerate(self.axes):
            for factor in split_factors(self._forms, axis.variable):
                if axis.size % factor == 0 and axis.role != "serial":
                    outer, inner = Var(axis.variable.extent // factor), Var(factor)
                    start, stop = (
                        x // factor if isinstance(x, int) else b.op("udiv", x, factor)
                        for x in (axis.start, axis.stop)
                    )
                    coarse = Axis(outer, start, stop, axis.size // factor, axis.role)
                    self.axes[position : position + 1] = coarse, Axis.whole(inner, axis.role)
                    self._substitute({axis.variable: ix.of(outer) * factor + ix.of(inner)})
                    return True
        return False

    def _are_contiguous(self, outer: Var, inner: Var) -> bool:
        for form in self._forms:
            if form.terms.get(outer, 0) != form.terms.get(inner, 0) * inner.extent:
                return False
        return not any({outer, inner} & atom.variables for atom in quotients(self._forms))

    def _merge(self) -> bool:
        for role in ("parallel", "reduced"):
            alike = [axis for axis in self.axes if axis.role == role]
            for outer, inner in zip(alike, alike[1:]):
                if inner.is_whole and self._are_contiguous(outer.variable, inner.variable):
                    merged, factor = Var(outer.variable.extent * inner.size), inner.size
                    axis = Axis(
                        merged, outer.start * factor, outer.stop * factor, outer.size * factor, outer.role
                    )
                    self.axes = [axis if old is inner else old for old in self.axes if old is not outer]
                    self._substitute({outer.variable: ix.constant(0), inner.variable: ix.of(merged)})
                    return True
        return False


def volume(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
