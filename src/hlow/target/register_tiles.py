"""The block of a matrix product that a core holds in its vector registers."""

from __future__ import annotations

import math

from hlow.target.machine import Machine

MAX_ROWS = 8  # each row's address takes a general register
MOST_KEPT_WHOLE_BYTES = 4 << 20  # in a fusion whose tiles cannot cut the factor's columns


# Vectors along the depth must add up their lanes, at the cost of this many more steps of the sum.
_ADDING_STEPS = 64
_FEW_ROWS, _DEPTH_FOR_A_ROW = 32, 5


def has_few_rows(rows: int, depth: int) -> bool:
    """Whether vectors along the depth beat transposing the right factor into panels."""
    return rows <= min(_FEW_ROWS, depth // _DEPTH_FOR_A_ROW)


def has_few_columns(columns: int, depth: int, lanes: int) -> bool:
    """Whether vectors along the depth beat vectors that these columns would leave partly empty."""
    return columns * (depth + _ADDING_STEPS) < 0.8 * lanes * depth


def most_kept_bytes(machine: Machine) -> int:
    """How much of a packed factor a thread may keep for its next tile."""
    return max(machine.l2_bytes, 1 << 20)


def panel_width(machine: Machine, itemsize: int, rows: int, columns: int, is_integer: bool) -> int:
    """How many columns wide to make the tile, for a product of this size."""
    lanes = min(machine.lanes(itemsize, is_integer), 1 << (columns - 1).bit_length())
    needed = math.ceil(columns / lanes)
    if machine.vector_registers >= 32:
        return lanes * (3 if needed in (5, 6, 9) else min(needed, 4))
    return lanes * min(needed, 4 if rows <= 2 else 3 if needed in (3, 5) else 2)


def tile_rows(machine: Machine, vectors: int, row_counts: list[int]) -> int:
    """The height that wastes least on these numbers of rows."""
    most = min(MAX_ROWS, (machine.vector_registers - 1 - vectors) // vectors)

    def cost(rows: int) -> float:
        cycles = max(rows * vectors, 8) + 0.2 * (rows + vectors) + 0.3 * vectors
        return cycles * sum(math.ceil(count / rows) for count in row_counts)

    return min(range(most, 0, -1), key=cost)
