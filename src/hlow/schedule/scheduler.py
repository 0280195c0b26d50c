"""Finds the schedule of each kernel of a fused module, once for all nodes of equal structure."""

from __future__ import annotations

import importlib
from collections.abc import Hashable
from types import ModuleType

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.passes.cse import structure
from hlow.schedule.base import Schedule
from hlow.target.gpu import Gpu
from hlow.target.machine import Machine

# Op -> its module in each of four folders. In `schedule/simd/` and `schedule/simt/` that has a function
# schedule(node, machine), and in `codegen/simd/` and `codegen/simt/` a function emit(kernel, schedule).
KERNEL_MODULES = {
    ops.FUSION: "fusion",
    ops.SORT: "library.sort",
    ops.TOPK: "library.sort",
    ops.FFT: "library.fft",
    ops.CUSTOM_CALL: "library.calls",
}


def kernel_module(package: str, node: Node, machine: Machine) -> ModuleType:
    """It is imported on first use, as most programs need none of the library."""
    if node.op not in KERNEL_MODULES:
        raise HlowError(f"no kernel for {node!r}")
    folder = "simt" if isinstance(machine, Gpu) else "simd"
    return importlib.import_module(f"{package}.{folder}.{KERNEL_MODULES[node.op]}")


def decide(node: Node, machine: Machine) -> Schedule:
    """For a node of a module that has been through the machine's passes."""
    schedule: Schedule = kernel_module("hlow.schedule", node, machine).schedule(node, machine)
    return schedule


class Schedules:
    """Nodes that one kernel serves get the same object."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._by_structure: dict[Hashable, Schedule] = {}
        self.by_node: dict[Node, Schedule] = {}

    def of(self, node: Node) -> Schedule:
        if node not in self.by_node:
            key = identity(node)
            if key not in self._by_structure:
                self._by_structure[key] = decide(node, self.machine)
            self.by_node[node] = self._by_structure[key]
        return self.by_node[node]


def identity(node: Node) -> Hashable:
    """Equal for the nodes that one kernel serves."""
    if node.op is ops.FUSION:
        return structure(node.attrs["to_apply"]), node.attrs["backend_config"]
    if node.op is ops.CUSTOM_CALL:
        return node
    return node.op, tuple(operand.shape for operand in node.operands), tuple(node.attrs.items())
