"""What dispatch must know of a program, from the text of the StableHLO that JAX has sent."""

from __future__ import annotations

import re
from typing import NamedTuple

_LAYOUT = re.compile(r'mhlo\.layout_mode = "\{([\d,]+)')  # minor to major


class Traits(NamedTuple):
    has_loop: bool


def of(text: str) -> Traits:
    for layout in _LAYOUT.findall(text):
        axes = list(map(int, layout.split(",")))
        if axes != sorted(axes, reverse=True):
            raise NotImplementedError(f"arrays are row-major, and cannot have major_to_minor={axes[::-1]}")
    return Traits("stablehlo.while" in text)
