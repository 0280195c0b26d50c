"""The attributes of a typed custom call, which `backend_config` holds as an MLIR dictionary."""

from __future__ import annotations

import re
import struct
from typing import Any

from hlow.errors import HlowError
from hlow.hlo.ir import Node
from hlow.hlo.limits import MAX_TUPLE_DEPTH
from hlow.hlo.notation import STRING_PATTERN, unquote_mlir

EXCHANGE = "hlow_exchange"  # the target that collectives are lowered to
CLAIMED = "hlow_claimed"  # the backend_config of a call to one of a back end's own routines
UNINITIALISED = "AllocateBuffer"  # the target that gives an array of any value
DCE_SINK = "dce_sink"  # JAX's way to keep a value from being optimised away. It gives nothing.
# XLA's own factorisations, which it expands for any device.
QR, HOUSEHOLDER_PRODUCT = "Qr", "ProductOfElementaryHouseholderReflectors"
LU, EIGH = "LuDecomposition", "Eigh"
# Before Shardy, these marked the borders of a manual computation. The way in follows a `Sharding` call that
# says how the array is cut, and the way out says so itself.
FULL_TO_SHARD, SHARD_TO_FULL = "SPMDFullToShardShape", "SPMDShardToFullShape"
SHARD_BORDERS = (FULL_TO_SHARD, SHARD_TO_FULL, "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape")
# These targets say where or how a value is kept, which means nothing on one device with one memory.
ANNOTATIONS = (
    *SHARD_BORDERS,
    "Sharding",
    "xla.sdy.FuncResultSharding",
    "annotate_device_placement",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
)

_TOKEN = re.compile(rf"{STRING_PATTERN}|[-+]?\d[\w.]*(?:(?<=[eE])[-+]\d+)?|[\w.$#!]+|\S")
_WORDS = {"true": True, "false": False, "unit": True}
_FLOAT_FORMATS = {"f16": ">e", "f32": ">f", "f64": ">d"}


def decode_config(node: Node) -> dict[str, Any]:
    """`{uplo = 76 : ui8, sizes = array<i64: 1, 2>}` gives {"uplo": 76, "sizes": [1, 2]}.

    Values are bools, ints, floats, strings, lists and dictionaries. An empty config has no attributes.
    """
    text = node.attrs["backend_config"]
    if not text.strip():
        return {}
    reader = _Reader(text)
    try:
        reader.expect("{")
        config = reader.dictionary(0)
        reader.expect("")
    except (ValueError, struct.error, OverflowError) as error:
        raise HlowError(
            f"custom call {node.attrs['target']!r}: cannot read the attributes {text[:200]!r}: {error}"
        ) from None
    return config


def eigh_options(node: Node) -> tuple[bool, bool]:
    """Whether to read the lower triangle, and whether to sort. The other two bound XLA's iteration."""
    text = node.attrs["backend_config"]
    if not (options := re.fullmatch(r"([01]), *([01]),[^,]+,[^,]+", text)):
        raise HlowError(f"expected the options lower,sort,sweeps,tolerance, not {text[:100]!r}")
    return options[1] == "1", options[2] == "1"


class _Reader:
    def __init__(self, text: str) -> None:
        self.tokens = _TOKEN.findall(text)[::-1]

    def take(self) -> str:
        if not self.tokens:
            raise ValueError("they end too soon")
        return self.tokens.pop()

    def accept(self, token: str) -> bool:
        if self.tokens[-1:] != [token]:
            return not token and not self.tokens
        self.tokens.pop()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise ValueError(f"expected {token or 'the end'}")

    def dictionary(self, depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        while not self.accept("}"):
            key = self.take()
            name = unquote_mlir(key) if key.startswith('"') else key
            entries[name] = self.value(depth + 1) if self.accept("=") or self.accept(":") else True
            self.accept(",")
        return entries

    def values(self, end: str, depth: int, element_type: str = "") -> list[Any]:
        items = []
        while not self.accept(end):
            items.append(self.value(depth + 1, element_type))
            self.accept(",")
        return items

    def value(self, depth: int, type_name: str = "") -> Any:
        if depth > MAX_TUPLE_DEPTH:
            raise ValueError("they are nested too deeply")
        token = self.take()
        if token == "{":
            return self.dictionary(depth)
        if token == "[":
            return self.values("]", depth, type_name)
        if token == "array":
            self.expect("<")
            element_type = self.take()
            self.accept(":")
            return self.values(">", depth, element_type)
        if token == "dense":
            return self.dense(depth)
        if token.startswith('"'):
            return unquote_mlir(token)
        if token in _WORDS:
            return _WORDS[token]
        if token[0] in "+-0123456789":
            return _number(token, self.take() if self.accept(":") else type_name)
        return token + self.bracketed()  # a type, or another dialect's attribute

    def bracketed(self) -> str:
        text, depth = "", 0
        while depth or (not text and self.tokens[-1:] == ["<"]):
            token = self.take()
            depth += (token == "<") - (token == ">" and not text.endswith("-"))
            text += token
        return text

    def dense(self, depth: int) -> Any:
        """The elements of `dense<...> : tensor<...>`. One value stays one value, whatever the shape."""
        elements = self.bracketed()
        self.expect(":")
        self.take()
        element_type = self.bracketed().strip("<>").rpartition("x")[2]
        return _Reader(elements[1:-1] or "[]").value(depth + 1, element_type)


def _number(token: str, type_name: str) -> int | float:
    if "0x" not in token:
        return float(token) if re.search("[.eE]", token) or type_name in _FLOAT_FORMATS else int(token)
    if type_name not in _FLOAT_FORMATS:
        return int(token, 16)
    layout = _FLOAT_FORMATS[type_name]
    return struct.unpack(layout, int(token, 16).to_bytes(struct.calcsize(layout)))[0]
