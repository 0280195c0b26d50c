"""A call that was too big to inline becomes a conditional of one branch, which all its callers share."""

from __future__ import annotations

import functools

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import Rule, inlined
from hlow.hlo.shapes import TupleShape


def _taking_tuple(callee: Computation) -> Computation:
    packed = build.parameter(0, TupleShape(tuple(parameter.shape for parameter in callee.parameters)))
    return Computation(callee.name, [packed], *inlined(callee, build.elements(packed)))


def calls_to_conditionals() -> Rule:
    """A rule for the calls and fusions of one module."""
    branch_for = functools.cache(_taking_tuple)

    def rule(node: Node) -> Node:
        operands = build.constant(0, dtypes.S32), build.tuple_(node.operands)
        return build.make(ops.CONDITIONAL, *operands, branches=(branch_for(node.attrs["to_apply"]),))

    return rule
