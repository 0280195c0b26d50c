"""What a kernel that calls a user's function and the run time agree on."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import numpy as np

from hlow.codegen.kernels import External
from hlow.hlo import dtypes
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.text.notation import to_bytes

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
            # Most programs that come from the cache need no parser.
            from hlow.readers.stablehlo.call_attributes import read_attributes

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
