"""A custom call to a scalar function in device bitcode applies it to each element."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlow.codegen.call_site import CallSite
from hlow.codegen.simt.generator import GridGenerator
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.errors import HlowError
from hlow.hlo.ir import Node
from hlow.kernel.formats import storage_type
from hlow.kernel.ir import I64, Unit

_THREADS = 256


def _elementwise_kernel(unit: Unit, node: Node) -> GridKernel:
    name, arrays = node.attrs["target"], (*node.operands, node)
    if any(x.is_tuple for x in arrays) or any(
        x.dims != node.dims or x.dtype.bits < 32 or x.dtype.is_complex for x in arrays
    ):
        raise HlowError(
            f"the device function {name} is applied to each element: its operands and its one result must "
            "have equal dimensions, and real types of 32 or 64 bits"
        )
    if (call := CallSite.of(node)).is_typed and call.attributes():
        raise HlowError(f"the device function {name} cannot be given attributes; pass them as operands")
    kernel, size = GridKernel(), math.prod(node.dims)
    if size:
        b = GridTask(unit, f"apply_{name}", node, kernel, _THREADS)
        index = b.resize(b.block_id, I64, False) * _THREADS + b.resize(b.thread_id, I64, False)
        with b.if_(index < size):
            xs = [b.load(storage_type(x.dtype), b.operand(n), index) for n, x in enumerate(node.operands)]
            b.store(b.call_intrinsic(name, storage_type(node.dtype), *xs), b.result(), index)
        b.launch(-(-size // _THREADS))
    return kernel


class GeneratorWithFunctions(GridGenerator):
    def __init__(self, unit: Unit, is_device_function: Callable[[Node], bool]) -> None:
        super().__init__(unit)
        self._is_device_function = is_device_function

    def _generate(self, node: Node) -> GridKernel:
        if self._is_device_function(node):
            return _elementwise_kernel(self.unit, node)
        return super()._generate(node)
