"""Where a layout puts an array's elements in memory.

The dimensions are first ordered major to minor. Each tile then pads the last of them to whole tiles, and
moves the position within a tile to the end: T(8,128) stores [20,300] as [3,3,8,128].
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hlow.hlo.shapes import ArrayShape

# In a tile, `*` joins a dimension to the next. This is its number in a proto.
JOINED = -(2**63)


class TileReshape(NamedTuple):
    """One tile's effect, as the shapes of a reshape, a pad, a reshape and a transpose."""

    joined: tuple[int, ...]
    padded: tuple[int, ...]
    split: tuple[int, ...]
    permutation: tuple[int, ...]

    @property
    def stored(self) -> tuple[int, ...]:
        return tuple(self.split[axis] for axis in self.permutation)


def major_to_minor_dims(shape: ArrayShape) -> tuple[int, ...]:
    return tuple(shape.dims[axis] for axis in reversed(shape.minor_to_major))


def tilings(shape: ArrayShape) -> list[TileReshape]:
    steps: list[TileReshape] = []
    for tile in shape.tiles:
        steps.append(_tiling(steps[-1].stored if steps else major_to_minor_dims(shape), tile))
    return steps


def stored_dims(shape: ArrayShape) -> tuple[int, ...]:
    """The memory as a row-major array, padding included."""
    return tilings(shape)[-1].stored if shape.tiles else major_to_minor_dims(shape)


def _tiling(dims: tuple[int, ...], tile: tuple[int, ...]) -> TileReshape:
    dims = (1,) * (len(tile) - len(dims)) + dims  # A scalar may have a tile too.
    untouched = dims[: len(dims) - len(tile)]
    joined, padded, split = list(untouched), list(untouched), list(untouched)
    group: list[int] = []
    for size, side in zip(dims[len(untouched) :], tile):
        group.append(size)
        if side != JOINED:
            count = -(-math.prod(group) // side)
            joined.append(math.prod(group))
            padded.append(count * side)
            split += [count, side]
            group = []
    tiled = range(len(untouched), len(split))
    permutation = (*range(len(untouched)), *tiled[::2], *tiled[1::2])
    return TileReshape(tuple(joined), tuple(padded), tuple(split), permutation)
