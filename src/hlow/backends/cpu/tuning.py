"""Times each large fusion, alone, with its own schedule and with those of other tile sizes."""

from __future__ import annotations

import time
from collections.abc import Hashable

import numpy as np

from hlow.backends.cpu.build import build_image
from hlow.backends.cpu.loader import LoadedImage
from hlow.backends.interface import Options, Signature
from hlow.hlo import build, costs, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import rewrite_module
from hlow.passes.fusion.config import with_tiles
from hlow.schedule.scheduler import identity
from hlow.schedule.simd.fusion import other_tile_sizes, schedule
from hlow.target.machine import Machine

_LEAST_FLOPS = 1 << 20
_MOST_TRIALS = 8
_ROUNDS, _LEAST_SECONDS = 5, 0.05
_CLEAR_GAIN = 0.97  # anything closer is noise

Sizes = tuple[int, ...]  # of a tile; none stands for those that the schedule has anyway


def _fastest(fusion: Node, machine: Machine, options: Options) -> Sizes:
    shapes = [operand.array for operand in fusion.operands]
    arguments = tuple(np.ones(shape.dims, shape.dtype.numpy) for shape in shapes)
    parameters = [build.parameter(*pair) for pair in enumerate(shapes)]

    def load(sizes: Sizes) -> LoadedImage:
        alone = with_tiles(fusion, sizes).with_operands(parameters)
        module = Module("tuning", Computation("main", parameters, alone))
        return LoadedImage(build_image(module, machine), Signature.of(module), options)

    if not (others := other_tile_sizes(schedule(fusion, machine), machine)):
        return ()
    programs = {sizes: load(sizes) for sizes in [(), *others[:_MOST_TRIALS]]}
    times: dict[Sizes, list[float]] = {sizes: [] for sizes in programs}
    while len(times[()]) < _ROUNDS or sum(times[()]) < _LEAST_SECONDS:
        for sizes, program in programs.items():
            start = time.perf_counter()
            program.run(arguments)
            times[sizes].append(time.perf_counter() - start)
    return min(times, key=lambda sizes: float(np.median(times[sizes])) * (1 if sizes else _CLEAR_GAIN))


def tuned(module: Module, machine: Machine, options: Options) -> Module:
    chosen: dict[Hashable, Sizes] = {}

    def rule(node: Node) -> Node | None:
        if node.op is not ops.FUSION or costs.flops(node) < _LEAST_FLOPS:
            return None
        if (key := identity(node)) not in chosen:
            chosen[key] = _fastest(node, machine, options)
        return with_tiles(node, chosen[key])

    return rewrite_module(module, rule)
