"""The attributes of the ops that hlow keeps as text, such as `outfeed`, from messages and into them."""

from __future__ import annotations

from typing import Any

from hlow.errors import HlowError
from hlow.hlo.ir import Node
from hlow.hlo.text.notation import BOOL, GROUPS, INT, STRING
from hlow.hlo.text.printer import show_shape
from hlow.hlo.text.syntax import Spelling
from hlow.readers import hlo_text
from hlow.readers.proto.values import read_field, read_shape, write_field, write_shape

_FIELDS = {
    key: Spelling(key, key, spelling, key)
    for key, spelling in {
        "channel_id": INT,
        "replica_groups": GROUPS,
        "is_host_transfer": BOOL,
        "infeed_config": STRING,
        "outfeed_config": STRING,
    }.items()
}


def read_attributes(instruction: Any) -> tuple[tuple[str, str], ...]:
    found = {
        key: field.notation.show(value)
        for key, field in _FIELDS.items()
        if (value := read_field(instruction, field))
    }
    if instruction.HasField("outfeed_shape"):
        found["outfeed_shape"] = show_shape(read_shape(instruction.outfeed_shape))
    return tuple(found.items())


def write_attributes(instruction: Any, node: Node) -> None:
    if node.op.name == "outfeed" and node.operands and "outfeed_shape" not in dict(node.attrs["attributes"]):
        write_shape(instruction.outfeed_shape, node.operands[0].shape)
    for key, text in node.attrs["attributes"]:
        try:
            _write_attribute(instruction, key, text)
        except (ValueError, KeyError):
            raise HlowError(f"cannot write {key}={text[:100]} of {node} into a proto") from None


def _write_attribute(instruction: Any, key: str, text: str) -> None:
    if key == "outfeed_shape":
        write_shape(instruction.outfeed_shape, hlo_text.read_shape(text))
    else:
        write_field(instruction, _FIELDS[key], _FIELDS[key].notation.read(text))
