"""Kernels for whole-array algorithms, which take no part in fusion."""

from __future__ import annotations

from collections.abc import Callable

from hlow.codegen.kernels import Task
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.schedule.base import Schedule


def emit_library(new_task: Callable[[str], Task], node: Node, schedule: Schedule) -> None:
    # Each kind is imported on first use, as most programs need none.
    match node.op:
        case ops.SORT | ops.TOPK:
            from hlow.codegen.simd.library.sort import emit
        case ops.FFT:
            from hlow.codegen.simd.library.fft import emit
        case _:
            from hlow.codegen.simd.library.custom_call import emit
    emit(new_task, node, schedule)
