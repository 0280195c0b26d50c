"""Turns ops that read and change a hidden state into pure ones, by carrying that state as a value.

Loops, branches and calls that hold such an op take the state beside their operand, and give it back beside
their result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from hlow.errors import HlowError
from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import Code
from hlow.hlo.shapes import Shape, TupleShape

# (the op, the state before it) -> (its value, the state after it)
Step = Callable[[Node, Node], tuple[Node, Node]]


def carry_state(module: Module, uses_state: Callable[[Node], bool], step: Step, start: Node) -> Code:
    """The entry's code, on its own parameters. Its value is a tuple of the result and the last state."""
    return _Carrier(module, uses_state, step).code(module.entry, module.entry.parameters, start)


class _Carrier:
    def __init__(self, module: Module, uses_state: Callable[[Node], bool], step: Step) -> None:
        self._uses_state, self._step = uses_state, step
        self._stateful: set[Computation] = set()
        for computation in module.computations:
            if any(uses_state(node) or self._calls_stateful(node) for node in computation.nodes):
                self._stateful.add(computation)
        # Each is made once, however many nodes call it.
        self._callee = functools.cache(self._new_callee)
        self._branch = functools.cache(self._new_branch)
        self._loop = functools.cache(self._new_loop)

    def _calls_stateful(self, node: Node) -> bool:
        return not self._stateful.isdisjoint(node.called)

    def code(self, computation: Computation, arguments: Sequence[Node], state: Node) -> Code:
        """A copy of the computation on these arguments, which gives (its result, the state after it)."""
        copies = dict(zip(computation.parameters, arguments))
        effects: list[Node] = []
        for node in computation.nodes[len(arguments) :]:
            copy = node.with_operands([copies[operand] for operand in node.operands])
            if self._uses_state(node):
                copy, state = self._step(copy, state)
            elif self._calls_stateful(node):
                control = self._control(copy, state)
                copy, state = build.elements(control.value)[:2]
                effects += control.effects
            elif node.has_effect:
                effects.append(copy)
            copies[node] = copy
        return Code(build.tuple_([copies[computation.root], state]), tuple(effects))

    def _control(self, node: Node, state: Node) -> Code:
        """Its value starts with the node's result and the state."""
        before: tuple[Node, ...] = ()
        if node.op is ops.WHILE:
            condition, body = node.attrs["condition"], node.attrs["body"]
            start, before = self._loop_start(condition, node.operands[0], state)
            made = Node(ops.WHILE, start.shape, (start,), self._loop(condition, body, start.shape))
        elif node.op is ops.CONDITIONAL:
            selector, *operands = node.operands
            branches = tuple(self._branch(branch, state.shape) for branch in node.called)
            pairs = [build.tuple_([operand, state]) for operand in operands]
            made = build.make(ops.CONDITIONAL, selector, *pairs, branches=branches)
        elif node.op in (ops.CALL, ops.FUSION):
            callee = self._callee(node.attrs["to_apply"], state.shape)
            made = build.make(ops.CALL, *node.operands, state, to_apply=callee)
        else:
            raise HlowError(f"{node.op.name} {node.name}: its computation cannot draw numbers or make checks")
        made = build.labelled(made, node.name, node.metadata)
        return Code(made, (*before, made) if made.has_effect else before)

    def _new_callee(self, callee: Computation, state: Shape) -> Computation:
        last = build.parameter(len(callee.parameters), state)
        code = self.code(callee, callee.parameters, last)
        return Computation(callee.name, [*callee.parameters, last], *code)

    def _new_branch(self, branch: Computation, state: Shape) -> Computation:
        pair = build.parameter(0, TupleShape((branch.parameters[0].shape, state)))
        code = self.code(branch, [build.element(pair, 0)], build.element(pair, 1))
        return Computation(branch.name, [pair], *code)

    def _loop_start(self, condition: Computation, variables: Node, state: Node) -> Code:
        """What a trip starts from. A condition cannot give back a state, so one that uses it runs here."""
        if condition not in self._stateful:
            return Code(build.tuple_([variables, state]))
        test = self.code(condition, [variables], state)
        goes_on, state = build.elements(test.value)
        return Code(build.tuple_([variables, state, goes_on]), test.effects)

    def _new_loop(self, condition: Computation, body: Computation, shape: Shape) -> dict[str, Computation]:
        carried = build.parameter(0, shape)
        variables, state, *tested = build.elements(carried)
        if tested:
            test = Code(tested[0])
        else:
            pair, effects = self.code(condition, [variables], state)
            test = Code(build.element(pair, 0), effects)
        carried_in = build.parameter(0, shape)
        trip = self.code(body, [build.element(carried_in, 0)], build.element(carried_in, 1))
        following = self._loop_start(condition, *build.elements(trip.value))
        return {
            "condition": Computation(condition.name, [carried], *test),
            "body": Computation(body.name, [carried_in], following.value, trip.effects + following.effects),
        }
