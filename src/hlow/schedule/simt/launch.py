"""What the schedule of every launch has, and the arithmetic of its sizes."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from hlow.nests.ir import Nest
from hlow.target.gpu import Gpu

THREADS = 256  # in a block, unless its work calls for another number


@dataclass(frozen=True, kw_only=True)
class LaunchSchedule:
    blocks: int
    threads: int
    resident: int = 1  # blocks on a multiprocessor, among which registers are rationed


@dataclass(frozen=True, kw_only=True)
class NestsLaunch(LaunchSchedule):
    """A launch that runs some of a fusion's nests. In print, they go by the arrays that they compute."""

    computes: tuple[str, ...] = field(init=False)
    nests: tuple[Nest, ...] = field(compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "computes", computed_by(*self.nests))

    @property
    def kept_on_chip(self) -> Collection[str]:
        """Those of the arrays that stay in registers or in shared memory."""
        return ()


def computed_by(*nests: Nest) -> tuple[str, ...]:
    return tuple(array.name for nest in nests for array, _ in nest.writes())


def power_below(n: float) -> int:
    """The largest power of two up to `n`, and at least 1."""
    return 1 << max(int(n), 1).bit_length() - 1


def power_above(n: float) -> int:
    return 1 << max(math.ceil(n) - 1, 0).bit_length()


def block_threads(gpu: Gpu, wanted: int = THREADS) -> int:
    return min(wanted, power_below(gpu.max_threads))
