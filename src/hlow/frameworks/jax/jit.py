"""`hlow.jit`. JAX is imported by the first use, so that `help(hlow)` and `import *` work without it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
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
    shapes: Any = None,
    bounds: Mapping[str, int] | None = None,
    constraints: Names = None,
    target: str | None = None,
    threads: int | None = None,
    relaxed: bool | None = None,
) -> Callable[..., Any]:
    """Like `jax.jit`, but hlow compiles the function, and the results are NumPy arrays.

    `shapes` names the axes that vary, so that one program serves all their sizes. It has an entry such as
    "batch, length, _" or None for each argument, or is a dict of them by position or by name.
    `bounds` gives the greatest values of those sizes, and `constraints` others, such as "length >= 2".
    `target`, `threads` and `relaxed` are those of `hlow.compile`. Without a function, this gives a decorator.
    """
    from hlow.frameworks.jax.dispatch import Selection, jitted
    from hlow.frameworks.jax.shapes import VaryingAxes

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise HlowError(f"hlow.jit takes a function, not a {type(function).__name__}")
        static = Selection.of(function, "static", static_argnums, static_argnames)
        donated = Selection.of(function, "donate", donate_argnums, donate_argnames)
        if both := static.numbers & donated.numbers or static.names & donated.names:
            raise HlowError(f"argument {next(iter(both))!r} cannot be both static and donated")
        axes = VaryingAxes(function, shapes, bounds, constraints)
        places = [place for place, shape in axes.given.items() if shape is not None]
        numbers = [place for place in places if isinstance(place, int)]
        varying = Selection.of(function, "varying", numbers, [x for x in places if x not in numbers])
        if both := static.numbers & varying.numbers or static.names & varying.names:
            raise HlowError(f"argument {next(iter(both))!r} is static, so it has no shape")
        options = {"target": target, "threads": threads, "relaxed": relaxed}
        return jitted(function, static, donated, axes, options)

    return decorate if function is None else decorate(function)
