"""Makes the grid kernel for each node of a fused module, from its schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hlow.codegen.generator import Emit, Generator
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.codegen.simt.loops import emit_tiles
from hlow.codegen.simt.matmul import emit_matmul
from hlow.codegen.simt.scatter import emit_scatter
from hlow.codegen.simt.scope import LaunchScope
from hlow.codegen.simt.transpose import emit_transpose
from hlow.hlo import ops
from hlow.kernel.grid import GridLaunch
from hlow.kernel.ir import Unit
from hlow.schedule.base import Schedule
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


def grid_generator(gpu: Gpu) -> Generator[GridLaunch]:
    return Generator(Unit(gpu), Schedules(lambda node: decide(node, gpu)), _emit_kernel)


def _emit_kernel(kernel: GridKernel, schedule: Schedule) -> None:
    emit: Emit[GridLaunch] = _emit_fusion
    match kernel.node.op:  # The library is imported on first use, as most programs need none of it.
        case ops.SORT | ops.TOPK:
            from hlow.codegen.simt.library.sort import emit
        case ops.FFT:
            from hlow.codegen.simt.library.fft import emit
        case ops.CUSTOM_CALL:
            from hlow.codegen.simt.library.calls import emit
    emit(kernel, schedule)


def _emit_fusion(kernel: GridKernel, schedule: GridFusion) -> None:
    for launch in schedule.launches:
        b = GridTask(kernel, kernel.node.name, launch)
        _STRATEGIES[type(launch)](LaunchScope(b, schedule.nests, launch), launch)
        b.launch()
