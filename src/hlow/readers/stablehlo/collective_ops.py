"""Handlers of collectives, and of the manual computations that `shard_map` and `pmap` wrap them in."""

from __future__ import annotations

import re
from typing import Any, cast

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Groups
from hlow.hlo.collectives import COLLECTIVES, Mesh, as_groups, devices_named, rank_groups
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Attrs, Devices, Node
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.hlo.verifier import infer_shape
from hlow.readers.shards import Axes, Sharding, shard, whole
from hlow.readers.stablehlo.attributes import Attributes
from hlow.readers.stablehlo.region_ops import combiner_of, run_region
from hlow.readers.stablehlo.translate import ModuleScope, OpSite, checked, handles
from hlow.readers.stablehlo.tree import Operation

_MESH_AXIS = re.compile(r'"([^"]*)"\s*=\s*(\d{1,9})')
_AXIS_USE = re.compile(r'"([^"]*)"(?::\((\d{1,9})\)(\d{1,9}))?')
_SHARDING = re.compile(r'@("[^"]*"|[\w$.-]+)\s*,\s*\[((?:"[^"]*"|[^]"])*)\]')
_DIMENSION = re.compile(r'\{((?:"[^"]*"|[^}"])*)\}')


def _mesh(context: ModuleScope, name: str) -> Mesh:
    text = context.meshes.get(name.strip('"'))
    if text is None:
        raise ShapeError(f"the mesh @{name} is not defined")
    axes, _, devices = text.partition("device_ids")
    order = [int(word) for word in re.findall(r"\d{1,9}", devices)] or None
    return Mesh([(axis, int(size)) for axis, size in _MESH_AXIS.findall(axes)], order)


def _device_number(context: ModuleScope, opcode: str) -> Node:
    is_alone = context.devices[opcode == "partition-id"] == 1
    return build.constant(0, dtypes.U32) if is_alone else checked(ops.BY_NAME[opcode], ArrayShape(dtypes.U32))


@handles("replica_id", "partition_id")
def _own_number(site: OpSite) -> Node:
    return _device_number(site.context, site.opcode)


def _groups(context: ModuleScope, attrs: Attributes, key: str) -> Groups:
    value = attrs.get(key)
    if isinstance(value, Attributes):
        parts = [(axis.string("name"), axis.record("sub_axis_info")) for axis in value.records("axes")]
        axes = [(name, p.integer("pre_size", default=1), p.integer("size", default=0)) for name, p in parts]
        return _mesh(context, value.string("mesh")).groups(axes)
    flat = attrs.integers(key, default=())
    if not flat:
        return ()
    height = len(value) if isinstance(value, list) else (attrs.literal(key).shape.dims or (1,))[0]
    require(len(flat) % height == 0, f"the rows of '{key}' differ in length")
    rows = np.reshape(flat, (height, -1)).tolist()
    return as_groups([n for n in row if n >= 0] for row in rows)  # Short groups are padded with -1.


def _participants(context: ModuleScope, opcode: str, attrs: Attributes) -> Attrs:
    key = "source_target_pairs" if opcode == "collective-permute" else "replica_groups"
    channel = attrs.record("channel_handle").integer("handle", default=0)
    stated: Attrs = {"groups": _groups(context, attrs, key), "channel_id": channel}
    if "use_global_device_ids" in ops.BY_NAME[opcode].defaults:
        stated["use_global_device_ids"] = attrs.flag("use_global_device_ids")
    return stated


def devices_named_in(context: ModuleScope, operations: list[Operation]) -> Devices:
    """For a module that does not say how many it has."""
    counts = [Devices()]
    for operation in operations:
        form = operation.form
        counts += [devices_named_in(context, region.operations) for region in form.regions]
        if (opcode := form.name.replace("_", "-")) in COLLECTIVES:
            try:
                counts.append(devices_named(opcode, _participants(context, opcode, form.attrs)))
            except ShapeError as problem:
                raise context.blame(operation, problem) from None
    return Devices(*map(max, zip(*counts)))


def _collective(site: OpSite, opcode: str, x: Node, shape: Shape, **attrs: Any) -> Node:
    stated = _participants(site.context, opcode, site.attrs)
    if not isinstance(shape, ArrayShape):
        raise ShapeError("its results must be tensors")
    if site.context.devices.count == 1:
        groups = stated["groups"]
        require(all(not any(group) for group in groups), "it names other devices, but the module has one")
        sends_nothing = opcode == "collective-permute" and not groups
        return build.full_like(x, 0) if sends_nothing else build.convert(x, shape.dtype)
    rank_groups(opcode, stated, site.context.devices)  # Lowering would refuse them too, but knows no line.
    x = build.convert(x, shape.dtype)
    op, attrs = ops.BY_NAME[opcode], {**stated, **attrs}
    return checked(op, infer_shape(op, [x], cast(Attrs, attrs), shape), x, **attrs)


def _each(site: OpSite, opcode: str, **attrs: Any) -> list[Node]:
    count = len(site.arrays()) - site.attrs.flag("has_dynamic_root")
    require(len(site.types) == count, "it must have one result for each operand")
    require(count == len(site.operands) or site.context.devices.count == 1, "its root must be fixed")
    return [_collective(site, opcode, x, shape, **attrs) for x, shape in zip(site.operands, site.types)]


@handles("all_reduce")
def _all_reduce(site: OpSite) -> list[Node]:
    is_alone = site.context.devices.count == 1
    return _each(site, "all-reduce", to_apply=None if is_alone else combiner_of(site))


@handles("reduce_scatter")
def _reduce_scatter(site: OpSite) -> list[Node]:
    return _each(
        site, "reduce-scatter", dimension=site.attrs.integer("scatter_dimension"), to_apply=combiner_of(site)
    )


@handles("collective_reduce", "cross-replica-sum")
def _rare_reduction(site: OpSite) -> list[Node]:
    require(site.context.devices.count == 1, "it is supported on one device only")
    return _each(site, "all-reduce")


@handles("all_gather")
def _all_gather(site: OpSite) -> list[Node]:
    return _each(site, "all-gather", dimension=site.attrs.integer("all_gather_dim"))


@handles("collective_broadcast", "collective_permute")
def _passing_on(site: OpSite) -> list[Node]:
    return _each(site, site.opcode)


@handles("all_to_all")
def _all_to_all(site: OpSite) -> list[Node]:
    split, concat, count = (
        site.attrs.integer(key) for key in ("split_dimension", "concat_dimension", "split_count")
    )
    results = []
    for x in site.arrays():
        fits = 0 <= split < x.rank and 0 <= concat < x.rank and count > 0 and x.dims[split] % count == 0
        require(fits, f"it cannot split dimension {split} of {x.shape} in {count}")
        exchanged = _collective(site, "all-to-all", x, x.shape, dimensions=(split,))
        results.append(build.merge_axes(build.split_axis(exchanged, split, count), split, concat))
    return results


def _shardings(site: OpSite, key: str, count: int) -> list[Sharding]:
    """For each array, its mesh and the manual axes that cut each of its dimensions."""
    value, manual = site.attrs.get(key, []), site.attrs.get("manual_axes", "")
    if isinstance(manual, Attributes):  # the pretty form, {"x", "y"}, parses as a dictionary
        names = list(manual)
    else:
        names = [name for name, _, _ in _AXIS_USE.findall(str(manual))]

    def manual_axes(dimension: str) -> Axes:
        uses = _AXIS_USE.findall(dimension)
        return [(name, int(before or 1), int(size or 0)) for name, before, size in uses if name in names]

    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    found = [
        Sharding(_mesh(site.context, mesh), list(map(manual_axes, _DIMENSION.findall(dimensions))))
        for mesh, dimensions in _SHARDING.findall(text)
    ]
    require(len(found) == count, f"'{key}' must have one sharding for each array")
    devices = site.context.devices.count
    for mesh, axes in found:
        is_empty = not mesh.axes  # It stands for any mesh.
        require(
            is_empty or mesh.size == devices, f"its mesh has {mesh.size} devices, and the module {devices}"
        )
        mesh.groups([axis for each in axes for axis in each])  # None may cut two dimensions.
    return found


@handles("sdy.manual_computation")
def _manual_computation(site: OpSite) -> list[Node]:
    (region,), devices = site.regions(1), site.context.devices
    if devices.count == 1:
        return run_region(site, site.operands)
    require(devices.replicas == 1, "it cannot be combined with replicas")
    inputs = _shardings(site, "in_shardings", len(site.operands))
    device = _device_number(site.context, "partition-id")
    shards = [shard(x, a.shape, how, device) for x, a, how in zip(site.operands, region.arguments, inputs)]
    results = run_region(site, shards)
    return [whole(x, how) for x, how in zip(results, _shardings(site, "out_shardings", len(results)))]
