"""Emits a fusion for a grid, each launch by its strategy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hlow.codegen.simt.kernels import GridKernel, NestsTask
from hlow.codegen.simt.loops import emit_tiles
from hlow.codegen.simt.matmul import emit_matmul
from hlow.codegen.simt.scatter import emit_scatter
from hlow.codegen.simt.transpose import emit_transpose
from hlow.schedule.simt.fusion import GridFusion, ScatterLaunch
from hlow.schedule.simt.matmul import MatmulLaunch
from hlow.schedule.simt.tiles import TileLaunch
from hlow.schedule.simt.transpose import TransposeLaunch

_STRATEGIES: dict[type, Callable[[NestsTask, Any], None]] = {
    TileLaunch: emit_tiles,
    MatmulLaunch: emit_matmul,
    TransposeLaunch: emit_transpose,
    ScatterLaunch: emit_scatter,
}


def emit(kernel: GridKernel, schedule: GridFusion) -> None:
    for launch in schedule.launches:
        b = NestsTask(kernel, launch)
        _STRATEGIES[type(launch)](b, launch)
        b.launch()
