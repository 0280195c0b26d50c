"""The bounds that a user gives, and the static module for them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from hlow.backends.interface import Backend, Signature, is_built_in
from hlow.compiler.compiled import Outline
from hlow.compiler.varying.ladder import Ladder
from hlow.errors import HlowError
from hlow.hlo import sizes, symbolic
from hlow.hlo.ir import Module
from hlow.hlo.sizes import MAX_SIZE, Symbol

if TYPE_CHECKING:
    from hlow.passes.padding import Padded


def checked_bounds(bounds: object, symbols: Iterable[Symbol]) -> dict[str, int]:
    """What a user passed as `bounds`, for a program with these symbols."""
    if not isinstance(bounds, Mapping):
        raise HlowError(f"bounds must map the names of sizes to numbers, not be {bounds!r}")
    names, found = list(dict.fromkeys(symbol.name for symbol in symbols)), {}
    for name, bound in bounds.items():
        if name not in names:
            known = f"its sizes are {', '.join(names)}" if names else "all its sizes are fixed"
            raise HlowError(f"the program has no size {name!r} to bound: {known}")
        with suppress(TypeError):
            found[name] = operator.index(bound)
        if not 0 < found.get(name, 0) < MAX_SIZE:
            raise HlowError(
                f"the bound of {name} must be a whole number from 1 to {MAX_SIZE - 1:,}, not {bound!r}"
            )
    return found


def bounded(module: Module, bounds: Mapping[str, int]) -> Module:
    """A bound only ever narrows a symbol's own range. Each stays a symbol, so that arguments are checked."""
    narrowed = {}
    for symbol in symbolic.argument_symbols(module):
        if (bound := bounds.get(symbol.name, MAX_SIZE)) < symbol.low:
            raise HlowError(
                f"the size {symbol.name} is at least {symbol.low}, so its bound cannot be {bound}"
            )
        if bound < symbol.high:
            narrowed[symbol] = sizes.of(symbol._replace(high=bound))
    return symbolic.substituted(module, narrowed) if narrowed else module


def follows_sizes(backend: Backend) -> bool:
    """A back end from outside hlow gets plain static programs, even if it extends one of hlow's."""
    return backend.follows_sizes and is_built_in(type(backend))


def outlined(module: Module, bounds: Mapping[str, int], backend: Backend, donated: list[int]) -> Outline:
    module = bounded(module, bounds)
    # Another processor's arrays are passed whole, however little of them its loops then touch.
    work_follows_sizes = follows_sizes(backend) and backend.target.kind == "cpu"
    return Outline(Signature.of(module), donated, Ladder.of(module, work_follows_sizes))


def first_variant(module: Module, backend: Backend) -> Module:
    """What to show of a program: itself, or if its sizes vary, the static module for small ones."""
    if not symbolic.is_symbolic(module):
        return module
    from hlow.passes.padding import pad_to_bounds

    ladder = outlined(module, {}, backend, []).ladder
    return pad_to_bounds(ladder.narrowed(module, ladder.usual), follows_sizes(backend)).module


def padded(module: Module, backend: Backend) -> Padded:
    """One static module for all sizes up to their bounds, as a library needs."""
    from hlow.passes.padding import pad_to_bounds

    if unbounded := [x.name for x in symbolic.argument_symbols(module) if x.high == MAX_SIZE]:
        raise HlowError(
            f"a library needs a bound for each size, and {' and '.join(unbounded)} "
            f"{'has' if len(unbounded) == 1 else 'have'} none: pass bounds={{{unbounded[0]!r}: N}} to "
            f"hlow.compile, or --bound {unbounded[0]}=N"
        )
    return pad_to_bounds(module, follows_sizes(backend))
