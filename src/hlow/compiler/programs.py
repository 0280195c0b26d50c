"""From sources to a program's functions and state, to their code, and to an executable."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from hlow.backends.interface import Backend, Options
from hlow.compiler import adapters, pipeline
from hlow.compiler.compiled import Compiled, Function, Program
from hlow.compiler.executable import Executable, LoadedProgram, NamedFunctions, with_own_state
from hlow.compiler.state import State
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.readers import parse
from hlow.readers.source import Source
from hlow.readers.state import StateArray

Save = Callable[[Program, Any, bool], None]  # to a path, with the weights in a file of their own or not


def declared(
    source: Source | Module,
    backend: Backend,
    settings: dict[str, Any],
    bounds: Mapping[str, int],
    relaxed: bool = False,
) -> Program:
    """With nothing compiled yet."""
    sources: Mapping[str, Source | Module] = {"": source}
    if isinstance(source, Source) and source.form == "functions":
        sources = source.content
    functions: dict[str, Function] = {}
    state: dict[str, StateArray] = {}
    for name, each in sources.items():
        arrays = each.state if isinstance(each, Source) else ()
        for array in arrays:
            _check_same(state.setdefault(array.name, array), array, name)
        state_names = tuple(array.name for array in arrays)
        functions[name] = Function(_sharing(each) if len(sources) > 1 else each, state_names)
    return Program(functions, tuple(state.values()), dict(bounds), backend, settings, relaxed)


def _sharing(source: Source | Module) -> Source | Module:
    if isinstance(source, Source):
        return source._replace(shares_weights=True)
    from hlow.hlo.rewrite import with_weights

    return with_weights(source, are_shared=True)


def _check_same(first: StateArray, array: StateArray, function: str) -> None:
    if array.shape != first.shape:
        difference = f"is {array.shape} in {function!r}, but {first.shape} in an earlier function"
    elif array.initial is not first.initial and not np.array_equal(array.initial, first.initial):  # type: ignore[arg-type]
        difference = f"starts with other values in {function!r} than in an earlier function"
    else:
        return
    raise HlowError(f"functions share state by name, and {array.name!r} {difference}")


def check_bounds(program: Program, bounds: object) -> dict[str, int]:
    """What a user passed as `bounds`. Each must name a size of some function."""
    if bounds is None or bounds == {}:
        return {}
    from hlow.compiler.varying.bounds import checked_bounds
    from hlow.hlo.symbolic import argument_symbols

    modules = (parse(function.source) for function in program.functions.values())
    return checked_bounds(bounds, [symbol for module in modules for symbol in argument_symbols(module)])


def built(program: Program, options: Options, donate: pipeline.Donation | None = None) -> Program:
    """Compiles the functions that have no code. By default each donates what it says."""
    functions = {
        name: _built(function, program, options, list(function.donated) if donate is None else donate)
        for name, function in program.functions.items()
    }
    return program._replace(functions=functions)


def _built(function: Function, program: Program, options: Options, donate: pipeline.Donation) -> Function:
    if _is_for_each_size(function):
        return function._replace(donated=() if donate is True else tuple(donate))
    if not function.compiled and not function.outline:
        assert isinstance(function.source, Source | Module)
        source, state_count = pipeline.with_own_weights(function.source), len(function.state)
        made = pipeline.cached_or_built(source, program.backend, options, donate, state_count, program.bounds)
        function = function._replace(source=source, donated=_by_user(made.donated, state_count))
        if isinstance(made, Compiled):
            return function._replace(compiled=made)
        function = function._replace(outline=made, variants={})
    if function.outline:
        from hlow.compiler.varying.variants import Variants

        return function._replace(varying=Variants(function, program, options))
    return function


def _is_for_each_size(function: Function) -> bool:
    return isinstance(function.source, Source) and function.source.form == "each-size"


def _by_user(donated: list[int], state_count: int) -> tuple[int, ...]:
    return tuple(donated[: len(donated) - state_count])


def _loaded(function: Function, program: Program, options: Options) -> LoadedProgram:
    if function.compiled:
        loaded = pipeline.loaded(function.compiled, program.backend, options)
    elif _is_for_each_size(function):
        from hlow.compiler import each_size

        def load(source: Source) -> LoadedProgram:
            exact = _built(function._replace(source=source), program, options, list(function.donated))
            return _loaded(exact, program, options)

        assert isinstance(function.source, Source)
        loaded = each_size.loaded(function.source, function.donated, load)
    else:
        from hlow.compiler.varying import runner

        loaded = runner.loaded(function.varying)
    captures = function.source.captures if isinstance(function.source, Source) else None
    return adapters.with_captures(loaded, captures) if captures else loaded


def executable(
    program: Program,
    options: Options,
    save: Save | None,
    adapt: Callable[[LoadedProgram], LoadedProgram] | None = None,
) -> Executable:
    loaded = {name: _loaded(function, program, options) for name, function in program.functions.items()}
    if adapt:
        loaded = {name: adapt(each) for name, each in loaded.items()}

    def alone(name: str, state: State) -> Executable:
        function = program.functions[name]
        only = program._replace(functions={"": function})
        return Executable(
            adapters.with_state(loaded[name], function.state, state), save and partial(save, only), only
        )

    def together(state: State) -> Executable:
        functions = {name: with_own_state(partial(alone, name), state) for name in loaded}
        return NamedFunctions(functions, save and partial(save, program))

    return with_own_state(partial(alone, "") if "" in loaded else together, State(program.state))
