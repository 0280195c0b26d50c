"""Finds the instruction that made a NaN. One that a `select` drops on the way is not the culprit."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlow.compiler.dump.names import StableNames
from hlow.explain.cases import Case
from hlow.explain.places import located
from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Computation, Node
from hlow.reference.evaluator import Evaluator
from hlow.reference.values import Array, Value, flatten
from hlow.runtime import user_calls

_PASSES_ON = (ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.CALL, ops.FUSION, ops.WHILE, ops.CONDITIONAL)


class _Birth(NamedTuple):
    order: int
    lines: list[str]


@np.errstate(all="ignore")
def has_nan(array: Array) -> bool:
    return dtypes.from_numpy(array.dtype).real.is_float and bool(np.isnan(array).any())


def _how(node: Node, array: Array, operands: Sequence[Value]) -> str:
    nans = np.isnan(array)
    place = tuple(map(int, np.unravel_index(np.argmax(nans), array.shape)))
    text = f"  {np.count_nonzero(nans):,} of its {array.size:,} elements are NaN"
    text += f", the first at {list(place)}" * bool(place)
    if ops.ELEMENTWISE in node.op.traits:
        return f"{text}, where it computes {node.op.name}({', '.join(str(x[place]) for x in operands)})"
    is_infinite = any(x.dtype == array.dtype and np.isinf(x).any() for x in flatten(tuple(operands)))
    return text + "; an operand holds an infinity" * is_infinite


class _Tracer(Evaluator):
    """Knows where the NaNs of each living array were born."""

    def __init__(self) -> None:
        super().__init__(user_calls.python_functions())
        self.births: dict[int, _Birth] = {}
        self._order = itertools.count()
        self._callers: list[tuple[Node, list[int]]] = []

    def run(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        if self._callers and computation is self._callers[-1][0].attrs.get("body"):
            self._callers[-1][1][0] += 1
        return super().run(computation, arguments)

    def step(self, node: Node, operands: Sequence[Value]) -> Value:
        if self._callers and self._callers[-1][0].op not in _PASSES_ON:  # within a reducer
            return super().step(node, operands)
        self._callers.append((node, [0]))
        value = super().step(node, operands)
        self._callers.pop()
        if node.op not in _PASSES_ON:
            self.note(node, value, operands)
        return value

    def note(self, node: Node, value: Value, operands: Sequence[Value] = ()) -> None:
        for array in flatten(value):
            if id(array) not in self.births and has_nan(array):
                self.births[id(array)] = self._inherited(node, operands) or self._born(node, array, operands)
                weakref.finalize(array, self.births.pop, id(array), None)

    def _inherited(self, node: Node, operands: Sequence[Value]) -> _Birth | None:
        arrays = flatten(tuple(operands))
        if node.op is ops.SELECT:
            chosen = zip(arrays[1:], (arrays[0], ~arrays[0]))
            arrays = [x for x, mask in chosen if (np.isnan(x) & mask).any()]
        return min((self.births[id(x)] for x in arrays if id(x) in self.births), default=None)

    def _born(self, node: Node, array: Array, operands: Sequence[Value]) -> _Birth:
        within = [
            f"in trip {trips} of %{x.name}" if x.op is ops.WHILE else f"called by %{x.name}"
            for x, (trips,) in reversed(self._callers)
        ]
        title = "the NaN was passed in as" if node.op is ops.PARAMETER else "the NaN was made by"
        return _Birth(next(self._order), [title, *located(node, within), _how(node, array, operands)])


@np.errstate(all="ignore")
def find_nan(case: Case) -> list[str]:
    """Nothing, if the reference evaluator's results have no NaN."""
    StableNames().apply(case.module)
    tracer, entry = _Tracer(), case.module.entry
    for parameter, value in zip(entry.parameters, case.arguments):
        tracer.note(parameter, value)
    results = flatten(tracer.run(entry, case.arguments))
    births = [tracer.births[id(x)] for x in results if id(x) in tracer.births]
    return min(births).lines if births else []
