"""Lowers collectives to exchanges of whole blocks (`hlo/exchanges.py`), with plain HLO around them.

    all-reduce(x), two devices       ->    x + share(x)[0]
    all-gather(x), dimensions={1}    ->    merge_axes(gather(a stack that holds x), 0, 1)

Small arrays that go the same way, and do not depend on each other, travel as one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.collectives import rank_groups
from hlow.hlo.exchanges import is_exchange
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Computation, Devices, Module, Node, post_order
from hlow.hlo.rewrite import moved, rewrite_computations, successor
from hlow.passes.cse import structure
from hlow.passes.spmd.blocks import Blocks, rank_of, rows
from hlow.passes.spmd.order import ordered_effects
from hlow.passes.spmd.own_parts import scatter_own_parts
from hlow.passes.spmd.transposes import transpose_before_sending

# Copying a larger array into a shared message, and out again, takes longer than sending it apart.
_SMALL_BYTES = 1 << 14
_MESSAGE_BYTES = 1 << 18


class _Transfer(NamedTuple):
    """One array's part in a collective."""

    way: Hashable  # equal for those that may share a message
    array: Node
    is_stack: bool  # Its first axis counts the group's devices.
    send: Callable[[Node], Node]  # takes a block or a stack of any shape


def _split(x: Node, axis: int, count: int) -> Node:
    require(x.dims[axis] % count == 0, f"it cannot split dimension {axis} of {x.shape} in {count}")
    parts = build.split_axis(x, axis, count)
    return build.transpose(parts, [axis, *(d for d in range(parts.rank) if d != axis)])


def _axis(node: Node) -> int | None:
    return node.attrs.get("dimension", next(iter(node.attrs.get("dimensions", ())), None))


def _transfers(node: Node, devices: Devices) -> list[_Transfer]:
    op, arrays, axis = node.op, list(node.operands), _axis(node)
    groups = rank_groups(op.name, node.attrs, devices)
    if op is ops.COLLECTIVE_BROADCAST:
        groups = tuple((group[0], rank) for group in groups for rank in group)
    blocks, combiner = Blocks(devices.count, groups), node.attrs.get("to_apply")
    send: Callable[[Node], Node]
    if combiner:
        send = partial(
            blocks.all_reduce if op is ops.ALL_REDUCE else blocks.reduce_scatter, combiner=combiner
        )
    else:
        send = {ops.ALL_GATHER: blocks.gather, ops.ALL_TO_ALL: blocks.all_to_all}.get(op, blocks.permute)
    is_stack = op in (ops.REDUCE_SCATTER, ops.ALL_TO_ALL)
    if is_stack and axis is None:
        require(len(arrays) == blocks.width, "it needs one operand for each device of a group")
        arrays = [build.concatenate([build.reshape(x, (1, *x.dims)) for x in arrays], 0)]
    elif is_stack and axis is not None:
        arrays = [_split(x, axis, blocks.width) for x in arrays]
    way = op, groups, combiner and structure(combiner)
    return [_Transfer((way, x.dtype), x, is_stack, send) for x in arrays]


def _value(node: Node, arrived: list[Node]) -> Node:
    """The collective's, from what its transfers gave."""
    if node.op in (ops.ALL_GATHER, ops.ALL_TO_ALL):
        axis = _axis(node)
        arrived = rows(arrived[0]) if axis is None else [build.merge_axes(x, 0, axis) for x in arrived]
    value = build.tuple_(arrived) if node.is_tuple else arrived[0]
    require(value.shape == node.shape, f"it gives {value.shape} on these devices")
    return value


def _messages(transfers: list[_Transfer]) -> Iterator[list[_Transfer]]:
    small: dict[Hashable, list[_Transfer]] = {}
    for transfer in transfers:
        if 0 < transfer.array.array.nbytes <= _SMALL_BYTES:
            small.setdefault(transfer.way, []).append(transfer)
        else:
            yield [transfer]
    for alike in small.values():
        ends = itertools.accumulate(each.array.array.nbytes for each in alike)
        for _, run in itertools.groupby(zip(ends, alike), lambda pair: pair[0] // _MESSAGE_BYTES):
            yield [transfer for _, transfer in run]


def _sent_together(message: list[_Transfer]) -> list[Node]:
    """Each block is flattened, and they are laid end to end."""
    first = message[0]
    if len(message) == 1:
        return [first.send(first.array)]
    lead = int(first.is_stack)
    blocks = [each.array.dims[lead:] for each in message]
    sizes = list(map(math.prod, blocks))
    flat = [build.reshape(each.array, (*each.array.dims[:lead], size)) for each, size in zip(message, sizes)]
    whole = first.send(build.concatenate(flat, lead))
    return [
        build.reshape(build.slice_along(whole, whole.rank - 1, end - size, end), (*whole.dims[:-1], *dims))
        for dims, size, end in zip(blocks, sizes, itertools.accumulate(sizes))
    ]


def _device_number(node: Node, devices: Devices) -> Node:
    rank = rank_of(devices.count)
    if node.op is ops.PARTITION_ID and devices.replicas == 1:
        return rank
    op = ops.DIVIDE if node.op is ops.REPLICA_ID else ops.REMAINDER
    return build.make(op, rank, build.constant(devices.partitions, dtypes.U32))


def _rounds(computation: Computation) -> list[list[Node]]:
    """By turns, all the local work that can be done, and the collectives that are then ready."""
    rounds: dict[int, list[Node]] = {}
    ready: dict[Node, int] = {}
    previous_effect = dict(zip(computation.effects[1:], computation.effects))
    for node in computation.nodes:
        inputs = [*node.operands, *([previous_effect[node]] if node in previous_effect else [])]
        when, is_collective = max(map(ready.__getitem__, inputs), default=0), node.op in ops.COLLECTIVES
        rounds.setdefault(when + is_collective, []).append(node)
        ready[node] = when + 2 * is_collective
    return [rounds[when] for when in sorted(rounds)]


class _Lowering:
    """Of one computation."""

    def __init__(self, old: Computation, devices: Devices) -> None:
        self.devices = devices
        self.new: dict[Node, Node] = {}
        self._labelled: dict[Node, Node] = {}
        self._known: set[Node] = set()
        for nodes in _rounds(old):
            if nodes[0].op in ops.COLLECTIVES:
                self._collectives(nodes)
            else:
                self._local(nodes)
        effects = ordered_effects(post_order(self.new.values()))
        self.result = Computation(old.name, old.parameters, self.new[old.root], effects)

    def _local(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.op in ops.DEVICE_NUMBERS:
                self._replace(node, _device_number(node, self.devices))
            else:
                self.new[node] = moved(node, self.new)
                self._known.add(self.new[node])

    def _collectives(self, nodes: list[Node]) -> None:
        node = nodes[0]
        try:
            transfers: dict[Node, list[_Transfer]] = {}
            for node in nodes:
                transfers[node] = _transfers(moved(node, self.new), self.devices)
            arrived: dict[int, Node] = {}
            for message in _messages([each for own in transfers.values() for each in own]):
                arrived.update(zip(map(id, message), _sent_together(message)))
            for node, own in transfers.items():
                self._replace(node, _value(node, [arrived[id(each)] for each in own]))
        except ShapeError as error:
            raise HlowError(f"{node}: {error}") from None

    def _replace(self, old: Node, value: Node) -> None:
        """New nodes take its place in the source, and an exchange its opcode as a name."""
        for fresh in post_order([value], self._known):
            made = successor(fresh, old, self._labelled, takes_name=False)
            if is_exchange(made):
                made = build.labelled(made, old.op.name if made.has_effect else "rank", made.metadata)
            self._labelled[fresh] = made
            self._known.add(made)
        self.new[old] = self._labelled.get(value, value)


def lower_collectives(module: Module) -> Module:
    if module.ops.isdisjoint(ops.OF_SEVERAL_DEVICES):
        return module

    def lower(computation: Computation) -> Computation:
        if computation.ops.isdisjoint(ops.OF_SEVERAL_DEVICES):
            return computation
        prepared = transpose_before_sending(scatter_own_parts(computation, module.devices))
        return _Lowering(prepared, module.devices).result

    return rewrite_computations(module, lower)
