"""Loops, branches and calls. Each takes the values of the symbols beside its operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import Shape, leaf_paths, leaves
from hlow.passes.padding.padder import Padder


def _with_symbols(p: Padder, x: Node, like: Node) -> Node:
    return build.tuple_([p.all_marked(x, like.shape), build.tuple_(p.symbols.values())])


def _callee(
    p: Padder,
    callee: Computation,
    shape: Shape,
    finish: Callable[[Padder, Node, Node], Node] | None = None,
) -> Computation:
    """It takes (its arguments, the symbols). finish(padder, that pair, the result) makes the root."""
    pair = build.parameter(0, shape)
    given, symbols = build.elements(pair)
    inner = Padder(p.rules, dict(zip(p.symbols, build.elements(symbols))), p.limits)
    arguments = [given] if len(callee.parameters) == 1 else build.elements(given)
    for parameter, argument in zip(callee.parameters, arguments):
        inner.bind(parameter, argument)
    for node in callee.nodes:
        inner.value(node)
    result = inner.value(callee.root)
    root = finish(inner, pair, result) if finish else inner.all_marked(result, callee.root.shape)
    return Computation(callee.name, [pair], root, inner.effects)


def _is_argument_at(x: Node, path: Sequence[int]) -> bool:
    """Whether it is that element of the parameter."""
    if not path:
        return x.op is ops.PARAMETER
    is_element = x.op is ops.GET_TUPLE_ELEMENT and x.attrs["index"] == path[-1]
    return is_element and _is_argument_at(x.operands[0], path[:-1])


def while_(p: Padder, node: Node, state: Node) -> Node:
    def next_state(inner: Padder, pair: Node, result: Node) -> Node:
        """A mark would hide from later passes that a variable never changes."""
        variables = zip(build.arrays_of(result), leaf_paths(node.shape), leaves(node.shape))
        arrays = (
            x if _is_argument_at(x, (0, *path)) else inner.marked(x, shape.dims)
            for x, path, shape in variables
        )
        return build.tuple_([build.nested(arrays, result.shape), build.element(pair, 1)])

    start = _with_symbols(p, state, node)
    condition = _callee(p, node.attrs["condition"], start.shape)
    body = _callee(p, node.attrs["body"], start.shape, next_state)
    return _finished(p, node, build.make(ops.WHILE, start, condition=condition, body=body), is_pair=True)


def conditional(p: Padder, node: Node, selector: Node, *operands: Node) -> Node:
    pairs = [_with_symbols(p, x, like) for x, like in zip(operands, node.operands[1:])]
    branches = tuple(_callee(p, branch, pair.shape) for branch, pair in zip(node.called, pairs))
    return _finished(p, node, build.make(ops.CONDITIONAL, selector, *pairs, branches=branches))


def call(p: Padder, node: Node, *operands: Node) -> Node:
    def together(values: Sequence[Node]) -> Node:
        return values[0] if len(values) == 1 else build.tuple_(values)

    pair = _with_symbols(p, together(operands), together(node.operands))
    return _finished(p, node, build.make(ops.CALL, pair, to_apply=_callee(p, node.called[0], pair.shape)))


def _finished(p: Padder, node: Node, made: Node, is_pair: bool = False) -> Node:
    made = p.kept(build.labelled(made, node.name, node.metadata))
    return build.element(made, 0) if is_pair else made
