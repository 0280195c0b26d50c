"""Which values of kernel IR are worth rendering."""

from __future__ import annotations

from hlow.kernel.ir import VOID, Block, Function, Loop, Value

_RESULTS_WITH_EFFECTS = ("call", "call_pointer", "call_intrinsic", "atomic", "compare_exchange")


def live_values(function: Function) -> set[Value]:
    """The values that an effect depends on."""
    live: set[Value] = set()
    _mark(function.body, live)
    return live


def _mark(block: Block, live: set[Value]) -> None:
    for statement in reversed(block.statements):
        if isinstance(statement, Value):
            if statement in live or statement.type is VOID or statement.op in _RESULTS_WITH_EFFECTS:
                live.add(statement)
                live.update(statement.args)
        elif isinstance(statement, Loop):
            _mark(statement.body, live)
            live.update(
                bound for bound in (statement.start, statement.stop, statement.step) if bound is not None
            )
        else:
            live.add(statement.condition)
            for branch in (statement.then, statement.otherwise):
                if branch:
                    _mark(branch, live)
