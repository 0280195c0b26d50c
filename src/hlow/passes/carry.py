"""Turns ops that read and change a hidden state into pure ones, by carrying that state as a value.

Loops, branches and calls that hold such an op take the state beside their operand, and give it back beside
their result.
"""

from __future__ import annotations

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
        self._callees: dict[Computation, Computation] = {}
        self._branches: dict[Computation, Computation] = {}
        self._loops: dict[tuple[Computation, ...], dict[str, Computation]] = {}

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
            start, before = self._loop_start(node, node.operands[0], state)
            made = Node(ops.WHILE, start.shape, (start,), self._loop(node, start.shape))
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

    def _callee(self, callee: Computation, state: Shape) -> Computation:
        if callee not in self._callees:
            last = build.parameter(len(callee.parameters), state)
            code = self.code(callee, callee.parameters, last)
            self._callees[callee] = Computation(callee.name, [*callee.parameters, last], *code)
        return self._callees[callee]

    def _branch(self, branch: Computation, state: Shape) -> Computation:
        if branch not in self._branches:
            pair = build.parameter(0, TupleShape((branch.parameters[0].shape, state)))
            code = self.code(branch, [build.element(pair, 0)], build.element(pair, 1))
            self._branches[branch] = Computation(branch.name, [pair], *code)
        return self._branches[branch]

    def _loop_start(self, loop: Node, variables: Node, state: Node) -> Code:
        """What a trip starts from. A condition cannot give back a state, so one that uses it runs here."""
        if loop.attrs["condition"] not in self._stateful:
            return Code(build.tuple_([variables, state]))
        test = self.code(loop.attrs["condition"], [variables], state)
        goes_on, state = build.elements(test.value)
        return Code(build.tuple_([variables, state, goes_on]), test.effects)

    def _loop(self, loop: Node, carried_shape: Shape) -> dict[str, Computation]:
        if loop.called not in self._loops:
            condition, body = loop.attrs["condition"], loop.attrs["body"]
            carried = build.parameter(0, carried_shape)
            variables, state, *tested = build.elements(carried)
            if tested:
                test = Code(tested[0])
            else:
                pair, effects = self.code(condition, [variables], state)
                test = Code(build.element(pair, 0), effects)
            carried_in = build.parameter(0, carried_shape)
            trip = self.code(body, [build.element(carried_in, 0)], build.element(carried_in, 1))
            following = self._loop_start(loop, *build.elements(trip.value))
            self._loops[loop.called] = {
                "condition": Computation(condition.name, [carried], *test),
                "body": Computation(
                    body.name, [carried_in], following.value, (*trip.effects, *following.effects)
                ),
            }
        return self._loops[loop.called]
