"""Where each device keeps only its own part of an all-reduce, sends it no more than that.

    dynamic-slice(all-reduce(x), position * size)    ->    reduce-scatter(x)

XLA's partitioner writes the gradient of a sharded weight in the first way.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.collectives import rank_groups
from hlow.hlo.inference.arrays import ShapeError
from hlow.hlo.ir import Computation, Devices, Node, post_order
from hlow.passes.cse import cse_key
from hlow.passes.fold import FOLDABLE, SIZE_LIMIT
from hlow.passes.fusion.replacing import replace_nodes
from hlow.reference import evaluate_node


class _RankValues:
    """Works out, for every rank, the integers that depend on nothing but the rank."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._values: dict[Node, list[Any] | None] = {}
        self._by_key: dict[Any, list[Any] | None] = {}  # Each slice has its own copy of the same arithmetic.
        self._seen: set[Node] = set()

    def of(self, root: Node) -> list[Any] | None:
        for node in post_order([root], self._seen):
            operands = [self._values[x] for x in node.operands]
            is_integer = not node.is_tuple and (node.dtype.is_integer or node.dtype.kind == "pred")
            if not is_integer or node.array.size > SIZE_LIMIT or any(x is None for x in operands):
                self._values[node] = None
                continue
            if (key := cse_key(node, tuple(map(id, operands)))) not in self._by_key:
                self._by_key[key] = self._evaluated(node, operands)
            self._values[node] = self._by_key[key]
        return self._values[root]

    def _evaluated(self, node: Node, operands: list[Any]) -> list[Any] | None:
        count, partitions = self._devices.count, self._devices.partitions
        if node.op in ops.DEVICE_NUMBERS:
            return [
                np.array(divmod(n, partitions)[node.op is ops.PARTITION_ID], np.uint32) for n in range(count)
            ]
        if node.op is ops.CONSTANT:
            return None if node.attrs["value"] is None else [node.value] * count
        if node.op not in FOLDABLE and node.op not in (ops.IOTA, ops.BROADCAST):
            return None
        return [evaluate_node(node, [x[rank] for x in operands]) for rank in range(count)]


def scatter_own_parts(computation: Computation, devices: Devices) -> Computation:
    if not {ops.ALL_REDUCE, ops.DYNAMIC_SLICE} <= computation.ops:
        return computation
    values = _RankValues(devices)

    def axis_of(part: Node, total: Node) -> int | None:
        """The one along which it cuts the total evenly among each group, in the group's order."""
        if part.op is not ops.DYNAMIC_SLICE or total in part.operands[1:]:
            return None
        axes = [d for d in range(part.rank) if part.dims[d] != total.dims[d]]
        if len(axes) != 1 or (starts := values.of(part.operands[1 + axes[0]])) is None:
            return None
        size, whole = part.dims[axes[0]], total.dims[axes[0]]
        for group in rank_groups(total.op.name, total.attrs, devices):
            if [int(starts[rank]) for rank in group] != [n * size for n in range(len(group))]:
                return None
            if size * len(group) != whole:
                return None
        return axes[0]

    axes: dict[Node, int] = {}  # by the slice
    for total in computation.nodes_of([ops.ALL_REDUCE]):
        if total.is_tuple or total is computation.root:
            continue
        with suppress(ShapeError):  # Lowering will say where its groups are wrong.
            found = {axis_of(user, total) for user in computation.users[total]}
            if len(found) == 1 and (axis := found.pop()) is not None:
                axes.update(dict.fromkeys(computation.users[total], axis))
    scattered: dict[Node, Node] = {}

    def scatter(part: Node, operands: list[Node]) -> Node:
        if (total := part.operands[0]) not in scattered:
            attrs: Any = {**total.attrs, "dimension": axes[part]}
            scattered[total] = build.make(ops.REDUCE_SCATTER, *operands, shape=part.shape, **attrs)
        return scattered[total]

    return replace_nodes(computation, {part: part.operands[0].operands for part in axes}, scatter)
