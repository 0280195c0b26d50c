"""Stacks: arrays that a loop overwrites row by row without reading them, as a scan does its outputs."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.custom_calls import UNINITIALISED
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.rewrite import Code
from hlow.passes.fold import is_literal
from hlow.passes.loops.control import code_of, rewrite_control
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.simplify.arithmetic import number
from hlow.passes.simplify.elementwise import applied_to

_MAX_INDEX_DEPTH = 6
_MOST_REPEATED_DEPTH = 6  # of the expression for a row that is made outside the loop


class _Stack(NamedTuple):
    row: Node
    is_reversed: bool


def _progression(loop: OpenLoop, index: Node, depth: int = 0) -> tuple[int, int] | None:
    """The index on the first trip, and what each trip adds to it."""
    if (value := number(index)) is not None:
        return value, 0
    if index in loop.initial:
        start, step = number(loop.initial[index]), loop.step(index)
        return None if start is None or step is None else (start, step)
    if index.op not in (ops.ADD, ops.SUBTRACT) or depth > _MAX_INDEX_DEPTH:
        return None
    x, y = (_progression(loop, operand, depth + 1) for operand in index.operands)
    sign = 1 if index.op is ops.ADD else -1
    return x and y and (x[0] + sign * y[0], x[1] + sign * y[1])


def _runs_backwards(loop: OpenLoop, array: Node, row: Node, index: Node, trips: int) -> bool | None:
    """None unless each trip takes the next row of the array, from one end to the other."""
    fits = array.dims[0] == trips < 2**31 and row.dims == (1, *array.dims[1:]) and index.dtype.bits >= 32
    return {(0, 1): False, (trips - 1, -1): True}.get(_progression(loop, index) or (0, 0)) if fits else None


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
            if (is_reversed := _runs_backwards(loop, variable, row, index, trips)) is not None:
                found[variable] = _Stack(row, is_reversed)
    return found


def _in_all_trips(loop: OpenLoop, node: Node, trips: int, depth: int = 0) -> Node | None:
    """The node's values, stacked, if a few ops outside the loop can make them from what goes into it."""
    dims, own_axes = (trips, *node.dims), range(1, node.rank + 1)
    if is_literal(node) or node in loop.initial and loop.is_invariant(node):
        return build.broadcast(loop.initial.get(node, node), dims, own_axes)
    if node in loop.initial:
        if (step := loop.step(node)) is None or node.dtype.bits < 32 or abs(step) > 1:
            return None
        so_far = build.iota(dims, 0, node.dtype)
        start = build.broadcast(loop.initial[node], dims, own_axes)
        return build.make(ops.ADD if step > 0 else ops.SUBTRACT, start, so_far) if step else start
    if node.op is ops.DYNAMIC_SLICE and node.rank and (source := node.operands[0]) in loop.initial:
        is_reversed = _runs_backwards(loop, source, node, node.operands[1], trips)
        if is_reversed is None or not loop.is_invariant(source):
            return None
        return build.reshape(build.reverse(loop.initial[source], [0] * is_reversed), dims)
    is_cheap = ops.is_elementwise(node) and ops.APPROXIMATE not in node.op.traits
    if depth > _MOST_REPEATED_DEPTH or not (is_cheap or node.op in (ops.RESHAPE, ops.BROADCAST)):
        return None
    operands = []
    for operand in node.operands:
        stacked = _in_all_trips(loop, operand, trips, depth + 1)
        if stacked is None or is_cheap and operand.dims != node.dims:
            return None
        operands.append(stacked)
    if node.op is ops.BROADCAST:
        return build.broadcast(operands[0], dims, [0, *(axis + 1 for axis in node.attrs["dimensions"])])
    return applied_to(node, operands) if is_cheap else build.reshape(operands[0], dims)


def drop_needless_stacks(loop: OpenLoop, trips: int) -> None:
    """A gradient stacks all that its backward loop needs: often twice, and often what is known beforehand."""
    first: dict[tuple[_Stack, tuple[int, ...]], Node] = {}
    for variable, stack in _stacks(loop, trips).items():
        if known := _in_all_trips(loop, stack.row, trips):
            known = build.reshape(known, variable.dims)
            loop.initial[variable] = build.reverse(known, [0] * stack.is_reversed)
            loop.updates[variable] = variable
        elif (twin := first.setdefault((stack, variable.dims), variable)) is not variable:
            loop.substitutes[variable] = twin


def skip_fills(module: Module) -> Module:
    """Leaves stacks unfilled before their loops."""
    return rewrite_control(module, (ops.WHILE,), _skip)


def _skip(node: Node, read: set[int] | None) -> Code | None:
    loop = OpenLoop(node)
    start, trips = node.operands[0], loop.trip_count()
    if not trips or start.op is not ops.TUPLE or any(x.is_tuple for x in start.operands):
        return None
    if not (stacks := _stacks(loop, trips)):
        return None
    values = [
        build.make(ops.CUSTOM_CALL, shape=x.shape, target=UNINITIALISED) if variable in stacks else x
        for variable, x in zip(loop.variables, start.operands)
    ]
    return code_of(node.with_operands([build.tuple_(values)]))
