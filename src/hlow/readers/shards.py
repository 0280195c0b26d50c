"""The way into and out of a manual computation, such as the body of a `shard_map`.

Outside it every device holds whole arrays. It takes its shards of them on the way in, and gathers the others'
on the way out.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.collectives import Mesh, device_order
from hlow.hlo.custom_calls import SHARD_TO_FULL
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Attrs, Devices, Node
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.hlo.text.notation import read_ints

Axes = list[tuple[str, int, int]]

_TILES = re.compile(r"\{devices=\[(\d{1,9}(?:,\d{1,9})*)\](?:<=)?([\d,\[\]T()]+)[^\d]*\}")


class Sharding(NamedTuple):
    mesh: Mesh
    axes: list[Axes]  # those that cut each dimension


def shard(x: Node, shape: Shape, sharding: Sharding, device: Node) -> Node:
    if x.shape == shape:
        return x
    places = [sharding.mesh.coordinates(each) for each in sharding.axes]
    if x.is_tuple or not isinstance(shape, ArrayShape) or len(places) != shape.rank:
        raise ShapeError("a sharding does not fit")
    dims = tuple(size * count for size, (_, count) in zip(shape.dims, places))
    require(x.dims == dims, "a sharding does not fit")
    tables = (build.constant(place * size, dtypes.S64) for size, (place, _) in zip(shape.dims, places))
    starts = [build.reshape(build.make(ops.DYNAMIC_SLICE, table, device, sizes=(1,)), ()) for table in tables]
    return build.make(ops.DYNAMIC_SLICE, x, *starts, sizes=shape.dims)


def whole(x: Node, sharding: Sharding) -> Node:
    mesh, axes = sharding
    require(not any(axes) or not x.is_tuple and len(axes) == x.rank, "a sharding does not fit")
    for dimension, groups in enumerate(map(mesh.groups, axes)):
        if len(groups[0]) > 1:
            dims = tuple(size * (len(groups[0]) if d == dimension else 1) for d, size in enumerate(x.dims))
            among: Attrs = {"groups": groups, "channel_id": 1, "use_global_device_ids": True}
            x = build.instruction(
                "all-gather", x, shape=ArrayShape(x.dtype, dims), dimension=dimension, **among
            )
    return x


def tiles_of(text: str) -> Mesh | None:
    """XLA's `{devices=[2,1,2]<=[4] last_tile_dim_replicate}`, as a mesh with an axis for each number."""
    if not (tiles := _TILES.fullmatch("".join(text.split()))):
        return None
    counts = read_ints(f"{{{tiles[1]}}}")
    return Mesh([(str(axis), count) for axis, count in enumerate(counts)], device_order(tiles[2]))


def across_border(target: str, x: Node, shape: Shape, whole_sharding: str, devices: Devices) -> Node | None:
    """What FULL_TO_SHARD or SHARD_TO_FULL gives. None unless the sharding tiles just these devices."""
    mesh = tiles_of(whole_sharding)
    if x.is_tuple or not mesh or devices != (1, mesh.size):
        return None
    sharding = Sharding(mesh, [[(str(dimension), 1, 0)] for dimension in range(x.rank)])
    if target == SHARD_TO_FULL:
        return whole(x, sharding)
    return shard(x, shape, sharding, build.instruction("partition-id", shape=ArrayShape(dtypes.U32)))
