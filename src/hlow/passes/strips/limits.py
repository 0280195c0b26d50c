"""The sizes that strip mining goes by. Those of arrays are in elements."""

from __future__ import annotations

from typing import NamedTuple


class Limits(NamedTuple):
    """None depends on the number of cores, since strips decide the order of sums."""

    huge: int = 1 << 23  # 32 MiB of f32 leave any cache, and reading them back costs as much as recomputing.
    swelling: int = 8  # times what it is made from. A transformer's MLP swells by 4, and is better stored.
    strip: int = 1 << 21  # The two or three such arrays of a gradient fit in a last-level cache.
    rows: int = 256  # of a strip at least, so that they repay packing a matmul's other factor
    chain: int = 128  # additions in a row; a longer sum is taken in blocks of blocks
    skipping_from: int | None = 2048  # rows and columns. Below that, the extra code costs more than it saves.
    columns: int = 128  # Skipping leaves a multiple of these, which is whole panels on any machine.


FOR_CORES = Limits()

# A launch must fill a whole device, and a branch would make it wait for the host.
FOR_GRIDS = Limits(huge=1 << 28, strip=1 << 26, rows=2048, skipping_from=None)
