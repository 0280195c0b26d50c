"""Finds the instruction at which compiled code first leaves the reference, and the pass that is at fault."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.backends.interface import Backend
from hlow.compiler import pipeline
from hlow.compiler.dump.names import StableNames
from hlow.compiler.dump.record import Record
from hlow.compiler.executable import Executable
from hlow.errors import HlowError
from hlow.explain.cases import Case
from hlow.explain.places import located
from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.shapes import leaves
from hlow.reference.values import Array, Value, flatten

# (module, results, expected results) -> a line for each result that differs
Comparison = Callable[[Module, Sequence[Array], Sequence[Array]], list[str]]


def compiled(module: Module, backend: Backend) -> Executable:
    options = pipeline.options_for(backend)
    return Executable(pipeline.loaded(pipeline.build(module, backend, options), backend, options))


def results_of(executable: Executable, case: Case) -> Sequence[Array]:
    results = executable(*case.arrays)
    return [x.__array__() for x in (results if isinstance(results, tuple) else [results])]


class _CulpritSearch:
    def __init__(self, backend: Backend, compare: Comparison) -> None:
        self.backend, self.compare = backend, compare

    def wrong_among(self, case: Case, nodes: list[Node], values: dict[Node, Value]) -> Node | None:
        """Compiles a program that returns these nodes, and gives the first that is wrong."""
        probe = case.returning(build.tuple_(nodes))
        results = iter(results_of(compiled(probe.module, self.backend), probe))
        for node in nodes:
            own = [next(results) for _ in leaves(node.shape)]
            if self.compare(case.returning(node).module, own, flatten(values[node])):
                return node
        return None

    def first_wrong(self, case: Case) -> tuple[Node, list[str]] | None:
        """Bisects on a cut through the instructions: all that crosses it is right, and `wrong` is not."""
        values, root = case.reference_values(), case.module.entry.root
        if not (
            wrong := self.wrong_among(case, list(root.operands) if root.op is ops.TUPLE else [root], values)
        ):
            return None
        cleared: set[Node] = set(case.module.entry.parameters)
        while len(suspects := post_order([wrong], set(cleared))) > 1:
            before, after = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            read_later = {operand for node in after for operand in node.operands}
            if earlier := self.wrong_among(case, [node for node in before if node in read_later], values):
                wrong = earlier
            else:
                cleared.update(before)
        while wrong.op is ops.GET_TUPLE_ELEMENT:
            wrong = wrong.operands[0]
        executable = None
        for where, inner in case.inner_cases(wrong, [values[operand] for operand in wrong.operands]):
            executable = executable or compiled(inner.module, self.backend)
            if self.compare(inner.module, results_of(executable, inner), inner.reference_results()):
                found = self.first_wrong(inner)
                return (found[0], [*found[1], where]) if found else (wrong, [])
        return wrong, []

    def pass_at_fault(self, case: Case) -> str | None:
        """The first pass after which the reference evaluator itself gives other results."""
        expected, last = case.reference_results(), case.module
        for name, module, _ in Record(case.module, self.backend, stops=True).passes:
            if module is not last:
                try:
                    results = case._replace(module=(last := module)).reference_results()
                except HlowError:  # A back end's own custom call.
                    break
                if self.compare(case.module, results, expected):
                    return name
        return None


def diagnose(case: Case, backend: Backend, compare: Comparison) -> list[str]:
    StableNames().apply(case.module)
    search = _CulpritSearch(backend, compare)
    if found := search.first_wrong(case):
        lines = ["the first instruction that differs is", *located(*found)]
    else:
        lines = ["no instruction differs when the program is compiled again"]
    if name := search.pass_at_fault(case):
        return [*lines, f"the pass at fault is {name}: the reference evaluator's own results change after it"]
    return [
        *lines,
        "no pass changes the results: the cause is in the generated code, or its order of rounding",
    ]
