"""`torch.cond`, `torch.while_loop`, `scan` and `map`. Their bodies are graphs of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops, sizes
from hlow.hlo.attributes import Padding
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.readers.aten.arrays import Number, filled, fitted, literal
from hlow.readers.aten.numbers import as_array
from hlow.readers.aten.symbols import with_inner_nodes
from hlow.readers.aten.table import OpCall, rule

# A body's draws count up from its seed, so each body and each trip starts far from all others.
_SPREAD = 0x9E3779B97F4A7C15
_DRAWS_IN_A_TRIP = 2**32


def _seed(call: OpCall, *graphs: fx.GraphModule) -> Term | None:
    nodes = (node for graph in graphs for node in with_inner_nodes(graph.graph.nodes))
    draws = any(node.target is torch.ops.aten.randint.default for node in nodes)
    return call.fresh_seed() * _SPREAD if draws else None


def _packed(values: Sequence[Any]) -> Node:
    """Sizes and Python's numbers stay out, since every computation knows them."""
    return build.tuple_(as_array(x).node for x in values if isinstance(x, Term | Number))


def _unpacked(state: Node, like: Sequence[Any]) -> list[Any]:
    arrays = map(Term, build.elements(state))
    return [
        next(arrays) if isinstance(x, Term) else Number(next(arrays)) if isinstance(x, Number) else x
        for x in like
    ]


def _like(value: Any, model: Any) -> Any:
    """A loop's next value of a variable."""
    if isinstance(model, Term):
        return fitted(value.to(model.dtype), model.dims)
    return Number(literal(value, model.term.dtype)) if isinstance(model, Number) else model


def _padded(x: Term, dims: Sequence[int]) -> Term:
    edges = [Padding(0, wanted - size) for size, wanted in zip(x.dims, dims)]
    return Term(build.pad(x.node, literal(0, x.dtype).node, edges))


def _bound(call: OpCall, size: int) -> int:
    """One that holds outside the branch in which the data set this size."""
    if not call.scope.is_unset(size):
        return size
    if sizes.greatest(size) >= sizes.MAX_SIZE:
        raise HlowError("a branch returns a size that depends on data, so limit it with torch._check")
    return sizes.greatest(size)


@rule("higher_order::cond")
def _branch(
    call: OpCall, condition: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Sequence[Any]
) -> list[Term | None]:
    given = [_seed(call, if_true, if_false), *operands]
    state = _packed(given)
    parameters = [build.parameter(0, state.shape) for _ in range(2)]
    lowered = []
    for graph, parameter in zip((if_true, if_false), parameters):
        seed, *values = _unpacked(parameter, given)
        lowered.append(call.scope.inner(graph, values, seed))

    # Where the branches' sizes differ, each pads its result to the larger, and returns its size too.
    arrays: list[list[Term]] = [[], []]
    open_axes = [
        [a for a, n in enumerate(x.dims) if call.scope.is_unset(n)] if x else [] for x in call.shapes
    ]
    for shape, axes, *choices in zip(call.shapes, open_axes, *(results for results, _ in lowered)):
        if shape is None:
            continue
        choices = [as_array(x).to(shape.dtype) for x in choices]
        dims = list(shape.dims)
        for axis in axes:
            dims[axis] = functools.reduce(sizes.maximum, (_bound(call, x.dims[axis]) for x in choices))
        for found, x in zip(arrays, choices):
            found += [_padded(x, dims) if axes else fitted(x, dims)]
            found += [literal(x.dims[axis], dtypes.S64) for axis in axes]
    branches = tuple(
        Computation(name, [parameter], _packed(found), checks)
        for name, parameter, found, (_, checks) in zip(("if_true", "if_false"), parameters, arrays, lowered)
    )
    selector = as_array(condition).to(dtypes.PRED).reshaped([])
    chosen = build.make(ops.CONDITIONAL, selector.node, state, state, branches=branches)
    call.scope.keep(chosen)
    taken, results = map(Term, build.elements(chosen)), []
    for shape, axes in zip(call.shapes, open_axes):
        x = shape and next(taken)
        for axis in axes:
            assert shape and x
            x = call.scope.cut(x, axis, next(taken), shape.dims[axis])
        results.append(x)
    return results


Step = Callable[[list[Any], Term | None], tuple[Sequence[Any], list[Node]]]


def _loop(call: OpCall, start: Sequence[Any], seed: Term | None, goes_on: Step, step: Step) -> list[Any]:
    """Both steps take the variables and a seed. `step` gives new values for the first few."""
    given = [seed, *start]
    state = _packed(given)

    def computation(name: str, shape: Shape, is_body: bool) -> Computation:
        parameter = build.parameter(0, shape)
        seed, *values = _unpacked(parameter, given)
        if not is_body:
            (holds,), checks = goes_on(values, seed and seed + _DRAWS_IN_A_TRIP // 2)
            return Computation(name, [parameter], as_array(holds).to(dtypes.PRED).reshaped([]).node, checks)
        results, checks = step(values, seed)
        following = [*map(_like, results, values), *values[len(results) :]]
        return Computation(name, [parameter], _packed([seed and seed + _DRAWS_IN_A_TRIP, *following]), checks)

    condition, body = computation("goes_on", state.shape, False), computation("trip", state.shape, True)
    loop = build.make(ops.WHILE, state, condition=condition, body=body)
    call.scope.keep(loop)
    return _unpacked(loop, given)[1:]


@rule("higher_order::while_loop")
def _while(
    call: OpCall, test: fx.GraphModule, body: fx.GraphModule, carried: Sequence[Any], others: Sequence[Any]
) -> list[Term]:
    start = [x if isinstance(x, Term) else Number(as_array(x)) for x in carried]
    steps = (functools.partial(call.scope.inner, graph) for graph in (test, body))
    return list(map(as_array, _loop(call, [*start, *others], _seed(call, test, body), *steps)[: len(start)]))


@rule("higher_order::scan")
def _scan(
    call: OpCall, body: fx.GraphModule, start: Sequence[Term], stacks: Sequence[Term], others: Sequence[Any]
) -> list[Term | None]:
    """The body takes what is carried and a row of each stack. It gives what is carried, and rows to stack."""
    shapes: Sequence[ArrayShape | None] = call.shapes[len(start) :]
    outputs = [shape and filled(0, shape.dims, shape.dtype) for shape in shapes]
    carried, written = slice(1, 1 + len(start)), slice(1 + len(start), 1 + len(call.shapes))
    read = slice(written.stop, written.stop + len(stacks))
    length = stacks[0].dims[0]
    call.scope.assume(length - 1)

    def step(values: list[Any], seed: Term | None) -> tuple[list[Any], list[Node]]:
        place = values[0]
        rows = [Term(build.row_at(stack.node, place.node)) for stack in values[read]]
        results, checks = call.scope.inner(body, [*values[carried], *rows, *values[read.stop :]], seed)
        grown = [
            stack and Term(build.with_row(stack.node, place.node, fitted(row, stack.dims[1:]).node))
            for stack, row in zip(values[written], results[len(start) :])
        ]
        return [place + 1, *results[: len(start)], *grown], checks

    given = [literal(0, dtypes.S32), *start, *outputs, *stacks, *others]
    final = _loop(call, given, _seed(call, body), lambda values, _: ([values[0] < length], []), step)
    return final[1 : written.stop]


rule("higher_order::map_impl")(lambda call, body, stacks, others: _scan(call, body, (), stacks, others))
