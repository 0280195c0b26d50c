"""A kernel that is long with one math function calls it, and that is then compiled once for a machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.kernel.builder import Builder
from hlow.kernel.ir import Function, Type, Unit, Value

# A call spills every vector register, which only a body that has run out of them anyway does not notice.
_INLINED_USES = 16


def inlined_or_called(b: Builder, rule: Callable[..., Value], args: Sequence[Value]) -> Value:
    """rule(b, *args), with the same bits either way."""
    type = args[0].type
    can_call = type.lanes > 1 and b.machine.triple.startswith(("x86", "aarch64", "arm64"))
    # A rule may take a short cut for a constant, and a call is never hoisted out of a loop.
    would_lose = any(x.constant is not None for x in args) or all(x.block is not b.block for x in args)
    if can_call and not would_lose:
        b.math_uses[rule, type] += 1
        if b.math_uses[rule, type] > _INLINED_USES:
            return b.call(b.unit.shared((rule, type), lambda: _alone(b.unit, rule, type, len(args))), *args)
    return rule(b, *args)


def _alone(unit: Unit, rule: Callable[..., Value], type: Type, count: int) -> Function:
    b = Builder(unit, f"{rule.__name__}_{type}", [type] * count, type)
    b.return_(rule(b, *b.parameters))
    return b.function
