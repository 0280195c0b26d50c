"""Refuses the ops in which the bridge is known to take a bound for a size that the data sets.

`jit_compile=True` gives wrong answers for them, in silence. The HLO no longer says what was meant, so this
reads the names and the `<=` marks in the bridge's proto, beside the graph.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from hlow.errors import HlowError
from hlow.readers.proto.schema import message_class

# By the start of an op's type: the dimensions of an operand that it misreads.
_WHOLE_AXES = {
    "MatrixDiagPart": slice(-2, None),
    "MatrixSetDiag": slice(-2, None),
    "MatrixDiag": slice(-1, None),
    "Resize": slice(1, 3),
    "AvgPool": slice(1, None),
}
# These are wrong only along the axis that they cut or shift.
_CUTTING = ("Roll", "MirrorPad", "Cumsum", "Cumprod")


def graph_nodes(function: Any) -> list[Any]:
    """Its own, and those of the functions that it calls."""
    graph = function.graph.as_graph_def(add_shapes=True)
    return [*graph.node, *(node for callee in graph.library.function for node in callee.node_def)]


def check_sizes_are_followed(function: Any, proto: bytes, origin: str) -> None:
    for op_type, name in _misread(graph_nodes(function), message_class("Module").FromString(proto)):
        raise HlowError(
            f"{origin}: TensorFlow's bridge gets {op_type} ({name}) wrong along a size that the data sets, "
            "as it takes the bound for that size. Spell it with tf.shape, or apply it before the size is set"
        )


def _misread(nodes: list[Any], module: Any) -> Iterator[tuple[str, str]]:
    by_name = {node.name: node for node in nodes}
    varying = set()  # the names of the ops that give such an array
    for computation in module.computations:
        shapes = {each.id: each.shape for each in computation.instructions}
        for each in computation.instructions:
            op_type, name = each.metadata.op_type, _name_in(by_name, each.metadata.op_name)
            varying |= {name} if any(each.shape.is_dynamic_dimension) else set()
            operands = [shapes[number] for number in each.operand_ids if number in shapes]
            axes = next((axes for start, axes in _WHOLE_AXES.items() if op_type.startswith(start)), slice(0))
            is_wrong = any(any(x.is_dynamic_dimension[axes]) for x in operands)
            if op_type.startswith("AvgPool") and name in by_name:  # It miscounts only padded windows.
                is_wrong &= by_name[name].attr["padding"].s != b"VALID"
            if op_type in _CUTTING or (op_type == "StridedSlice" and _counts_from_the_end(by_name, name)):
                is_wrong = bool(operands) and _cuts_a_varying_axis(each, operands[0], op_type in _CUTTING)
            if is_wrong:
                yield op_type, name
    for node in nodes:  # Its HLO is a constant, with no operand.
        if node.op == "OnesLike" and _source(by_name, node.input[0]) in varying:
            yield node.op, node.name


def _name_in(by_name: dict[str, Any], path: str) -> str:
    """A node's name, without those of the calls that lead to it."""
    while path not in by_name and "/" in path:
        path = path.partition("/")[2]
    return path


def _source(by_name: dict[str, Any], tensor: str) -> str:
    name = tensor.partition(":")[0]
    seen = set()  # Two functions may each have a node of one name.
    while name in by_name and by_name[name].op == "Identity" and name not in seen:
        seen.add(name)
        name = by_name[name].input[0].partition(":")[0]
    return name


def _counts_from_the_end(by_name: dict[str, Any], name: str) -> bool:
    node = by_name.get(name)
    begin = by_name.get(_source(by_name, node.input[1])) if node and node.op == "StridedSlice" else None
    return bool(begin and begin.op == "Const" and (tf.make_ndarray(begin.attr["value"].tensor) < 0).any())


def _cuts_a_varying_axis(instruction: Any, operand: Any, at_either_end: bool) -> bool:
    bounds = [
        (axis, size)
        for axis, size in enumerate(operand.dimensions)
        if any(operand.is_dynamic_dimension[axis : axis + 1])
    ]
    if instruction.opcode == "dynamic-slice":
        return at_either_end and any(instruction.dynamic_slice_sizes[axis] < size for axis, size in bounds)
    ranges = instruction.slice_dimensions
    return bool(ranges) and any(
        ranges[axis].start or (at_either_end and ranges[axis].limit < size) for axis, size in bounds
    )
