"""Makes the grid kernel for each node of a fused module, from its schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hlow.codegen.generator import Generator
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.codegen.simt.matmul import emit_matmul
from hlow.codegen.simt.scatter import emit_scatter
from hlow.codegen.simt.scope import LaunchScope
from hlow.codegen.simt.tiles import emit_tiles
from hlow.codegen.simt.transpose import emit_transpose
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.kernel.ir import Unit
from hlow.schedule.scheduler import Schedules
from hlow.schedule.simt.decide import decide
from hlow.schedule.simt.fusion import GridFusion, ScatterLaunch
from hlow.schedule.simt.matmul import MatmulLaunch
from hlow.schedule.simt.tiles import TileLaunch
from hlow.schedule.simt.transpose import TransposeLaunch
from hlow.target.gpu import Gpu

_STRATEGIES: dict[type, Callable[[LaunchScope, Any], None]] = {
    TileLaunch: emit_tiles,
    MatmulLaunch: emit_matmul,
    TransposeLaunch: emit_transpose,
    ScatterLaunch: emit_scatter,
}


def grid_generator(gpu: Gpu) -> Generator[GridKernel]:
    schedules = Schedules(lambda node: decide(node, gpu))
    return Generator(Unit(gpu), schedules, lambda unit, node, schedule: _emitter(node)(unit, node, schedule))


def _emitter(node: Node) -> Callable[[Unit, Node, Any], GridKernel]:
    """The library is imported on first use, as most programs need none of it."""
    match node.op:
        case ops.CUSTOM_CALL:
            from hlow.codegen.simt.library.calls import call_kernel

            return call_kernel
        case ops.SORT | ops.TOPK:
            from hlow.codegen.simt.library.sort import sort_kernel

            return sort_kernel
        case ops.FFT:
            from hlow.codegen.simt.library.fft import fft_kernel

            return fft_kernel
    return fusion_kernel


def fusion_kernel(unit: Unit, node: Node, schedule: GridFusion) -> GridKernel:
    kernel = GridKernel.of(schedule)
    for launch in schedule.launches:
        b = GridTask(unit, node.name, node, kernel, launch)
        _STRATEGIES[type(launch)](LaunchScope(b, schedule.nests, launch), launch)
        b.launch()
    return kernel
