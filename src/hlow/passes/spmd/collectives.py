"""Lowers collectives to a few exchanges of whole blocks, which are custom calls, and plain HLO around them.

Every rank runs the same program, and the exchanges count as effects, so all ranks reach them in one order.
Small all-reduces that do not depend on each other travel together.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from dataclasses import replace

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.collectives import COLLECTIVES, DEVICE_NUMBERS, Groups, rank_groups
from hlow.hlo.combiners import plain_ops
from hlow.hlo.custom_calls import EXCHANGE
from hlow.hlo.formulas.expression import Term
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Computation, Devices, Module, Node, post_order
from hlow.hlo.rewrite import rewrite_computations
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.text.notation import read_ints
from hlow.passes.inline import inline_calls
from hlow.passes.scalar_functions import map_over

_SUMMED_TYPES = (dtypes.F32, dtypes.F64, dtypes.S32, dtypes.S64, dtypes.U32, dtypes.U64)
_SMALL_BYTES = 1 << 18  # copying more into one message takes longer than sending it apart
_MESSAGE_BYTES = 1 << 22


def _exchange(kind: str, groups: Groups, dims: Sequence[int], x: Node | None = None) -> Node:
    shape = ArrayShape(x.dtype if x else dtypes.U32, tuple(dims))
    require(shape.nbytes < 2**31, f"{shape} is more than the 2 GiB that one MPI message holds")
    config, operands = json.dumps({"kind": kind, "groups": groups}), [x] if x else []
    return build.make(
        ops.CUSTOM_CALL,
        *operands,
        shape=shape,
        target=EXCHANGE,
        backend_config=config,
        has_side_effect=bool(x),
    )


def _combined(stack: Node, combiner: Computation | None) -> Node:
    """In the order of the ranks, so that each gets the same bits."""
    parts = _unstacked(stack)
    signature = [x.shape for x in (*combiner.parameters, combiner.root)] if combiner else []
    fits = signature == [ArrayShape(stack.dtype)] * 3
    while len(parts) > 1:
        neighbours = zip(parts[::2], parts[1::2])
        pairs = [map_over(combiner, pair) if combiner and fits else None for pair in neighbours]
        require(all(pairs), "it needs an elementwise combiner of its operand's type")
        parts = [pair[0] for pair in pairs if pair] + parts[len(pairs) * 2 :]
    return parts[0]


def _split(x: Node, axis: int, count: int) -> Node:
    require(0 <= axis < x.rank and x.dims[axis] % count == 0, f"it cannot split {x.shape} in {count}")
    parts = build.split_axis(x, axis, count)
    return build.transpose(parts, [axis, *(d for d in range(parts.rank) if d != axis)])


def _joined(stack: Node, axis: int) -> Node:
    require(0 <= axis < stack.rank - 1, f"it has no dimension {axis}")
    return build.merge_axes(stack, 0, axis)


def _unstacked(stack: Node) -> list[Node]:
    return [Term(stack).at(0, n).node for n in range(stack.dims[0])]


class _Lowering:
    def __init__(self, devices: Devices) -> None:
        self.devices = devices

    def groups(self, node: Node) -> Groups:
        return rank_groups(node.op.name, node.attrs["attributes"], self.devices)

    def sum_key(self, node: Node) -> Hashable | None:
        """Equal for the all-reduces that MPI can add up in one message."""
        combiner, types = node.attrs["to_apply"], {x.dtype for x in node.operands}
        is_sum = node.op.name == "all-reduce" and combiner and plain_ops(combiner) == [ops.ADD]
        is_native = is_sum and types == {combiner.root.dtype} and combiner.root.dtype in _SUMMED_TYPES
        return (str(self.groups(node)), *types) if is_native else None

    def sums(self, arrays: list[Node], groups: Groups) -> list[Node]:
        messages: list[list[int]] = [[]]
        size = 0
        for n, x in enumerate(arrays):
            if x.array.nbytes > _SMALL_BYTES:
                messages.insert(0, [n])
                continue
            if (size := size + x.array.nbytes) > _MESSAGE_BYTES:
                messages, size = [*messages, []], x.array.nbytes
            messages[-1].append(n)
        results = {}
        for message in filter(None, messages):
            flat = build.concatenate([build.reshape(arrays[n], (arrays[n].array.size,)) for n in message], 0)
            total, start = _exchange("sum", groups, flat.dims, flat), 0
            for n in message:
                stop = start + arrays[n].array.size
                results[n] = build.reshape(build.slice_along(total, 0, start, stop), arrays[n].dims)
                start = stop
        return [results[n] for n in range(len(arrays))]

    def device_number(self, node: Node) -> Node:
        op = ops.DIVIDE if node.op.name == "replica-id" else ops.REMAINDER
        return build.make(op, _exchange("rank", [], ()), build.constant(self.devices.partitions, dtypes.U32))

    def results(self, node: Node) -> list[Node]:
        name, groups, stated = node.op.name, self.groups(node), dict(node.attrs["attributes"])
        if name in ("collective-permute", "collective-broadcast"):
            return [_exchange(name.removeprefix("collective-"), groups, x.dims, x) for x in node.operands]
        count, combiner = len(groups[0]), node.attrs["to_apply"]
        axes = read_ints(stated.get("dimensions", "{}"))
        if name == "all-to-all" and not axes:
            require(
                len(node.operands) == count and len({x.shape for x in node.operands}) == 1,
                "it needs one equal operand for each device",
            )
            stack = build.concatenate([build.reshape(x, (1, *x.dims)) for x in node.operands], 0)
            return _unstacked(_exchange("all-to-all", groups, stack.dims, stack))
        require(len(axes) == 1 or name == "all-reduce", "it needs one dimension")
        if name in ("all-gather", "all-reduce"):
            stacks = [_exchange("all-gather", groups, (count, *x.dims), x) for x in node.operands]
        else:
            parts = [_split(x, axes[0], count) for x in node.operands]
            stacks = [_exchange("all-to-all", groups, x.dims, x) for x in parts]
        return [_combined(x, combiner) if "reduce" in name else _joined(x, axes[0]) for x in stacks]

    def computation(self, old: Computation) -> Computation:
        """Runs in rounds: all the local work that can be done, then the collectives that are ready."""
        if not any(node.op.name in COLLECTIVES + DEVICE_NUMBERS for node in old.nodes):
            return old
        rounds: dict[int, list[Node]] = {}
        ready: dict[Node, int] = {}
        previous_effect = dict(zip(old.effects[1:], old.effects))
        for node in old.nodes:
            inputs = [*node.operands, *([previous_effect[node]] if node in previous_effect else [])]
            when, is_collective = max(map(ready.__getitem__, inputs), default=0), node.op.name in COLLECTIVES
            rounds.setdefault(when + is_collective, []).append(node)
            ready[node] = when + 2 * is_collective
        new: dict[Node, Node] = {}
        for when in sorted(rounds):
            self._round(rounds[when], new)
        effects = [node for node in post_order(new.values()) if node.has_effect]
        return Computation(old.name, [new[x] for x in old.parameters], new[old.root], effects)

    def _round(self, nodes: list[Node], new: dict[Node, Node]) -> None:
        sums: dict[Hashable, list[tuple[Node, Node]]] = {}
        try:
            for old in nodes:
                node = old.with_operands([new[operand] for operand in old.operands])
                if node.op.name not in COLLECTIVES:
                    new[old] = self.device_number(node) if node.op.name in DEVICE_NUMBERS else node
                    continue
                require(node.operands and not any(x.is_tuple for x in node.operands), "it takes arrays")
                if key := self.sum_key(node):
                    sums.setdefault(key, []).append((old, node))
                else:
                    new[old] = _as(node, self.results(node))
            for pairs in sums.values():
                totals = iter(
                    self.sums([x for _, node in pairs for x in node.operands], self.groups(pairs[0][1]))
                )
                for old, node in pairs:
                    new[old] = _as(node, [next(totals) for _ in node.operands])
        except (ShapeError, ValueError) as error:
            raise HlowError(f"{old}: {error}") from None


def _as(node: Node, results: list[Node]) -> Node:
    value = build.tuple_(results) if node.is_tuple or len(results) > 1 else results[0]
    require(value.shape == node.shape, f"it gives {value.shape} on these devices")
    return value


def lower_collectives(module: Module) -> Module:
    lowered = rewrite_computations(inline_calls(module), _Lowering(module.devices).computation)
    return replace(lowered, devices=Devices())
