"""Each kernel's speed against what the machine allows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from hlow.runtime.image import StepInfo


class Profile(NamedTuple):
    kernels: list[tuple[StepInfo, float, int]]  # with its seconds and calls in one run
    flops_per_second: float
    bytes_per_second: float


def roofline(profile: Profile, vertices: Mapping[str, int]) -> dict[str, Any]:
    total = sum(seconds for _, seconds, _ in profile.kernels)
    points = [
        {
            "name": (name := info.name.partition(" ")[0]),
            "vertex": vertices.get(name),
            "seconds": seconds,
            "share": seconds / total,
            "intensity": info.flops / info.nbytes if info.nbytes else 0,
            "flops": info.flops * calls / seconds,
        }
        for info, seconds, calls in profile.kernels
    ]
    return {"points": points, "flops": profile.flops_per_second, "bandwidth": profile.bytes_per_second}
