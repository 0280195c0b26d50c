"""Gives instructions names that last through the passes, so that diffs are small and all stages agree."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.text.printer import Names


class StableNames:
    """A name is only a hint, so it may be set in place. A node keeps the one that it is first given."""

    def __init__(self) -> None:
        self._names = Names()
        self._given: set[str] = set()
        self._named: set[Node] = set()

    def apply(self, module: Module) -> None:
        # The input is named in the printer's order. Later, a fusion must be named before its body.
        computations = module.computations[:: -1 if self._named else 1]
        nodes = [node for computation in computations for node in computation.nodes]
        taken = {node.name for node in nodes if node in self._named}
        for node in nodes:
            if node in self._named:
                continue
            if node.name in taken or node.name not in self._given:
                node.name = self._names.unique(node.name or node.op.name)
            if node.op is ops.FUSION and not all(x.name for x in node.attrs["to_apply"].parameters):
                node.attrs["to_apply"].name = f"{node.name}.body"
                for parameter, operand in zip(node.attrs["to_apply"].parameters, node.operands):
                    parameter.name = f"{operand.name}.in"
            taken.add(node.name)
            self._given.add(node.name)
            self._named.add(node)
