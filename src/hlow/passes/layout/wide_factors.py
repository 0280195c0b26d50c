"""Widens the operands of a contraction that the machine has no narrow matrix unit for.

An operand that is computed or padded can then be stored wide, and the kernel reads it where it lies.
"""

from __future__ import annotations

from hlow.hlo.ir import Module, Node
from hlow.hlo.iteration import CONTRACTIONS
from hlow.hlo.rewrite import rewrite_ops
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.widening import Widener, is_mixed
from hlow.target.machine import Machine


def widen_factors(module: Module, machine: Machine) -> Module:
    widen = Widener()

    def rule(node: Node) -> Node | None:
        lacks_unit = is_mixed(node) and unit_of(node, machine).right == node.dtype.name
        return widen(node) if lacks_unit else None

    return rewrite_ops(module, CONTRACTIONS, rule)
