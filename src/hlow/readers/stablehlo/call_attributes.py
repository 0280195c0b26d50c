"""The attributes of a typed custom call, which `backend_config` holds as an MLIR dictionary."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from hlow.errors import HlowError
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.readers.stablehlo.attributes import AttributeParser, Scalar
from hlow.readers.stablehlo.literals import Dense
from hlow.readers.stablehlo.scanner import ELEMENT_TYPES

_TYPED_NUMBER = re.compile(r"(-?[0-9][\w.+-]*)\s*:\s*(\w+)")
_ARRAY = re.compile(r"array\s*<\s*(\w+)\s*:?([^<>]*)>")
_PYTHONS_OWN = ("i64", "f64", "index")
_MOST_ELEMENTS = 1 << 24


def read_attributes(config: str, target: str) -> dict[str, Any]:
    """The values as `jax.ffi.ffi_call` takes them.

    They are bools, strings, lists, dictionaries, ints for i64, floats for f64, and otherwise NumPy's.
    """
    parser = _TypedParser(config.strip() or "{}", "backend_config")
    try:
        attributes = parser.attribute()
        if not isinstance(attributes, dict) or parser.peek():
            raise HlowError("they must be one dictionary")
    except HlowError as error:
        raise HlowError(
            f"custom call {target!r}: cannot read the attributes {config[:200]!r}: {error}"
        ) from None
    return attributes


def decode_config(node: Node) -> dict[str, Any]:
    """`{uplo = 76 : ui8, sizes = array<i64: 1, 2>}` gives {"uplo": 76, "sizes": [1, 2]}."""
    attributes = read_attributes(node.attrs["backend_config"], node.attrs["target"])
    return {key: x.tolist() if isinstance(x, np.ndarray | np.generic) else x for key, x in attributes.items()}


class _TypedParser(AttributeParser):
    def _entry(self) -> tuple[str, Any]:
        """Without the shortcut for plain integers, which forgets their width."""
        return self.name(), self.attribute() if self.accept("=") else True

    def attribute(self) -> Any:
        if found := self.match(_ARRAY):
            count = found[2].count(",") + bool(found[2].strip())
            return self._decoded(Dense(self._shape(found[1], count), f"[{found[2]}]"))
        typed = _TYPED_NUMBER.match(self.text, self.position)
        if typed and typed[2] in ELEMENT_TYPES and typed[2] not in _PYTHONS_OWN:
            self.match(_TYPED_NUMBER)
            return self._decoded(Dense(self._shape(typed[2]), typed[1]))[()]
        value = super().attribute()
        if isinstance(value, Dense):
            return self._decoded(value)
        return dict(value) if isinstance(value, dict) else str(value) if isinstance(value, Scalar) else value

    def _shape(self, type_name: str, *dims: int) -> ArrayShape:
        if type_name not in ELEMENT_TYPES:
            raise self.error(f"the type {type_name[:40]} is not supported")
        return ArrayShape(ELEMENT_TYPES[type_name], dims)

    def _decoded(self, literal: Dense) -> np.ndarray:
        if literal.shape.size > _MOST_ELEMENTS:
            raise self.error(f"an attribute may have at most {_MOST_ELEMENTS:,} elements")
        if (array := literal.decode()) is None:
            raise self.error("its value was left out")
        return np.broadcast_to(array, literal.shape.dims)
