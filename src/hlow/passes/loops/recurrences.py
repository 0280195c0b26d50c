"""Run a scalar recurrence that forgets, such as a moving average, on many stretches of its trips at once.

    for x in xs: s = 0.9 * s + 0.1 * x

Each trip waits for the last one's multiply and add. So the trips are cut into stretches, one to a vector's
lane, which all start from a guess. The next sweep starts each stretch from where the one before it ended, and
sweeps go on until no start changes by a bit. Then every trip has done just what the loop would have, so this
is exact, unlike a parallel scan. Two sweeps are enough if a stretch is long enough to forget its start. At
worst each sweep settles one more stretch, which takes about as long as the loop did.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.custom_calls import UNINITIALISED
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.rewrite import Code, copy_nodes
from hlow.hlo.shapes import ArrayShape
from hlow.passes.loops.all_trips import AllTrips
from hlow.passes.loops.closures import closed, counted_loop, index
from hlow.passes.loops.control import rewrite_control
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.loops.simplify import simplify_loops
from hlow.passes.simplify import simplify
from hlow.passes.simplify.arithmetic import number
from hlow.passes.simplify.elementwise import applied_to
from hlow.target.machine import Machine

# That makes stretches of 256 trips, and a gain of 0.9 takes about 160 to forget the 24 bits of an f32.
_LEAST_TRIPS = 8192
_BLOCK_TRIPS = 1 << 16  # Sweeps go over so many trips at a time, whose inputs then stay in the second cache.
# Two vectors overlap in the pipeline, so a sweep of them is no slower than the scalar loop.
_VECTORS, _FEWEST_STRETCHES, _MOST_STRETCHES = 2, 8, 16
_MOST_INPUTS = 4  # Each one is stored, transposed.
# More scalars than this already fill the pipeline, and each table costs memory and four loops to compile.
_MOST_SCALARS = 8
_MOST_STAGES = 4  # of recurrences that feed one another


def sweep_recurrences(module: Module, machine: Machine) -> Module:
    """The loop is left looking its state up. Simplifying then moves out all that needed no more."""
    for _ in range(_MOST_STAGES):
        rewritten = rewrite_control(module, (ops.WHILE,), lambda node, read: _sweep(node, read, machine))
        if rewritten is module:
            break
        module = simplify_loops(simplify(rewritten))
    return module


def _sweep(node: Node, read: set[int] | None, machine: Machine) -> Code | None:
    loop = OpenLoop(node)
    trips = loop.trip_count() or 0
    # A table of the states must not be the first thing to take memory for each trip.
    if not _LEAST_TRIPS <= trips <= min(max(x.array.size for x in loop.variables), 2**30):
        return None
    if loop.test.effects:  # The last test would see the state after the last trip, which no trip looks up.
        return None
    floats = [x for x in loop.variables if x.dtype in (dtypes.F32, dtypes.F64)]
    scalars = [x for x in floats if x.array.size == 1 and not loop.is_invariant(x)]
    if len(scalars) > _MOST_SCALARS:
        return None
    all_trips, tables = AllTrips(loop, trips), {}
    for variable in scalars:
        stretches = min(_VECTORS * machine.lanes(variable.dtype.itemsize), _MOST_STRETCHES)
        if stretches >= _FEWEST_STRETCHES and (recurrence := _recurrence(loop, variable, all_trips)):
            tables[variable] = _table(recurrence, loop, trips, stretches)
    if not tables:
        return None
    counter = loop.add_invariant(build.constant(0, dtypes.S32))
    loop.updates[counter] = build.make(ops.ADD, counter, build.constant(1, dtypes.S32))

    def looked_up(table: Node, like: Node) -> Node:
        element = build.make(ops.DYNAMIC_SLICE, loop.add_invariant(table), counter, sizes=(1,))
        return build.reshape(element, like.dims)

    for variable, after in tables.items():
        initial = build.reshape(loop.initial[variable], (1,))
        before = build.concatenate([initial, build.slice_along(after, 0, 0, trips - 1)], 0)
        loop.substitutes[variable] = looked_up(before, variable)
        loop.substitutes[loop.updates[variable]] = looked_up(after, variable)
        loop.initial[variable] = build.reshape(build.slice_along(after, 0, trips - 1, trips), variable.dims)
        loop.updates[variable] = variable
    return loop.close(read)


def _gain(node: Node, gains: dict[Node, float]) -> float | None:
    """How much of the state is in the node: NaN if data decide that, and None if it is not linear."""
    first, *others = (gains.get(x) for x in node.operands)
    if node.op is ops.RESHAPE:
        return first
    if node.op is ops.NEGATE and first is not None:
        return -first
    if node.op in (ops.ADD, ops.SUBTRACT):
        return (first or 0) + (others[0] or 0) * (1 if node.op is ops.ADD else -1)
    if node.op is ops.SELECT and first is None:
        return math.nan
    if node.op is ops.MULTIPLY and None in (first, others[0]):
        part, factor = node.operands if first is not None else node.operands[::-1]
        return gains[part] * (math.nan if number(factor) is None else number(factor))
    if node.op is ops.DIVIDE and first is not None and others[0] is None:
        return first / (number(node.operands[1]) or math.nan)
    return None


def _chain(variable: Node, update: Node) -> list[Node]:
    """The steps from a state to the next, if they may forget it. A sum or a product never does."""
    gains, steps = {variable: 1.0}, []
    for node in post_order([update]):
        if any(x in gains for x in node.operands):
            if (gain := _gain(node, gains)) is None:
                return []
            gains[node] = gain
            steps.append(node)
    takes_input = any(node.op in (ops.ADD, ops.SUBTRACT, ops.SELECT) for node in steps)
    return steps if takes_input and not abs(gains[update]) >= 1 else []


class _Recurrence(NamedTuple):
    variable: Node
    steps: list[Node]
    # The steps' other operands.
    fixed: dict[Node, Node]  # each with its value, as a scalar made before the loop
    changing: list[Node]

    def advance(self, state: Node, inputs: Mapping[Node, Node]) -> Node:
        """One trip, on a state of any shape. `inputs` has that shape, for each changing operand."""
        values = {x: build.broadcast(value, state.dims, ()) for x, value in self.fixed.items()}
        values |= {**inputs, self.variable: state}
        for step in self.steps:
            operands = [values[x] for x in step.operands]
            values[step] = operands[0] if step.op is ops.RESHAPE else applied_to(step, operands)
        return values[self.steps[-1]]


def _recurrence(loop: OpenLoop, variable: Node, all_trips: AllTrips) -> _Recurrence | None:
    steps = _chain(variable, loop.updates[variable])
    own = {variable, *steps}
    operands = list(dict.fromkeys(x for step in steps for x in step.operands if x not in own))
    if not all(map(all_trips.of, operands)):
        return None
    varying = {x for x in loop.variables if not loop.is_invariant(x)}
    for node in post_order(operands):
        if not varying.isdisjoint(node.operands):
            varying.add(node)
    changing = [x for x in operands if x in varying]
    if not 0 < len(changing) <= _MOST_INPUTS:
        return None
    fixed, outside = [x for x in operands if x not in varying], dict(loop.initial)
    copy_nodes(fixed, outside)
    return _Recurrence(variable, steps, {x: build.reshape(outside[x], ()) for x in fixed}, changing)


def _table(recurrence: _Recurrence, loop: OpenLoop, trips: int, stretches: int) -> Node:
    """The state after each trip. The last block overlaps the one before it, so that all are one size."""
    blocks = max(math.ceil(trips / _BLOCK_TRIPS), 2)
    length = math.ceil(trips / (blocks * stretches))
    size, initial = length * stretches, loop.initial[recurrence.variable]

    def one_block(block: Node, carried: list[Node]) -> list[Node]:
        (table,) = carried
        start = build.make(ops.MINIMUM, build.make(ops.MULTIPLY, block, index(size)), index(trips - size))
        own_trips, columns = AllTrips(loop, trips, (start, size)), {}
        for x in recurrence.changing:
            stacked = own_trips.of(x)
            assert stacked
            columns[x] = build.transpose(build.reshape(stacked, (stretches, length)), (1, 0))
        previous = build.make(ops.DYNAMIC_SLICE, table, build.make(ops.SUBTRACT, start, index(1)), sizes=(1,))
        is_first = build.compare("EQ", block, index(0))
        first = build.select(is_first, build.reshape(initial, ()), build.reshape(previous, ()))
        states = build.transpose(_states_in_columns(recurrence, first, columns), (1, 0))
        return [build.make(ops.DYNAMIC_UPDATE_SLICE, table, build.reshape(states, (size,)), start)]

    blank = build.make(ops.CUSTOM_CALL, shape=ArrayShape(initial.dtype, (trips,)), target=UNINITIALISED)
    return counted_loop(blocks, [blank], one_block, set(loop.initial.values()))[0]


def _states_in_columns(recurrence: _Recurrence, first: Node, columns: dict[Node, Node]) -> Node:
    """From a column of each input for each stretch, a column of the states after its trips."""
    length, stretches = dims = next(iter(columns.values())).dims
    inputs = list(dict.fromkeys([*recurrence.fixed.values(), *columns.values()]))
    # Each row of states takes the place of an input that it has just used.
    reused = next((x for x in columns if x.dtype is first.dtype), None)

    def advance(trip: Node, state: Node, sources: Mapping[Node, Node]) -> Node:
        at = trip, index(0)
        rows = {x: build.make(ops.DYNAMIC_SLICE, each, *at, sizes=state.dims) for x, each in sources.items()}
        return recurrence.advance(state, rows)

    def sweep(starts: Node) -> Node:
        return counted_loop(length, [starts], lambda n, state: [advance(n, state[0], columns)], inputs)[0]

    def advance_and_record(trip: Node, carried: list[Node]) -> list[Node]:
        state, rows = carried
        following = advance(trip, state, columns | {reused: rows} if reused else columns)
        return [following, build.make(ops.DYNAMIC_UPDATE_SLICE, rows, following, trip, index(0))]

    starts = _settled(build.broadcast(first, (1, stretches), ()), sweep, inputs)
    blank = columns[reused] if reused else build.full(dims, 0, first.dtype)
    return counted_loop(length, [starts, blank], advance_and_record, inputs)[1]


def _settled(guesses: Node, sweep: Callable[[Node], Node], inputs: Sequence[Node]) -> Node:
    """The stretches' true starts, from sweeps that go on until they meet end to end."""
    initial = [build.constant(True), guesses]
    moved, starts = variables = [build.parameter(0, x.shape) for x in initial]
    # A gather shifts the ends within registers, where a slice would keep the sweep's state in memory.
    lane = build.iota(guesses.dims, 1, dtypes.S32)
    before = build.make(ops.SUBTRACT, lane, build.full_like(lane, 1))
    ends = build.reshape(sweep(starts), guesses.dims[1:])
    handed_on = build.make(ops.GATHER, ends, before, dims=IndexingDims((), (0,), (0,), 2), sizes=(1,))
    following = build.select(build.compare("EQ", lane, build.full_like(lane, 0)), starts, handed_on)
    bits = dtypes.unsigned(guesses.dtype.bits)  # A NaN must equal itself, and -0 must not equal 0.
    differs = build.compare("NE", build.bitcast_convert(following, bits), build.bitcast_convert(starts, bits))
    updates = [build.reduce(ops.OR, differs, False, (0, 1)), following]
    sweeps = build.make(
        ops.WHILE,
        build.tuple_([*initial, *inputs]),
        condition=closed("unsettled", [*variables, *inputs], moved),
        body=closed("sweep", [*variables, *inputs], build.tuple_([*updates, *inputs])),
    )
    return build.element(sweeps, 1)
