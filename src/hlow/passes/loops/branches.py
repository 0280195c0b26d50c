"""Simplifies conditionals: takes a branch that is known, and makes constants inside those that read them."""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import Code, copy_nodes, inlined
from hlow.passes.fold import is_literal
from hlow.passes.loops.control import code_of, elements_read
from hlow.passes.simplify.arithmetic import number


def known_branch(node: Node) -> int | None:
    selector, *operands = node.operands
    index = number(selector)
    if index is None:
        return None
    if selector.dtype is dtypes.PRED:
        return int(1 - index)
    return index if 0 <= index < len(operands) else len(operands) - 1


def with_constants_inside(node: Node) -> Code | None:
    """There they fold, fuse and bound loops. `dce` then drops the operands."""
    branches = tuple(map(_given_constants, node.attrs["branches"], node.operands[1:]))
    return None if branches == node.attrs["branches"] else code_of(node.with_attrs(branches=branches))


def _given_constants(branch: Computation, operand: Node) -> Computation:
    read = elements_read(branch, branch.parameters[0]) if operand.op is ops.TUPLE else None
    constants = {n: operand.operands[n] for n in read or () if is_literal(operand.operands[n])}
    if not constants:
        return branch
    copies: dict[Node, Node] = {}
    copy_nodes(constants.values(), copies)
    parameter = build.parameter(0, operand.shape)
    given = [copies[constants[n]] if n in constants else x for n, x in enumerate(build.elements(parameter))]
    return Computation(branch.name, [parameter], *inlined(branch, [build.tuple_(given)]))
