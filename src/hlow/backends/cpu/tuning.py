"""Times each large fusion, alone, with each variant of its tile sizes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable

import numpy as np

from hlow.backends.cpu.build import build_image
from hlow.backends.cpu.loader import LoadedImage
from hlow.codegen.simd.tiling import VARIANTS
from hlow.hlo import build, costs, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import rewrite_module
from hlow.hlo.shapes import leaves
from hlow.passes.fusion.config import with_tiles
from hlow.schedule.scheduler import identity
from hlow.target.machine import Machine

_LEAST_FLOPS = 1 << 20
_ROUNDS, _LEAST_SECONDS = 5, 0.05
_CLEAR_GAIN = 0.97  # anything closer is noise


def _fastest(fusion: Node, machine: Machine, enter: Callable[..., int], threads: int) -> int:
    shapes = [operand.array for operand in fusion.operands]
    arguments = tuple(np.ones(shape.dims, shape.dtype.numpy) for shape in shapes)
    runs: dict[int, Callable[[], object]] = {}
    seen = set()
    for variant in range(len(VARIANTS)):
        alone = with_tiles(fusion, [variant]).with_operands(
            [build.parameter(*pair) for pair in enumerate(shapes)]
        )
        image = build_image(Module("tuning", Computation("main", alone.operands, alone)), machine)
        if image.code not in seen:
            seen.add(image.code)
            runs[variant] = functools.partial(
                LoadedImage(image, enter, shapes, leaves(fusion.shape), threads).run, arguments
            )
    times: dict[int, list[float]] = {variant: [] for variant in runs}
    while len(runs) > 1 and (len(times[0]) < _ROUNDS or sum(times[0]) < _LEAST_SECONDS):
        for variant, run in runs.items():
            start = time.perf_counter()
            run()
            times[variant].append(time.perf_counter() - start)
    return min(runs, key=lambda n: float(np.median(times[n] or 0)) * (_CLEAR_GAIN if n == 0 else 1))


def tuned(module: Module, machine: Machine, enter: Callable[..., int], threads: int) -> Module:
    chosen: dict[Hashable, int] = {}

    def rule(node: Node) -> Node | None:
        if node.op is not ops.FUSION or costs.flops(node) < _LEAST_FLOPS:
            return None
        if (key := identity(node)) not in chosen:
            chosen[key] = _fastest(node, machine, enter, threads)
        return with_tiles(node, [chosen[key]])

    return rewrite_module(module, rule)
