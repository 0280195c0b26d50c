"""Finds the instruction at which compiled code first leaves the reference, and the pass that is at fault."""

from __future__ import annotations

from hlow.backends.interface import Backend
from hlow.compiler import pipeline
from hlow.compiler.dump.names import StableNames
from hlow.compiler.executable import Executable
from hlow.errors import HlowError
from hlow.explain.cases import Case
from hlow.explain.places import located
from hlow.explain.record import Record
from hlow.explain.results import as_tuple, differences
from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node, post_order
from hlow.hlo.shapes import leaves
from hlow.reference.values import Value, flatten


def compiled(module: Module, backend: Backend) -> Executable:
    options = pipeline.options_for(backend)
    return Executable(pipeline.loaded(pipeline.build(module, backend, options), backend, options))


def _wrong_among(backend: Backend, case: Case, nodes: list[Node], values: dict[Node, Value]) -> Node | None:
    """Compiles a program that returns these nodes, and gives the first that is wrong."""
    probe = case.returning(build.tuple_(nodes))
    results = iter(as_tuple(compiled(probe.module, backend)(*probe.arrays)))
    for node in nodes:
        own = [next(results) for _ in leaves(node.shape)]
        if differences(case.returning(node).module, own, flatten(values[node])):
            return node
    return None


def _first_wrong(backend: Backend, case: Case) -> tuple[Node, list[str]] | None:
    """Bisects on a cut through the instructions: all that crosses it is right, and `wrong` is not."""
    values, root = case.reference_values(), case.module.entry.root
    results = list(root.operands) if root.op is ops.TUPLE else [root]
    if not (wrong := _wrong_among(backend, case, results, values)):
        return None
    cleared: set[Node] = set(case.module.entry.parameters)
    while len(suspects := post_order([wrong], set(cleared))) > 1:
        before, after = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        read_later = {operand for node in after for operand in node.operands}
        if earlier := _wrong_among(backend, case, [node for node in before if node in read_later], values):
            wrong = earlier
        else:
            cleared.update(before)
    while wrong.op is ops.GET_TUPLE_ELEMENT:
        wrong = wrong.operands[0]
    executable = None
    for where, inner in case.inner_cases(wrong, [values[operand] for operand in wrong.operands]):
        executable = executable or compiled(inner.module, backend)
        if differences(inner.module, as_tuple(executable(*inner.arrays)), inner.reference_results()):
            found = _first_wrong(backend, inner)
            return (found[0], [*found[1], where]) if found else (wrong, [])
    return wrong, []


def _pass_at_fault(backend: Backend, case: Case) -> str | None:
    """The first pass after which the reference evaluator itself gives other results."""
    expected, last = case.reference_results(), case.module
    for name, module, _ in Record(case.module, backend, stops=True).passes:
        if module is not last:
            try:
                results = case._replace(module=(last := module)).reference_results()
            except HlowError:  # A back end's own custom call.
                break
            if differences(case.module, results, expected):
                return name
    return None


def diagnose(case: Case, backend: Backend) -> list[str]:
    StableNames().apply(case.module)
    if found := _first_wrong(backend, case):
        lines = ["the first instruction that differs is", *located(*found)]
    else:
        lines = ["no instruction differs when the program is compiled again"]
    if name := _pass_at_fault(backend, case):
        return [*lines, f"the pass at fault is {name}: the reference evaluator's own results change after it"]
    return [
        *lines,
        "no pass changes the results: the cause is in the generated code, or its order of rounding",
    ]
