"""The order in which an array's elements lie, after any number of reshapes and transposes.

An order lists nested loops, outermost first, each as a count and a step through the original array:

    f32[6,4] as it is                      ((24, 1),)
    transposed                             ((4, 1), (6, 4))
    in panels of three rows, [2][4][3]     ((2, 12), (4, 1), (3, 4))
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Order = tuple[tuple[int, int], ...]

_BYTES_AT_ONCE = 1 << 18  # of a rearrangement in place, so that its copy stays in the cache


def original(size: int) -> Order:
    return ((size, 1),)


def counts(order: Order) -> list[int]:
    return [count for count, _ in order]


def by_falling_step(order: Order) -> list[int]:
    """The permutation of its loops that gives the original."""
    return sorted(range(len(order)), key=lambda loop: -order[loop][1])


def transposed(order: Order, dims: Sequence[int], permutation: Iterable[int]) -> Order | None:
    """Of the array of these `dims` that lies in this order. None if an axis would cut a loop unevenly."""
    pending = list(order)
    axes: list[list[tuple[int, int]]] = []
    for size in reversed(dims):
        axes.insert(0, [])
        while size > 1:
            count, step = pending.pop()
            taken = math.gcd(count, size)
            if taken != min(count, size):
                return None
            if taken < count:
                pending.append((count // taken, step * taken))
            axes[0].insert(0, (taken, step))
            size //= taken
    return _merged(loop for axis in permutation for loop in axes[axis])


def _merged(loops: Iterable[tuple[int, int]]) -> Order:
    """Equal orders get one spelling."""
    order: list[tuple[int, int]] = []
    for count, step in loops:
        if order and order[-1][1] == count * step:
            count *= order.pop()[0]
        order.append((count, step))
    return tuple(order)


def restored(data: Array, order: Order) -> Array:
    """A view of data that lies in this order, whose row-major order is the original's."""
    return data.reshape(counts(order)).transpose(by_falling_step(order))


def reordered(data: Array, present: Order, wanted: Order) -> Array:
    """An array whose row-major order is the wanted one: a view, if either order is the original."""
    if present == wanted:
        return data
    if len(wanted) == 1:
        return restored(data, present)
    loops = by_falling_step(wanted)
    whole = restored(data, present).reshape([wanted[loop][0] for loop in loops])
    return whole.transpose([loops.index(loop) for loop in range(len(loops))])


def as_bits(array: Array) -> Array:
    """NumPy moves its own integers faster than another library's floats."""
    return array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array


def keeps_blocks(order: Order) -> bool:
    """Whether elements move only within the blocks that its first loop counts, as into a layer's panels."""
    return len(order) > 1 and by_falling_step(order)[0] == 0


class InPlace:
    """Takes data from the original order to one that `keeps_blocks`, and can go on after any interruption."""

    def __init__(self, data: Array, order: Order) -> None:
        self._data, self._order = data, order
        # The first block that is not done, and the new content from there on if it may be half written.
        self._progress: tuple[int, Array | None] = 0, None

    def finish(self) -> tuple[Array, Order]:
        blocks = as_bits(self._data).reshape(counts(self._order))
        rearranged = reordered(as_bits(self._data), original(self._data.size), self._order)
        step = max(_BYTES_AT_ONCE // blocks[0].nbytes, 1)
        while self._progress[0] < len(blocks):
            first, content = self._progress
            if content is None:
                self._progress = first, rearranged[first : first + step].copy()
            else:
                blocks[first : first + step] = content
                self._progress = first + step, None
        return self._data, self._order
