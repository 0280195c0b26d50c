"""Kernels for custom calls."""

from __future__ import annotations

from hlow.codegen.indices import wide
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.codegen.simt.library.factors import emit_factorisation
from hlow.kernel.formats import storage_type
from hlow.kernel.grid import GridLaunch
from hlow.kernel.ir import VOID, Block, Function
from hlow.schedule.base import Schedule
from hlow.schedule.simt.library.calls import BlockFactorisation, ClaimedRoutine, DeviceFunction


def emit(kernel: GridKernel, schedule: Schedule) -> None:
    node = kernel.node
    match schedule:
        case BlockFactorisation():
            emit_factorisation(kernel, schedule)
        case ClaimedRoutine():
            routine = Function(schedule.name, VOID, Block(None, conditional=False))
            kernel.launches.append(GridLaunch(routine, 0, 0, 0, False, tuple(range(kernel.array_count))))
        case DeviceFunction() if schedule.blocks:
            b = GridTask(kernel, f"apply_{schedule.name}", schedule)
            index = wide(b.block_id) * b.threads + wide(b.thread_id)
            with b.if_(index < node.array.size):
                xs = [b.load(storage_type(x.dtype), b.operand(n), index) for n, x in enumerate(node.operands)]
                b.store(b.call_intrinsic(schedule.name, storage_type(node.dtype), *xs), b.result(), index)
            b.launch()
