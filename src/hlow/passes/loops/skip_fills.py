"""Leave unfilled an array that a loop overwrites row by row without reading it, as a scan does its output."""

from __future__ import annotations

from collections import Counter

from hlow.hlo import build, ops
from hlow.hlo.custom_calls import UNINITIALISED
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.rewrite import Code
from hlow.passes.loops.control import code_of, rewrite_control
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.simplify.arithmetic import number

_MAX_INDEX_DEPTH = 6


def skip_fills(module: Module) -> Module:
    return rewrite_control(module, (ops.WHILE,), _skip)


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


def _is_covered(loop: OpenLoop, variable: Node, trips: int) -> bool:
    update = loop.updates[variable]
    if update.op is not ops.DYNAMIC_UPDATE_SLICE or update.operands[0] is not variable or not variable.rank:
        return False
    row, index = update.operands[1:3]
    fits = variable.dims[0] == trips and row.dims == (1, *variable.dims[1:]) and index.dtype.bits >= 32
    return fits and trips < 2**31 and _progression(loop, index) in ((0, 1), (trips - 1, -1))


def _skip(node: Node, read: set[int] | None) -> Code | None:
    loop = OpenLoop(node)
    start, trips = node.operands[0], loop.trip_count()
    if not trips or start.op is not ops.TUPLE or any(x.is_tuple for x in start.operands):
        return None
    reads = Counter(operand for each in post_order(loop.roots()) for operand in each.operands)
    reads.update(loop.updates.values())
    blanks = {
        n: build.make(ops.CUSTOM_CALL, shape=start.operands[n].shape, target=UNINITIALISED)
        for n, variable in enumerate(loop.variables)
        if reads[variable] == reads[loop.updates[variable]] == 1 and _is_covered(loop, variable, trips)
    }
    if not blanks:
        return None
    result = node.with_operands([build.tuple_(blanks.get(n, x) for n, x in enumerate(start.operands))])
    return code_of(result)
