"""Replica groups and shardings that a proto gives in terms of a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from hlow.hlo.collectives import Groups, Mesh, device_order
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.readers.proto.messages import Messages
from hlow.readers.shards import Axes, Sharding

_REPLICATED, _TILED = 0, 3  # in OpSharding.Type
_MESSAGES = Messages(
    {
        "Groups": "mesh=1:Mesh axes=2:*AxisUse",
        "Mesh": "axes=1:*Axis devices=2:* iota=3:Iota",
        "Axis": "size=2",
        "Iota": "dims=1:* order=2:*",
        "AxisUse": "index=1 part=2:Part",
        "Part": "before=1 size=2",
        "Sharding": "type=1 tiles=3:* devices=4:* subgroups=8:* dims=9:* order=10:* named=14:Named",
        "Named": "mesh=2:Mesh dimensions=3:*Dimension unreduced=5:*AxisUse manual=7:*AxisUse",
        "Dimension": "axes=1:*AxisUse",
    }
)


def _mesh(sizes: Sequence[int], devices: Sequence[int], iota: Any) -> Mesh:
    """Its axes are named by their numbers."""
    require(min([*sizes, *iota.dims], default=0) >= 0, "its mesh has a negative size")
    if iota.dims:
        dims, order = (",".join(map(str, row)) for row in (iota.dims, iota.order))
        devices = device_order(f"[{dims}]T({order})" if order else f"[{dims}]")
    return Mesh([(str(number), size) for number, size in enumerate(sizes)], list(devices) or None)


def _named_mesh(message: Any) -> Mesh:
    return _mesh([axis.size for axis in message.axes], message.devices, message.iota)


def _axes(uses: Sequence[Any]) -> Axes:
    require(all(min(use.part.before, use.part.size) >= 0 for use in uses), "an axis has a negative size")
    return [(str(use.index), use.part.before or 1, use.part.size) for use in uses]


def groups_over_mesh(data: bytes) -> Groups:
    """From a MeshAxesReplicaGroupListProto."""
    try:
        message = _MESSAGES["Groups"].FromString(data)
    except DecodeError:
        raise ShapeError("its replica groups are damaged") from None
    return _named_mesh(message.mesh).groups(_axes(message.axes))


def read_sharding(data: bytes, rank: int) -> Sharding | None:
    """From an OpSharding that XLA has written. None if every device has the whole array."""
    message = _MESSAGES["Sharding"].FromString(data)
    named = message.named
    is_on_one_device = len(named.mesh.devices) == 1 or message.type not in (_REPLICATED, _TILED)
    is_partial = named.unreduced or named.manual or set(message.subgroups) - {_REPLICATED}
    require(not is_on_one_device and not is_partial, "an array is neither replicated nor cut into tiles")
    if named.dimensions:
        return Sharding(_named_mesh(named.mesh), [_axes(each.axes) for each in named.dimensions])
    if message.tiles:
        return Sharding(
            _mesh(message.tiles, message.devices, message), [[(str(n), 1, 0)] for n in range(rank)]
        )
    return None
