"""What a kernel that calls a user's function and the run time agree on."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hlow.codegen.kernels import External
from hlow.hlo import dtypes
from hlow.hlo.custom_calls import aliased_results
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.hlo.text.notation import to_bytes
from hlow.kernel.ir import POINTER
from hlow.kernel.structs import Field, Struct

# void report(operands, int status), for a user's function that returned a nonzero status.
REPORT_FAILURE = External("user-failure", "report")


class CallHeader(Struct):
    """It lies just before the list of a call's operands."""

    site = Field(POINTER)
    run = Field(POINTER)  # a `RunRecord`
    failure = Field(POINTER)  # the function's to set, if it has more to say than a status


class CallSite(NamedTuple):
    """What the run time must know of a user's call."""

    target: str
    instruction: str
    operands: tuple[Shape, ...]
    result: Shape
    config: str
    api_version: str
    layouts: tuple[tuple[int, ...], ...]  # minor to major, for the operands' arrays and then the results'
    aliases: tuple[tuple[int, ...], ...]  # each a result and its operand, counting arrays
    kernel: str  # tells apart calls that are alike and have no names, since each may have a state

    @staticmethod
    def of(node: Node, kernel: str = "") -> CallSite:
        attrs, operands = node.attrs, tuple(x.shape for x in node.operands)
        layouts = []
        for shape, given in zip(operands, attrs["operand_layouts"] or [()] * len(operands)):
            layout = given if isinstance(shape, ArrayShape) else None
            layouts += [replace(leaf, layout=layout).minor_to_major for leaf in leaves(shape)]
        # Without constraints, a result's layout is only what some compiler chose.
        is_constrained = attrs["operand_layouts"] is not None
        results = [leaf if is_constrained else replace(leaf, layout=None) for leaf in leaves(node.shape)]
        layouts += [leaf.minor_to_major for leaf in results]
        return CallSite(
            attrs["target"],
            node.name,
            operands,
            node.shape,
            attrs["backend_config"],
            attrs["api_version"],
            tuple(layouts),
            tuple(aliased_results(node).items()),
            kernel,
        )

    @property
    def is_typed(self) -> bool:
        """Whether the config holds attributes, and is not just text."""
        return self.api_version == "API_VERSION_TYPED_FFI"

    @property
    def operand_arrays(self) -> list[ArrayShape]:
        return leaves(TupleShape(self.operands))

    @property
    def result_arrays(self) -> list[ArrayShape]:
        return leaves(self.result)

    def describe(self) -> str:
        return f"the custom call {self.target!r}" + (f" at {self.instruction}" if self.instruction else "")

    def attributes(self) -> dict[str, Any]:
        if self.is_typed:
            # Most programs that come from the cache need no parser.
            from hlow.readers.stablehlo.call_attributes import read_attributes

            return read_attributes(self.config, self.target)
        return {"backend_config": self.config} if self.config else {}

    def attributes_for_c(self) -> list[bytes]:
        """What the pointers after the operands' point to."""
        return _flattened(self.attributes())

    def encode(self) -> str:
        shapes = _shape_to_json(TupleShape(self.operands)), _shape_to_json(self.result)
        return json.dumps([self.target, self.instruction, *shapes, *self[4:]])

    @staticmethod
    def decode(text: str) -> CallSite:
        target, instruction, operands, result, config, api_version, layouts, aliases, kernel = json.loads(
            text
        )
        shapes = tuple(map(_shape_from_json, operands)), _shape_from_json(result)
        tables = tuple(map(tuple, layouts)), tuple(map(tuple, aliases))
        return CallSite(target, instruction, *shapes, config, api_version, *tables, kernel)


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
