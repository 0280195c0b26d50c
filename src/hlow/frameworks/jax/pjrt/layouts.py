"""A layout lists an array's axes from minor to major. One that is not row-major is a transposed view."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.frameworks.jax.pjrt.table import NO_DELETER, forever, reply, text
from hlow.hlo.shapes import argsort

Array = np.ndarray[Any, Any]
Layout = tuple[int, ...]


def row_major(rank: int) -> Layout:
    return tuple(reversed(range(rank)))


@functools.cache
def handle(layout: Layout) -> int:
    """A layout is its `Reply` to Layout_Serialize."""
    serialised = "{" + ",".join(map(str, layout)) + "}"
    address = forever(reply([*text(forever(serialised.encode())), 0, NO_DELETER])).address
    BY_HANDLE[address] = layout
    return address


BY_HANDLE: dict[int, Layout] = {}


def stored_dims(dims: Sequence[int], layout: Layout) -> tuple[int, ...]:
    return tuple(dims[axis] for axis in reversed(layout))


def as_seen(stored: Array, layout: Layout) -> Array:
    """From an array of `stored_dims`."""
    return stored.transpose(argsort(layout[::-1]))


def empty(dims: Sequence[int], dtype: np.dtype[Any], layout: Layout | None) -> Array:
    return as_seen(np.empty(stored_dims(dims, layout), dtype), layout) if layout else np.empty(dims, dtype)


def copy(array: Array, layout: Layout) -> Array:
    result = empty(array.shape, array.dtype, layout)
    result[...] = array
    return result
