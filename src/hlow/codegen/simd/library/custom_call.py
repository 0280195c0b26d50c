"""Kernels for custom calls: LAPACK's, and those that users register."""

from __future__ import annotations

from hlow.codegen.call_site import REPORT_FAILURE, CallSite
from hlow.codegen.kernels import External, Kernel, Status, Task
from hlow.codegen.simd.library.exchange import exchange_kernel
from hlow.codegen.simd.library.lapack.kernel import lapack_kernel
from hlow.hlo.custom_calls import BUILT_IN_TARGETS, EXCHANGE, UNINITIALISED, aliased_results
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.kernel.ir import I32, POINTER, VOID, Unit


def custom_call_kernel(unit: Unit, node: Node) -> Kernel:
    if node.attrs["target"] == UNINITIALISED:
        return Kernel()
    if node.attrs["target"] == EXCHANGE:
        return exchange_kernel(unit, node)
    if node.attrs["target"] in BUILT_IN_TARGETS:
        return lapack_kernel(unit, node)
    return _user_kernel(unit, node)


def _user_kernel(unit: Unit, node: Node) -> Kernel:
    """Calls int f(const void *const *operands, void *const *results) on the caller's thread."""
    kernel = Kernel(updates=aliased_results(node))
    task = Task(unit, "custom_call", node, kernel)
    call = CallSite.of(node)
    site = task.table(call.encode())
    operand_count = sum(len(leaves(operand.shape)) for operand in node.operands)
    inputs = [*map(task.operand, range(operand_count)), *map(task.table, call.attributes_for_c())]
    results = [task.result(n) for n in range(len(leaves(node.shape)))]
    slots = task.local(POINTER, 1 + len(inputs) + len(results))
    for position, address in enumerate([site, *inputs, *results]):
        task.store(address, slots, position)
    function = task.resource(External("user", node.attrs["target"]))
    status = task.call_pointer(
        function, I32, task.offset(slots, 1, POINTER), task.offset(slots, 1 + len(inputs), POINTER)
    )
    with task.if_(status.ne(0), unlikely=True):
        task.call_pointer(task.resource(REPORT_FAILURE), VOID, site, status)
        task.store(task.constant(1, I32), task.resource(Status()))
    task.launch()
    return kernel
