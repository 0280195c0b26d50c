"""Shapes of arrays and tuples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from hlow.hlo.dtypes import DType


# Like nodes, shapes never change. They are not frozen only because that triples the time to make one.
@dataclass(unsafe_hash=True, slots=True)
class ArrayShape:
    dtype: DType
    dims: tuple[int, ...] = ()
    # Minor to major, as read. Only bitcast and custom-call give it meaning; hlow stores arrays row-major.
    layout: tuple[int, ...] | None = field(default=None, compare=False)
    tiles: tuple[tuple[int, ...], ...] = field(default=(), compare=False)  # the rest of it: see layouts.py

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.dims))}]"

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        """The layout, which is row-major unless another is known."""
        if self.layout and len(self.layout) == len(self.dims):
            return self.layout
        return tuple(reversed(range(len(self.dims))))

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * self.dtype.itemsize


@dataclass(unsafe_hash=True, slots=True)
class TupleShape:
    elements: tuple[Shape, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


Shape = ArrayShape | TupleShape


def leaves(shape: Shape) -> list[ArrayShape]:
    """The arrays of a shape, depth first."""
    if isinstance(shape, ArrayShape):
        return [shape]
    return [leaf for element in shape.elements for leaf in leaves(element)]


def total_bytes(shape: Shape) -> int:
    return sum(leaf.nbytes for leaf in leaves(shape))


def leaf_paths(shape: Shape) -> list[tuple[int, ...]]:
    """The tuple indices that lead to each of `leaves`."""
    if isinstance(shape, ArrayShape):
        return [()]
    return [(index, *path) for index, element in enumerate(shape.elements) for path in leaf_paths(element)]


def subshape(shape: Shape, path: tuple[int, ...]) -> Shape | None:
    """What a path of tuple indices leads to, if anything."""
    for index in path:
        if not isinstance(shape, TupleShape) or not 0 <= index < len(shape.elements):
            return None
        shape = shape.elements[index]
    return shape


def row_major_strides(dims: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([math.prod(dims[axis + 1 :]) for axis in range(len(dims))])


def argsort(values: Sequence[int]) -> tuple[int, ...]:
    """Of a permutation, this is the inverse."""
    return tuple(sorted(range(len(values)), key=values.__getitem__))


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator - 1) // denominator + 1
