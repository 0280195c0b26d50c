"""Lay out a contraction's fixed operand, a constant or the same on every trip, as its kernel reads it.

The new layout sits behind a copy, which `fold-weights` and `hoist` work up to but not through.
"""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import as_matmul
from hlow.hlo.rewrite import rewrite_computations, rewrite_nodes
from hlow.passes.layout.units import unit_of
from hlow.passes.simplify.barriers import held_by_barrier
from hlow.target.machine import Machine

_SHORT_ROW = 64


def _stored(x: Node, order: list[int]) -> Node:
    """x, read from a copy whose dimensions lie in this order."""
    copy = build.make(ops.COPY, build.transpose(x, order))
    return build.transpose(copy, [order.index(d) for d in range(x.rank)])


def _in_panels(node: Node, machine: Machine) -> Node | None:
    matmul, (lhs, rhs), dims = as_matmul(node), node.operands, node.attrs["dims"]
    free = dims.rhs_free(rhs.rank) if node.op is ops.DOT else (dims.kernel_output,)
    if not matmul or len(free) != 1 or rhs.array.size != matmul.depth * matmul.columns:
        return None
    width = unit_of(node, machine).panel_width(machine, matmul.rows, matmul.columns)
    (axis,) = free
    if matmul.columns % width or matmul.columns == width or rhs.array.nbytes <= machine.l1_bytes // 2:
        return None
    split = build.reshape(rhs, (*rhs.dims[:axis], matmul.columns // width, width, *rhs.dims[axis + 1 :]))
    order = [axis, *(d for d in range(split.rank) if d not in (axis, axis + 1)), axis + 1]
    return node.with_operands([lhs, build.reshape(_stored(split, order), rhs.dims)])


def _by_columns(dot: Node, position: int) -> Node | None:
    """Short rows times a vector: each would need its lanes added up, and columns do not."""
    matrix, vector = dot.operands[position], dot.operands[1 - position]
    dims = dot.attrs["dims"]
    by_rows = (dims.rhs_contracting if position else dims.lhs_contracting) == (1,)
    if (
        matrix.rank != 2
        or vector.rank != 1
        or not by_rows
        or not 4 < matrix.dims[1] <= min(matrix.dims[0], _SHORT_ROW)
    ):
        return None
    return dot.with_operands([_stored(x, [1, 0]) if x is matrix else x for x in dot.operands])


def _is_constant(node: Node) -> bool:
    while node.op in (ops.TRANSPOSE, ops.RESHAPE, ops.REVERSE):
        node = node.operands[0]
    return node.op is ops.CONSTANT and node.attrs["value"] is not None


def _unchanging(body: Computation) -> set[Node]:
    results = body.root.operands if body.root.op is ops.TUPLE else ()
    elements = [(n, x) for n, x in enumerate(results) if x.op is ops.GET_TUPLE_ELEMENT]
    return {x for n, x in elements if x.attrs["index"] == n and x.operands[0] is body.parameters[0]}


def _past_barrier(x: Node, unchanging: set[Node]) -> Node:
    """A checkpoint holds back a loop's weights too, though they stay in memory whatever it does."""
    held = held_by_barrier(x)
    return held if held in unchanging else x


def arrange_weights(module: Module, machine: Machine) -> Module:
    loops = [node for each in module.computations for node in each.nodes if node.op is ops.WHILE]
    unchanging = {node for loop in loops for node in _unchanging(loop.attrs["body"])}

    def rule(node: Node) -> Node | None:
        if node.op not in (ops.DOT, ops.CONVOLUTION):
            return None
        node = node.with_operands([_past_barrier(x, unchanging) for x in node.operands])
        fixed = [n for n, x in enumerate(node.operands) if x in unchanging or _is_constant(x)]
        if 1 in fixed and (packed := _in_panels(node, machine)):
            return packed
        return next(filter(None, (_by_columns(node, n) for n in fixed if node.op is ops.DOT)), None)

    return rewrite_computations(module, lambda computation: rewrite_nodes(computation, rule))
