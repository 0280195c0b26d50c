"""Kernels for custom calls: hlow's own, LAPACK's, and those that users register."""

from __future__ import annotations

from hlow.codegen.call_site import REPORT_FAILURE, CallHeader, CallSite
from hlow.codegen.kernels import CpuKernel, External, Status, Task
from hlow.codegen.simd.library import exchange
from hlow.hlo.custom_calls import UNINITIALISED
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.kernel.ir import I32, POINTER, VOID
from hlow.schedule.base import Schedule
from hlow.schedule.simd.library.calls import CustomCall
from hlow.schedule.simd.library.exchange import Messages


def emit(kernel: CpuKernel, schedule: Schedule) -> None:
    if isinstance(schedule, Messages):
        exchange.emit(kernel, schedule)
    elif not isinstance(schedule, CustomCall):
        from hlow.codegen.simd.library import lapack  # Only when needed, as with its schedules.

        lapack.emit(kernel, schedule)
    elif schedule.target != UNINITIALISED:
        _call_user(Task(kernel, "custom_call"), kernel.node)


def _call_user(task: Task, node: Node) -> None:
    """Calls int f(const void *const *operands, void *const *results) on the caller's thread."""
    call = CallSite.of(node, task.function.name)
    inputs = [*map(task.operand, range(task.kernel.operand_count)), *map(task.table, call.attributes_for_c())]
    results = [task.result(n) for n in range(len(leaves(node.shape)))]
    header = CallHeader(task, task.local(POINTER, CallHeader.SIZE // 8 + len(inputs) + len(results)))
    header.site = task.resource(External("user-site", call.encode()))
    header.run = task.resource(Status())
    header.failure = 0
    operands = task.offset(header.base, CallHeader.SIZE)
    for position, address in enumerate([*inputs, *results]):
        task.store(address, operands, position)
    function = task.resource(External("user", call.target))
    status = task.call_pointer(function, I32, operands, task.offset(operands, len(inputs), POINTER))
    with task.if_(status.ne(0), unlikely=True):
        task.call_pointer(task.resource(REPORT_FAILURE), VOID, operands, status)
        task.store(task.constant(1, I32), task.resource(Status()))
    task.launch()
