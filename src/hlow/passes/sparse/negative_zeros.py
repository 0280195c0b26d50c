"""Finds the arrays that cannot hold -0, to which adding +0 does nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from hlow.hlo import ops
from hlow.hlo.combiners import keeps_the_update, plain_ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import VIEWS
from hlow.hlo.shapes import Shape, TupleShape

# Whether a value may hold -0. It is nested as the value is.
Risk = bool | tuple["Risk", ...]
Variable = tuple[Computation, int]  # a loop's body, and a place in its state

_LARGEST_SCANNED = 1 << 20  # elements of a constant
_PASS_ON = VIEWS | {ops.GATHER, ops.SUBTRACT, ops.OPT_BARRIER}  # x - y is -0 only if x is.


def _either(a: Risk, b: Risk) -> Risk:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return tuple(map(_either, a, b))
    return a or b


def _unknown(shape: Shape) -> Risk:
    if isinstance(shape, TupleShape):
        return tuple(map(_unknown, shape.elements))
    return shape.dtype.is_float or shape.dtype.is_complex


class NegativeZeros:
    """Optimistic: a loop's variable is taken to hold none, until its start or a trip shows that it may."""

    def __init__(self, module: Module, settled: Collection[Variable] = ()) -> None:
        """The `settled` variables are known to start without one."""
        self._settled = settled
        self._risks: dict[Node, Risk] = {}
        self._visit_blindly(module.entry)

    def may_be_in(self, array: Node) -> bool:
        return bool(self._risks.get(array, array.dtype.is_float))

    def _visit_blindly(self, computation: Computation) -> None:
        self._visit(computation, [_unknown(parameter.shape) for parameter in computation.parameters])

    def _visit(self, computation: Computation, arguments: list[Risk]) -> Risk:
        """The risk of the result. The nodes' own must hold for every caller, so they only ever grow."""
        risks, changed = self._risks, computation.root not in self._risks
        for parameter, risk in zip(computation.parameters, arguments):
            merged = _either(risks.get(parameter, risk), risk)
            changed |= merged != risks.get(parameter)
            risks[parameter] = merged
        for node in computation.nodes if changed else ():
            if node.op is not ops.PARAMETER:
                risk = self._risk(node, [risks[operand] for operand in node.operands])
                risks[node] = _either(risks.get(node, risk), risk)
        return risks[computation.root]

    def _risk(self, node: Node, given: list[Risk]) -> Risk:
        op = node.op
        if op is ops.TUPLE:
            return tuple(given)
        if op is ops.GET_TUPLE_ELEMENT and isinstance(given[0], tuple):
            return given[0][node.attrs["index"]]
        if op is ops.WHILE and isinstance(given[0], tuple):
            return self._loop(node, given[0])
        if op is ops.CONDITIONAL:
            first, *others = (self._visit(branch, [risk]) for branch, risk in zip(node.called, given[1:]))
            for other in others:
                first = _either(first, other)
            return first
        for callee in node.called:  # It may share its branches and loops with code that is followed.
            self._visit_blindly(callee)
        if op in _PASS_ON:
            return given[0]
        if node.is_tuple or not node.dtype.is_float:
            return _unknown(node.shape)
        if op is ops.CONSTANT:
            value = node.attrs["value"]
            is_known = value is not None and value.size <= _LARGEST_SCANNED
            return not is_known or bool(np.signbit(node.value[node.value == 0].astype(np.float64)).any())
        if op is ops.ADD:
            return all(given)
        if op is ops.SCATTER and plain_ops(node.attrs["to_apply"]) == [ops.ADD]:
            return given[0]
        if op is ops.SCATTER and not keeps_the_update(node.attrs["to_apply"]):
            return True
        if op in (ops.SCATTER, ops.DYNAMIC_UPDATE_SLICE, ops.PAD, ops.CONCATENATE, ops.SELECT):
            return any(given)  # Indices and conditions add nothing, as they are no floats.
        return True

    def _loop(self, loop: Node, start: tuple[Risk, ...]) -> Risk:
        body = loop.attrs["body"]
        state: Risk = tuple(False if (body, n) in self._settled else risk for n, risk in enumerate(start))
        while (after := _either(state, self._visit(body, [state]))) != state:
            state = self._spread(body, after)
        state = _either(state, start)  # The first trips may be all, and settle nothing.
        self._visit(loop.attrs["condition"], [state])
        return state

    def _spread(self, body: Computation, given: Risk) -> Risk:
        """Follows risks from variable to variable. Visits to the whole body would take one step each."""
        if body.root.op is not ops.TUPLE or not isinstance(given, tuple):
            return given
        risks, state = self._risks, list(given)
        places: defaultdict[Node, list[int]] = defaultdict(list)
        for n, result in enumerate(body.root.operands):
            places[result].append(n)
        readers: defaultdict[int, list[Node]] = defaultdict(list)
        for user in body.users[body.parameters[0]]:
            if user.op is ops.GET_TUPLE_ELEMENT:
                readers[user.attrs["index"]].append(user)
        pending = [result for result in places if risks[result] is True]
        while pending:
            node = pending.pop()
            reached = []
            for n in places[node]:
                state[n] = True
                reached += readers[n]
            for user in body.users[node]:
                if risks[user] is False and self._risk(user, [risks[x] for x in user.operands]):
                    reached.append(user)
            for each in reached:
                if risks[each] is False:
                    risks[each] = True
                    pending.append(each)
        return tuple(state)
