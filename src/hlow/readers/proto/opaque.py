"""The attributes of the ops that hlow keeps as text, such as collectives, from messages and into them."""

from __future__ import annotations

import re
from typing import Any

from hlow.errors import HlowError
from hlow.hlo.collectives import show_groups
from hlow.hlo.ir import Node
from hlow.hlo.text.notation import BOOL, INT, INTS, STRING, read_ints, show_ints
from hlow.hlo.text.printer import show_shape
from hlow.hlo.text.syntax import Spelling
from hlow.readers import hlo_text
from hlow.readers.proto.meshes import groups_over_mesh
from hlow.readers.proto.values import read_field, read_row, read_shape, write_field, write_row, write_shape

_FIELDS = {
    key: Spelling(key, key, spelling, key)
    for key, spelling in {
        "channel_id": INT,
        "dimensions": INTS,
        "use_global_device_ids": BOOL,
        "constrain_layout": BOOL,
        "is_host_transfer": BOOL,
        "infeed_config": STRING,
        "outfeed_config": STRING,
    }.items()
}
_GROUP = re.compile(r"\{[\d,]+\}")
_IOTA_GROUPS = re.compile(r"\[(\d+),(\d+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?")


def read_attributes(instruction: Any) -> tuple[tuple[str, str], ...]:
    found = {
        key: field.notation.show(value)
        for key, field in _FIELDS.items()
        if (value := read_field(instruction, field))
    }
    if instruction.mesh_axes_replica_group_list:
        found["replica_groups"] = show_groups(groups_over_mesh(instruction.mesh_axes_replica_group_list))
    devices = instruction.collective_device_list
    if groups := instruction.replica_groups or devices.replica_groups:
        found["replica_groups"] = show_groups([group.replica_ids for group in groups])
    for iota in (instruction.iota_collective_device_list, devices.iota_replica_group_list):
        count, size, dims, order = read_row(iota)
        if count:
            transposed = f"T({show_ints(order)[1:-1]})" if len(order) > 1 else ""
            found["replica_groups"] = f"[{count},{size}]<=[{show_ints(dims)[1:-1]}]{transposed}"
    if instruction.opcode.startswith("collective-permute"):
        found["source_target_pairs"] = show_groups(list(map(read_row, instruction.source_target_pairs)))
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
    compact = "".join(text.split())
    if key == "replica_groups" and (iota := _IOTA_GROUPS.fullmatch(compact)):
        dims, order = read_ints(f"{{{iota[3]}}}"), read_ints(f"{{{iota[4] or ''}}}")
        row = int(iota[1]), int(iota[2]), dims, order or tuple(range(len(dims)))
        write_row(instruction.iota_collective_device_list, row)
    elif key in ("replica_groups", "source_target_pairs") and compact.startswith("{"):
        for numbers in map(read_ints, _GROUP.findall(compact)):
            write_row(getattr(instruction, key).add(), [numbers] if key == "replica_groups" else numbers)
    elif key == "outfeed_shape":
        write_shape(instruction.outfeed_shape, hlo_text.read_shape(text))
    else:
        write_field(instruction, _FIELDS[key], _FIELDS[key].notation.read(text))
