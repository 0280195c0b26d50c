"""Simplify loops and branches.

Afterwards a loop's state is one flat tuple of arrays, built by `tuple` and read by `get-tuple-element`.
It holds no constant, nothing twice and nothing unused, and what passes through is read from before the loop.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import Code, inlined
from hlow.passes.fold import is_literal
from hlow.passes.loops.branches import known_branch, with_constants_inside
from hlow.passes.loops.control import is_shared_call, rewrite_control
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.loops.stacks import drop_needless_stacks
from hlow.passes.simplify import simplify
from hlow.passes.simplify.arithmetic import number
from hlow.passes.simplify.ranges import compare_ranges, value_range

# A loop is unrolled if it has at most this many trips, and nodes over all its trips.
UNROLL_TRIPS = 16
UNROLL_NODES = 640
# In an unrolled loop, ops that are not elementwise touch no more elements than this.
_TINY = 256
# Each round carries constants one level further into a nest.
_ROUNDS = 6
# The pass copies at most this many times the module's nodes, and this many more.
_GROWTH = 4
_ALLOWANCE = 20_000
_FREE = (ops.PARAMETER, ops.CONSTANT, ops.BROADCAST, ops.IOTA, ops.RESHAPE)


def simplify_loops(module: Module) -> Module:
    budget = _Budget(_GROWTH * sum(len(each.nodes) for each in module.computations) + _ALLOWANCE)

    def rule(node: Node, read: set[int] | None) -> Code | None:
        return (
            _simplify_loop(node, read, budget)
            if node.op is ops.WHILE
            else _simplify_conditional(node, budget)
        )

    for _ in range(_ROUNDS):
        rewritten = rewrite_control(module, (ops.WHILE, ops.CONDITIONAL), rule)
        if rewritten is module:
            break
        module = simplify(rewritten)
    return module


@dataclass
class _Budget:
    """The nodes that may still be copied. Bodies can be shared, so nests of them could grow without end."""

    nodes: int

    def spend(self, nodes: int) -> bool:
        if nodes > self.nodes:
            return False
        self.nodes -= nodes
        return True


def _simplify_loop(node: Node, read: set[int] | None, budget: _Budget) -> Code | None:
    loop = OpenLoop(node)
    trips = loop.trip_count()
    if (
        trips is not None
        and _is_worth_unrolling(loop, trips)
        and budget.spend(trips * len(loop.body_nodes()))
    ):
        return loop.unrolled(trips)
    _sink_constants(loop)
    _merge_variables(loop)
    if trips:
        _decide_comparisons(loop, trips)
        drop_needless_stacks(loop, trips)
    return loop.close(read)


def _simplify_conditional(node: Node, budget: _Budget) -> Code | None:
    if is_shared_call(node):
        return None
    if (index := known_branch(node)) is not None:
        branch = node.attrs["branches"][index]
        return inlined(branch, [node.operands[1 + index]]) if budget.spend(len(branch.nodes)) else None
    code = with_constants_inside(node)
    return code if code and budget.spend(sum(len(branch.nodes) for branch in node.called)) else None


def _is_worth_unrolling(loop: OpenLoop, trips: int) -> bool:
    """Whether there is at most one trip, or they are few and short and would fuse into one kernel."""
    if loop.test.effects or trips > (1 if loop.body_effects else UNROLL_TRIPS):
        return False
    work = [node for node in loop.body_nodes() if node.op not in _FREE]
    fuses = all(ops.is_elementwise(node) or _is_tiny(node) for node in work)
    return trips <= 1 or (fuses and trips * len(work) <= UNROLL_NODES)


def _is_tiny(node: Node) -> bool:
    return all(not each.is_tuple and each.array.size <= _TINY for each in (node, *node.operands))


def _sink_constants(loop: OpenLoop) -> None:
    """Make constants and broadcasts inside the loop, where they fold and fuse."""
    for variable in loop.variables:
        value = loop.initial[variable]
        if not variable.array.size:
            loop.updates[variable] = variable
            loop.substitutes[variable] = build.constant(np.empty(variable.dims), variable.dtype)
        elif loop.is_invariant(variable) and is_literal(value):
            loop.substitutes[variable] = value
        elif loop.is_invariant(variable) and value.op is ops.BROADCAST:
            loop.substitutes[variable] = value.with_operands([loop.add_invariant(value.operands[0])])


def _merge_variables(loop: OpenLoop) -> None:
    """Keep one of the variables that start equal and either stay so or count in step."""
    first: dict[Hashable, Node] = {}
    for variable in loop.variables:
        step = 0 if loop.is_invariant(variable) else loop.step(variable)
        if step is not None and variable not in loop.substitutes:
            twin = first.setdefault((loop.initial[variable], step, loop.is_invariant(variable)), variable)
            if twin is not variable:
                loop.substitutes[variable] = twin


def _decide_comparisons(loop: OpenLoop, trips: int) -> None:
    """Answer what a counter's range settles, such as the `i < 0` with which JAX wraps every index."""
    counters = {}
    for variable in loop.variables:
        start, step = number(loop.initial[variable]), loop.step(variable)
        if start is not None and step is not None:
            low, high = sorted((start, start + (trips - 1) * step))
            lowest, highest = variable.dtype.bounds
            if lowest <= low and high <= highest:
                counters[variable] = low, high
    for node in loop.body_nodes():
        if node.op is ops.COMPARE and node.operands[0].dtype.is_integer:
            left, right = (value_range(operand, counters) for operand in node.operands)
            answer = compare_ranges(node.attrs["direction"], left, right)
            if answer is not None:
                loop.substitutes[node] = build.full_like(node, answer)
