"""`hlow.jit`. JAX is imported by the first use, so that `help(hlow)` and `import *` work without it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from hlow.errors import HlowError

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    target: str | None = None,
    threads: int | None = None,
) -> Callable[..., Any]:
    """Like `jax.jit`, but hlow compiles the function, and the results are NumPy arrays.

    `target` and `threads` are those of `hlow.compile`. Without a function, this gives a decorator.
    """
    from hlow.frameworks.jax.dispatch import Selection, jitted

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise HlowError(f"hlow.jit takes a function, not a {type(function).__name__}")
        static = Selection.of(function, "static", static_argnums, static_argnames)
        donated = Selection.of(function, "donate", donate_argnums, donate_argnames)
        if both := static.numbers & donated.numbers or static.names & donated.names:
            raise HlowError(f"argument {next(iter(both))!r} cannot be both static and donated")
        return jitted(function, static, donated, {"target": target, "threads": threads})

    return decorate if function is None else decorate(function)
