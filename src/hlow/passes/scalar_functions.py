"""The scalar computations that `map`, reductions, scatters and sorts apply, as straight elementwise code."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.formulas.special_arrays import scan
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import ArrayShape, leaves

_MAX_NODES = 50_000
_PLUMBING = (ops.PARAMETER, ops.CONSTANT, ops.TUPLE, ops.GET_TUPLE_ELEMENT)
# On arrays of one element, these return their first operand.
_REARRANGING = (ops.RESHAPE, ops.BROADCAST, ops.TRANSPOSE, ops.REVERSE, ops.SLICE, ops.DYNAMIC_SLICE)
_TRANSPARENT = (*_REARRANGING, ops.COPY, ops.OPT_BARRIER)


def is_straight(computation: Computation) -> bool:
    return computation.fact(_is_straight)


def _is_straight(computation: Computation) -> bool:
    return all(
        (ops.is_elementwise(node) or node.op in _PLUMBING) and (node.is_tuple or not node.dims)
        for node in computation.nodes
    )


def _obstacle(computation: Computation) -> str | None:
    """What keeps the computation from being applied to whole arrays."""
    pending, size = [computation], 0
    while pending:
        nodes = pending.pop().nodes
        size += len(nodes)
        if size > _MAX_NODES:
            return f"more than {_MAX_NODES} instructions, counting every branch"
        for node in nodes:
            liftable = ops.is_elementwise(node) or node.op in (*_PLUMBING, *_TRANSPARENT, ops.CONDITIONAL)
            if not liftable or any(leaf.size != 1 for leaf in leaves(node.shape)):
                return f"`{node!r}`, where only scalar elementwise ops and conditionals are supported"
            pending += node.called
    return None


def _select(condition: Node, if_true: Node, if_false: Node) -> Node:
    if not if_true.is_tuple:
        return build.select(condition, if_true, if_false)
    pairs = zip(build.elements(if_true), build.elements(if_false))
    return build.tuple_(_select(condition, x, y) for x, y in pairs)


def _all_branches(node: Node, operands: Sequence[Node], dims: tuple[int, ...]) -> Node:
    selector = operands[0]
    *others, result = (_lift(branch, [x], dims) for branch, x in zip(node.called, operands[1:]))
    for index, other in enumerate(others):
        taken = selector if selector.dtype is dtypes.PRED else Term(selector).equals(index).node
        result = _select(taken, other, result)
    return result


def _lift(computation: Computation, arguments: Sequence[Node], dims: tuple[int, ...]) -> Node:
    lifted = dict(zip(computation.parameters, arguments))
    for node in computation.nodes[len(arguments) :]:
        operands = [lifted[operand] for operand in node.operands]
        if node.op is ops.CONSTANT:
            value = node.attrs["value"]
            scalar = Node(
                node.op, ArrayShape(node.dtype), (), {"value": value if value is None else value.reshape(())}
            )
            lifted[node] = build.broadcast(scalar, dims, ())
        elif node.op in _TRANSPARENT:
            lifted[node] = operands[0]
        elif node.op is ops.TUPLE:
            lifted[node] = build.tuple_(operands)
        elif node.op is ops.GET_TUPLE_ELEMENT:
            lifted[node] = build.element(operands[0], node.attrs["index"])
        elif node.op is ops.CONDITIONAL:
            lifted[node] = _all_branches(node, operands, dims)
        else:
            shape = ArrayShape(node.dtype, dims)
            lifted[node] = Node(node.op, shape, tuple(operands), node.attrs, node.name, node.metadata)
    return lifted[computation.root]


def apply_elementwise(computation: Computation, arguments: Sequence[Node]) -> Node:
    """A scalar computation, applied to each element of arrays of equal dimensions."""
    if obstacle := _obstacle(computation):
        raise HlowError(f"its computation {computation.name} holds {obstacle}")
    return _lift(computation, arguments, arguments[0].dims)


def map_over(computation: Computation, arguments: Sequence[Node]) -> list[Node] | None:
    """The same, as a list of results, or None if the computation cannot be applied to whole arrays."""
    if _obstacle(computation):
        return None
    return build.elements(_lift(computation, arguments, arguments[0].dims))


def straighten(computation: Computation) -> Computation:
    """An equal computation of scalar elementwise ops, constants and tuples alone."""
    if is_straight(computation):
        return computation
    shapes = [parameter.shape for parameter in computation.parameters]
    return build.computation(computation.name, shapes, lambda *xs: apply_elementwise(computation, xs))


def map_(node: Node) -> Node:
    """A computation that cannot be applied to whole arrays runs in a loop over the elements."""
    function = node.attrs["to_apply"]
    if not _obstacle(function) or function.effects:
        return apply_elementwise(function, node.operands)
    (results,) = scan(function, [build.reshape(x, (node.array.size,)) for x in node.operands], [], 0)
    return build.reshape(results, node.dims)
