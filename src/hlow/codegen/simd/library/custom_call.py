"""Kernels for custom calls: LAPACK's, and those that users register."""

from __future__ import annotations

import json
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from hlow.codegen.kernels import External, Kernel, Status, Task
from hlow.codegen.simd.library import lapack
from hlow.codegen.simd.library.exchange import exchange_kernel
from hlow.hlo import dtypes, ops
from hlow.hlo.custom_calls import EXCHANGE, UNINITIALISED
from hlow.hlo.ir import Module, Node
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.hlo.text.notation import to_bytes
from hlow.kernel.ir import I32, POINTER, VOID, Unit
from hlow.readers.stablehlo.call_attributes import read_attributes

BUILT_IN_TARGETS = frozenset({*lapack.TARGETS, UNINITIALISED, EXCHANGE})

# void report(const char *call_site, int status), for a user's function that returned a nonzero status.
REPORT_FAILURE = External("user-failure", "report")


class CallSite(NamedTuple):
    """What the run time must know of a user's call. Its text is in the slot before the first operand's."""

    target: str
    instruction: str
    operands: tuple[Shape, ...]
    result: Shape
    config: str
    is_typed: bool  # The config holds attributes, and is not just text.

    @staticmethod
    def of(node: Node) -> CallSite:
        attrs, operands = node.attrs, tuple(x.shape for x in node.operands)
        is_typed = attrs["api_version"] == "API_VERSION_TYPED_FFI"
        return CallSite(attrs["target"], node.name, operands, node.shape, attrs["backend_config"], is_typed)

    def attributes(self) -> dict[str, Any]:
        if self.is_typed:
            return read_attributes(self.config, self.target)
        return {"backend_config": self.config} if self.config else {}

    def attributes_for_c(self) -> list[bytes]:
        """What the pointers after the operands' point to."""
        return _flattened(self.attributes())

    def encode(self) -> bytes:
        fields = [self.target, self.instruction, [*map(_shape_to_json, self.operands)]]
        return json.dumps([*fields, _shape_to_json(self.result), self.config, self.is_typed]).encode() + b"\0"

    @staticmethod
    def decode(text: bytes) -> CallSite:
        target, instruction, operands, result, *config = json.loads(text)
        shapes = tuple(map(_shape_from_json, operands))
        return CallSite(target, instruction, shapes, _shape_from_json(result), *config)


def _flattened(value: Any) -> list[bytes]:
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value)]
    if isinstance(value, list | tuple):
        return [leaf for element in value for leaf in _flattened(element)]
    # The zero byte ends a string, and gives an empty array an address.
    return [(to_bytes(value) if isinstance(value, str) else np.asarray(value).tobytes()) + b"\0"]


def _shape_to_json(shape: Shape) -> Any:
    if isinstance(shape, ArrayShape):
        return {"dtype": shape.dtype.name, "dims": shape.dims}
    return [_shape_to_json(element) for element in shape.elements]


def _shape_from_json(data: Any) -> Shape:
    if isinstance(data, dict):
        return ArrayShape(dtypes.BY_NAME[data["dtype"]], tuple(data["dims"]))
    return TupleShape(tuple(map(_shape_from_json, data)))


def unsupported_targets(module: Module, registered: Container[str]) -> list[str]:
    """The targets that are neither built in nor registered, in a module that has been expanded."""
    calls = (node for c in module.computations for node in c.nodes if node.op is ops.CUSTOM_CALL)
    targets = dict.fromkeys(node.attrs["target"] for node in calls)
    return [target for target in targets if target not in BUILT_IN_TARGETS and target not in registered]


def custom_call_kernel(unit: Unit, node: Node) -> Kernel:
    if node.attrs["target"] == UNINITIALISED:
        return Kernel()
    if node.attrs["target"] == EXCHANGE:
        return exchange_kernel(unit, node)
    if node.attrs["target"] in BUILT_IN_TARGETS:
        return lapack.lapack_kernel(unit, node)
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


def aliased_results(node: Node) -> dict[int, int]:
    """Result -> operand, counting arrays, for the results that start out as an operand."""
    operands = TupleShape(tuple(operand.shape for operand in node.operands))
    updates: dict[int, int] = {}
    for alias in node.attrs["output_aliases"]:
        first_result, result = _locate(node.shape, alias.output_path)
        first_operand, _ = _locate(operands, (alias.parameter, *alias.parameter_path))
        updates |= {first_result + n: first_operand + n for n in range(len(leaves(result)))}
    return updates


def _locate(shape: Shape, path: tuple[int, ...]) -> tuple[int, Shape]:
    """How many arrays come before that part of a shape, and the part."""
    before = 0
    for step in path:
        assert isinstance(shape, TupleShape)
        before += sum(len(leaves(element)) for element in shape.elements[:step])
        shape = shape.elements[step]
    return before, shape
