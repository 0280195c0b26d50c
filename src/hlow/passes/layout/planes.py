"""Hold short vectors as planes where each meets many others, as the points in a table of distances do.

x[i, None, :] - y[None, j, :] is best vectorised along j, which needs y with j as its minor dimension. The
broadcast is left with its dimensions out of order, so this must follow the last simplification. Likewise a
tall matrix times a few columns is best vectorised along the sum.
"""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import rewrite_ops
from hlow.passes.layout.matmuls import unit_of
from hlow.target.machine import Machine
from hlow.target.matrix_units import has_few_columns

_ADDING_STEPS = 64  # to add up the lanes of one vector, in steps on single elements
_TRANSPOSING_STEPS = 8  # for each element
_LARGE_MATRIX = 1 << 15  # elements


def _is_cheap_to_transpose(x: Node, steps: int) -> bool:
    return _TRANSPOSING_STEPS * x.array.size <= steps


def _is_quicker_in_planes(node: Node) -> bool:
    """For a map whose last axis is then reduced: whether vectors had better run along the axis before."""
    if not ops.is_elementwise(node) or node.rank < 2:
        return False
    *_, points, components = node.dims
    is_mostly_adding = components < _ADDING_STEPS
    if not is_mostly_adding or points <= components:
        return False
    sources = [x.operands[0] if x.op is ops.BROADCAST else x for x in node.operands]
    return all(_is_cheap_to_transpose(x, node.array.size) for x in sources)


def _as_planes(spread: Node) -> Node:
    (source,), axes = spread.operands, spread.attrs["dimensions"]
    if tuple(axes[-2:]) != (spread.rank - 2, spread.rank - 1):
        return spread
    order = [*range(source.rank - 2), source.rank - 1, source.rank - 2]
    return build.broadcast(build.transpose(source, order), spread.dims, [axes[d] for d in order])


def _is_stored_whole(node: Node, users: dict[Node, list[Node]], depth: int = 0) -> bool:
    """Whether the pairs reach memory before a reduction, so that they had better keep their layout."""
    onward = [user for user in users[node] if user.op is not ops.REDUCE]
    if not users[node] or depth > 4 or not all(ops.is_elementwise(x) or x.op is ops.MASK for x in onward):
        return True
    return any(_is_stored_whole(user, users, depth + 1) for user in onward)


def _with_columns_as_planes(dot: Node, machine: Machine) -> Node | None:
    (lhs, rhs), dims, last = dot.operands, dot.dot_dims, dot.operands[1].rank - 1
    is_row_major = dims.lhs_contracting == (lhs.rank - 1,) and dims.rhs_contracting == (last - 1,)
    if not is_row_major or last in dims.rhs_batch:
        return None
    depth, columns = rhs.dims[-2:]
    lanes = machine.lanes(max(dot.dtype.itemsize, 4), dot.dtype.is_integer)
    is_tall = lhs.array.size >= _LARGE_MATRIX and _is_cheap_to_transpose(rhs, lhs.array.size)
    if not is_tall or columns < 2 or not has_few_columns(columns, depth, lanes):
        return None
    if unit_of(dot, machine).parts == 1:  # Or each row would widen them again.
        rhs = build.convert(rhs, dot.dtype)
    planes = build.pack(rhs, [*range(last - 1), last, last - 1])
    return build.contraction_like(dot, lhs, planes, dims=dims._replace(rhs_contracting=(last,)))


def use_planes(module: Module, machine: Machine) -> Module:
    spreads = {
        (operand.shape, operand.attrs["dimensions"])
        for computation in module.computations
        for node in computation.nodes
        for operand in node.operands
        if operand.op is ops.BROADCAST and operand.rank > 1
        if _is_quicker_in_planes(node) and not _is_stored_whole(node, computation.users)
    }

    def rule(node: Node) -> Node | None:
        if node.op is ops.DOT:
            return _with_columns_as_planes(node, machine)
        is_chosen = node.op is ops.BROADCAST and (node.shape, node.attrs["dimensions"]) in spreads
        return _as_planes(node) if is_chosen else None

    return rewrite_ops(module, (ops.DOT, ops.BROADCAST) if spreads else (ops.DOT,), rule)
