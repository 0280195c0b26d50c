"""The devices of a collective, from each of the forms that an instruction's message may have them in."""

from __future__ import annotations

from typing import Any

from hlow.errors import HlowError
from hlow.hlo.attributes import Groups
from hlow.hlo.collectives import as_groups, iota_order
from hlow.readers.proto.meshes import groups_over_mesh


def read_groups(instruction: Any, key: str) -> Groups:
    groups = _stated_groups(instruction, key)
    if (least := min((number for group in groups for number in group), default=0)) < 0:
        raise HlowError(f"its {key} name the device {least}")
    return groups


def _stated_groups(instruction: Any, key: str) -> Groups:
    if key == "source_target_pairs":
        return tuple((pair.source, pair.target) for pair in instruction.source_target_pairs)
    devices = instruction.collective_device_list
    try:
        if instruction.mesh_axes_replica_group_list:
            return groups_over_mesh(instruction.mesh_axes_replica_group_list)
        for iota in (instruction.iota_collective_device_list, devices.iota_replica_group_list):
            if iota.num_replica_groups:
                order = iota_order(list(iota.iota_reshape_dims), list(iota.iota_transpose_perm))
                return as_groups(order.reshape(iota.num_replica_groups, iota.num_devices_per_group).tolist())
    except ValueError as error:
        raise HlowError(f"cannot read its replica groups: {error}") from None
    return as_groups(group.replica_ids for group in instruction.replica_groups or devices.replica_groups)


def write_groups(instruction: Any, key: str, groups: Groups) -> None:
    for group in groups:
        if key == "replica_groups":
            instruction.replica_groups.add(replica_ids=group)
        elif len(group) == 2:
            instruction.source_target_pairs.add(source=group[0], target=group[1])
        else:
            raise HlowError(f"{list(group)} is not a pair of a source and a target")
