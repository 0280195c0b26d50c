"""Stacks: arrays that a loop overwrites row by row without reading them, as a scan does its outputs."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.custom_calls import UNINITIALISED
from hlow.hlo.exchanges import COMPLETE, Exchange, is_exchange
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.rewrite import Code, rewrite_ops
from hlow.passes.loops.all_trips import AllTrips, runs_backwards
from hlow.passes.loops.control import code_of, rewrite_control
from hlow.passes.loops.loop_form import OpenLoop


class _Stack(NamedTuple):
    row: Node
    is_reversed: bool


def _stacks(loop: OpenLoop, trips: int) -> dict[Node, _Stack]:
    reads = Counter(operand for each in post_order(loop.roots()) for operand in each.operands)
    reads.update(loop.updates.values())
    found = {}
    for variable in loop.variables:
        update = loop.updates[variable]
        is_written = (
            update.op is ops.DYNAMIC_UPDATE_SLICE and update.operands[0] is variable and variable.rank
        )
        if is_written and reads[variable] == reads[update] == 1:
            row, index = update.operands[1:3]
            if (is_reversed := runs_backwards(loop, variable, row, index, trips)) is not None:
                found[variable] = _Stack(row, is_reversed)
    return found


def drop_needless_stacks(loop: OpenLoop, trips: int) -> None:
    """A gradient stacks all that its backward loop needs: often twice, and often what is known beforehand."""
    first: dict[tuple[_Stack, tuple[int, ...]], Node] = {}
    all_trips = AllTrips(loop, trips)
    for variable, stack in _stacks(loop, trips).items():
        if known := all_trips.of(stack.row):
            known = build.reshape(known, variable.dims)
            loop.initial[variable] = build.reverse(known, [0] * stack.is_reversed)
            loop.updates[variable] = variable
        elif (twin := first.setdefault((stack, variable.dims), variable)) is not variable:
            loop.substitutes[variable] = twin


def skip_fills(module: Module) -> Module:
    """Leaves stacks unfilled before their loops, and before the exchanges that complete them."""
    return rewrite_ops(
        rewrite_control(module, (ops.WHILE,), _skip), (ops.CUSTOM_CALL,), _skip_before_exchange
    )


def _blank(like: Node) -> Node:
    return build.make(ops.CUSTOM_CALL, shape=like.shape, target=UNINITIALISED)


def _skip_before_exchange(node: Node) -> Node | None:
    """The other devices fill in all but the row that this one has written."""
    if not is_exchange(node) or (exchange := Exchange.of(node)).kind != COMPLETE:
        return None
    (stack,) = node.operands
    if stack.op is not ops.DYNAMIC_UPDATE_SLICE or stack.operands[0].op is not ops.BROADCAST:
        return None
    filled, own, *starts = stack.operands
    if own.array.size * exchange.width != stack.array.size:
        return None
    return node.with_operands([stack.with_operands([_blank(filled), own, *starts])])


def _skip(node: Node, read: set[int] | None) -> Code | None:
    loop = OpenLoop(node)
    start, trips = node.operands[0], loop.trip_count()
    if not trips or start.op is not ops.TUPLE or any(x.is_tuple for x in start.operands):
        return None
    if not (stacks := _stacks(loop, trips)):
        return None
    values = [_blank(x) if variable in stacks else x for variable, x in zip(loop.variables, start.operands)]
    return code_of(node.with_operands([build.tuple_(values)]))
