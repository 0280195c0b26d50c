"""A module with its arguments, and the smaller cases that can be cut from one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node, post_order
from hlow.passes.implicit import make_explicit
from hlow.reference.evaluator import Evaluator, branch_taken
from hlow.reference.values import Array, Value, flatten, nested
from hlow.runtime import user_calls

_MOST_TRIPS = 1000


def _evaluator() -> Evaluator:
    return Evaluator(user_calls.python_functions())


class Case(NamedTuple):
    module: Module
    arguments: list[Value]  # one for each parameter

    @staticmethod
    def seeded(module: Module, arrays: Sequence[Array], seed: int) -> Case:
        """A program that draws random numbers takes the seed as an argument, so that its parts draw the same.

        They are those of the first call after `hlow.seed(seed)`. If it has checks too, it gives their status.
        """
        explicit, implicit = make_explicit(module)
        if implicit.takes_seed:
            module, arrays = explicit, [*arrays, np.array(seed, np.uint64)]
        flat = iter(arrays)
        return Case(module, [nested(flat, parameter.shape) for parameter in module.entry.parameters])

    @property
    def arrays(self) -> list[Array]:
        return flatten(tuple(self.arguments))

    @np.errstate(all="ignore")
    def reference_results(self) -> list[Array]:
        return flatten(_evaluator().run(self.module.entry, self.arguments))

    @np.errstate(all="ignore")
    def reference_values(self) -> dict[Node, Value]:
        entry, evaluator = self.module.entry, _evaluator()
        values = dict(zip(entry.parameters, self.arguments))
        for node in entry.nodes[len(values) :]:
            values[node] = evaluator.step(node, [values[operand] for operand in node.operands])
        return values

    def entering(self, computation: Computation, arguments: Sequence[Value]) -> Case:
        return Case(replace(self.module, entry=computation, aliases=(), donors=()), list(arguments))

    def returning(self, root: Node, given: Mapping[Node, Value] | None = None) -> Case:
        """What `root` needs. The nodes in `given` become parameters, and unused parameters go."""
        known = dict(zip(self.module.entry.parameters, self.arguments)) | dict(given or {})
        needed = post_order([root], set(known))
        inputs = dict.fromkeys(
            x for x in (root, *(x for node in needed for x in node.operands)) if x in known
        )
        copies = {node: build.parameter(n, node.shape, node.name) for n, node in enumerate(inputs)}
        parameters = list(copies.values())
        for node in needed:
            copies[node] = node.with_operands([copies[operand] for operand in node.operands])
        return self.entering(Computation("main", parameters, copies[root]), [known[node] for node in inputs])

    def inner_cases(self, node: Node, operands: Sequence[Value]) -> Iterator[tuple[str, Case]]:
        """Each run of a computation that the node makes, and how to refer to it."""
        if node.op in (ops.CALL, ops.FUSION):
            yield f"called by %{node.name}", self.entering(node.called[0], operands)
        elif node.op is ops.CONDITIONAL:
            taken = branch_taken(node, operands[0])
            branch = self.entering(node.called[taken], [operands[1 + taken]])
            yield f"in branch {taken} of %{node.name}", branch
        elif node.op is ops.WHILE:
            (state,), body = operands, node.attrs["body"]
            for trip in range(1, _MOST_TRIPS + 1):
                if not self.entering(node.attrs["condition"], [state]).reference_results()[0]:
                    return
                case = self.entering(body, [state])
                yield f"in trip {trip} of %{node.name}", case
                state = nested(iter(case.reference_results()), node.shape)
