"""The short integer arrays with which a program computes its shapes, as tuples of numbers and `Size`s.

`stablehlo.shape_values` and `bounded.values` both follow them. The first must find a formula wherever a type
has a `?`. The second always has a bound to fall back on, so it keeps only what is certain and short.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Node, Op
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Size, maximum, minimum

Elements = tuple[Any, ...]  # in row-major order

_MAX_ELEMENTS = 256


def sign(x: int) -> int:
    return minimum(maximum(x, -1), 1)


POLYNOMIAL: dict[Op, Callable[..., int]] = {
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.NEGATE: operator.neg,
    ops.CONVERT: lambda x: x,
}
ON_INTEGERS: dict[Op, Callable[..., int]] = {
    **POLYNOMIAL,
    ops.ABS: abs,
    ops.SIGN: sign,
    ops.MAXIMUM: maximum,
    ops.MINIMUM: minimum,
    ops.CLAMP: lambda low, x, high: minimum(maximum(low, x), high),
}
_MOVES = (ops.BROADCAST, ops.TRANSPOSE, ops.REVERSE, ops.CONCATENATE, ops.RESHAPE, ops.COPY)


def is_short(node: Node) -> bool:
    shape = node.shape
    if not isinstance(shape, ArrayShape) or not (shape.dtype.is_integer or shape.dtype is dtypes.PRED):
        return False
    return not any(isinstance(size, Size) for size in shape.dims) and shape.size <= _MAX_ELEMENTS


def nesting(value: object) -> int:
    """Finding a formula's range takes time that doubles with each min or max in it. Brackets count those."""
    return repr(value).count("(")


def range_of(node: Node) -> range:
    """The numbers that its type holds."""
    count = 1 << node.dtype.bits
    return range(-count // 2, count // 2) if node.dtype.kind == "signed" else range(count)


def only_moves(node: Node) -> bool:
    """Whether each of its elements is a fixed one of its operands'."""
    if node.op is ops.SLICE:
        bounds = node.attrs["starts"] + node.attrs["limits"] + node.attrs["strides"]
        return not any(isinstance(x, Size) for x in bounds)
    return node.op in _MOVES


def moved(node: Node, operands: Sequence[Elements]) -> Elements:
    pool: list[Any] = []
    places = []  # NumPy moves these, as it would take a size for a number.
    for x, elements in zip(node.operands, operands):
        places.append(np.arange(len(pool), len(pool) + len(elements)).reshape(x.dims))
        pool += elements
    return tuple([pool[place] for place in np.ravel(_moved_places(node, places))])


def _moved_places(node: Node, arrays: list[np.ndarray]) -> np.ndarray:
    x, attrs = arrays[0], node.attrs
    match node.op:
        case ops.BROADCAST:
            new_axes = tuple(d for d in range(node.rank) if d not in attrs["dimensions"])
            in_order = x.transpose(np.argsort(attrs["dimensions"]))
            return np.broadcast_to(np.expand_dims(in_order, new_axes), node.dims)
        case ops.TRANSPOSE:
            return x.transpose(attrs["dimensions"])
        case ops.REVERSE:
            return np.flip(x, attrs["dimensions"])
        case ops.CONCATENATE:
            return np.concatenate(arrays, attrs["dimension"])
        case ops.SLICE:
            return x[tuple(map(slice, attrs["starts"], attrs["limits"], attrs["strides"]))]
    return x
