"""A function under `hlow.jit`: sorts out a call's arguments, and keeps one program for each signature."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlow.errors import HlowError
from hlow.frameworks.jax.program import (
    TRACING,
    CompiledFunction,
    JaxArray,
    LeafType,
    NeedsFixedShapes,
    Route,
    flatten,
    jax,
    trace_settings,
)
from hlow.frameworks.jax.shapes import RecompilationAlarm, VaryingAxes, leaf_signature, tracing_failure

_KEPT_ROUTES = 4096  # There is one for each set of sizes, and a new one costs little.


class Selection(NamedTuple):
    """Some of a function's parameters, whether they are passed by position or by keyword."""

    numbers: frozenset[int]
    names: frozenset[str]

    @staticmethod
    def of(function: Callable[..., Any], option: str, numbers: Any, names: Any) -> Selection:
        by_number = _set_of(int, numbers, f"{option}_argnums")
        by_name = _set_of(str, names, f"{option}_argnames")
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            return Selection(by_number, by_name)
        kinds = {p.kind for p in parameters}
        positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        unknown: list[Any] = []
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            unknown += [n for n in by_number if not -len(positional) <= n < len(positional)]
            by_number = frozenset(n + len(positional) if n < 0 else n for n in by_number)
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            unknown += by_name - {p.name for p in parameters}
        if unknown:
            raise HlowError(f"{_name(function)} has no parameter {unknown[0]!r} to mark as {option}")
        if names is None:
            by_name = frozenset(name for n, name in enumerate(positional) if n in by_number)
        elif numbers is None:
            by_number = frozenset(n for n, name in enumerate(positional) if name in by_name)
        return Selection(by_number, by_name)

    def places(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        found = [n % len(args) for n in self.numbers if -len(args) <= n < len(args)]
        return [*found, *(name for name in self.names if name in kwargs)]

    def values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [
            kwargs[place] if isinstance(place, str) else args[place] for place in self.places(args, kwargs)
        ]


def _set_of(kind: type, values: Any, option: str) -> frozenset[Any]:
    if values is None:
        return frozenset()
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not all(isinstance(item, kind) for item in items):
        raise HlowError(f"{option} takes one {kind.__name__} or several, not {values!r}")
    return frozenset(items)


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _quick_type(leaf: Any) -> Any:
    """Settles the class and the LeafType of a leaf that is not an array of NumPy's or JAX's."""
    kind = type(leaf)
    return kind if kind in (float, int, bool) or isinstance(leaf, np.number) else (kind, LeafType.of(leaf))


def _is_empty_where_it_varies(general: Sequence[LeafType], types: Sequence[LeafType]) -> bool:
    """JAX's symbolic sizes are never 0."""
    pairs = (pair for a, b in zip(general, types) for pair in zip(a.shape, b.shape))
    return any(isinstance(formula, str) and size == 0 for formula, size in pairs)


def jitted(
    function: Callable[..., Any],
    static: Selection,
    donated: Selection,
    axes: VaryingAxes,
    options: dict[str, Any],
) -> Callable[..., Any]:
    """A plain function: the call of any other object would leave references that donation cannot count."""
    programs, has_static = _Programs(function, static, donated, axes, options), any(static)
    ndarray, donates = np.ndarray, any(donated)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if TRACING.get():
            return programs.inlined(*args, **kwargs)
        static_values: tuple[Any, ...] = ()
        if has_static:
            args, static_values = programs.take_static(args, kwargs)
        leaves, tree = flatten(given := (args, kwargs))
        parts = [tree, static_values]
        for leaf in leaves:  # Written out, since a call for each leaf would cost more than all the rest.
            if type(leaf) is ndarray:
                parts.append(leaf.shape)
                parts.append(leaf.dtype)
            elif type(leaf) is JaxArray:
                parts.append(leaf.aval)
            else:
                parts.append(_quick_type(leaf))
        leaf = None  # Donation counts references.
        settings, last_parts, route = programs.latest
        if settings != trace_settings() or parts != last_parts:
            route = programs.find(parts, leaves)
        # The search for what holds a donated array seldom needs more than the donated arguments.
        return route.program.run(leaves, route, (donated.values(args, kwargs), given) if donates else ())

    return call


class _Programs:
    def __init__(
        self,
        function: Callable[..., Any],
        static: Selection,
        donated: Selection,
        axes: VaryingAxes,
        options: dict[str, Any],
    ) -> None:
        self._function, self._static, self._donated, self._options = function, static, donated, options
        self._axes, self._alarm = axes, RecompilationAlarm(function, _name(function))
        self._by_types: dict[Any, CompiledFunction] = {}
        self._untraceable: set[Any] = set()  # the keys of `_by_types` that need a program for each size
        self._routes: dict[Any, dict[Any, Route]] = {}  # by JAX's settings, then by a call's key
        # The last call's settings, key and route. Comparing is far cheaper than hashing each array's type.
        self.latest: tuple[Any, Any, Any] = None, None, None
        self._static_places: dict[Any, list[Any]] = {}  # by a call's count and keywords

    def find(self, parts: list[Any], leaves: list[Any]) -> Route:
        settings, key = trace_settings(), tuple(parts)
        routes = self._routes.setdefault(settings, {})
        if (route := routes.get(key)) is None:
            program = self._program(settings, key[0], key[1], tuple(map(LeafType.of, leaves)))
            if len(routes) >= _KEPT_ROUTES:
                routes.clear()
            route = routes[key] = program.route(leaves)
        self.latest = settings, parts, route
        return route

    def _program(
        self, settings: Any, tree: Any, static: Any, types: tuple[LeafType, ...]
    ) -> CompiledFunction:
        general = self._axes.generalised(tree, types)
        key = settings, tree, static, general
        cause = None
        if (
            general != types
            and not _is_empty_where_it_varies(general, types)
            and key not in self._untraceable
        ):
            try:
                return self._kept(key, lambda: self._axes.symbolic(general))
            except NeedsFixedShapes as refusal:
                cause = tracing_failure(refusal.__cause__ or refusal)
        if general != types:
            self._axes.check(tree, general, types)
        # If fixed shapes fail too, that error is the one to see.
        program = self._kept((settings, tree, static, types), lambda: types)
        if cause:
            self._untraceable.add(key)
            self._alarm.warn(cause)
        return program

    def _kept(self, key: tuple[Any, ...], leaf_types: Callable[[], Sequence[LeafType]]) -> CompiledFunction:
        if (program := self._by_types.get(key)) is None:
            _, tree, static, types = key
            program = self._by_types[key] = self._compile(tree, static, leaf_types())
            self._alarm.note_compilation(tree, static, types)
        return program

    @functools.cached_property
    def inlined(self) -> Callable[..., Any]:
        """For the trace of an outer function. NumPy arguments must become JAX's there too."""
        numbers, names = map(tuple, self._static)
        return jax.jit(self._function, static_argnums=numbers, static_argnames=names, inline=True)

    def take_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Leaves None, which has no leaves, in the place of each static argument."""
        form = (len(args), *kwargs) if kwargs else len(args)
        if (places := self._static_places.get(form)) is None:
            places = self._static_places[form] = list(dict.fromkeys(self._static.places(args, kwargs)))
        rest, static = list(args), []
        for place in places:
            holder: Any = rest if type(place) is int else kwargs
            value, holder[place] = holder[place], None
            try:
                hash(value)
            except TypeError:
                raise HlowError(
                    f"static argument {place!r} of {_name(self._function)} must be hashable, "
                    f"and this {type(value).__name__} is not"
                ) from None
            static.append((place, type(value), value))  # 1, 1.0 and True are equal, but trace differently.
        return tuple(rest), tuple(static)

    def _compile(
        self, tree: Any, static: tuple[Any, ...], leaf_types: Sequence[LeafType]
    ) -> CompiledFunction:
        def on_leaves(*leaves: Any) -> Any:
            args, kwargs = tree.unflatten(leaves)
            args = list(args)
            for place, _, value in static:
                (kwargs if isinstance(place, str) else args)[place] = value
            return self._function(*args, **kwargs)

        on_leaves.__name__ = _name(self._function)
        # JAX's errors then give the place of the user's function.
        signature = leaf_signature(self._function, tree) if self._axes.given else inspect.signature(on_leaves)
        vars(on_leaves).update(__signature__=signature, __wrapped__=self._function)
        donated = []
        if self._donated.numbers or self._donated.names:
            args, kwargs = tree.unflatten(range(len(leaf_types)))
            donated = sorted(set(jax.tree.leaves(self._donated.values(args, kwargs))))
        return CompiledFunction(on_leaves, leaf_types, donated, **self._options)
