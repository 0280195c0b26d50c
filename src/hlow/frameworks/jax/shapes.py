"""The axes that vary under `hlow.jit`: those that `shapes` names, and those that it should have named."""

from __future__ import annotations

import inspect
import keyword
import operator
import re
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hlow.errors import HlowError, RecompilationWarning
from hlow.frameworks.jax.formulas import check_sizes, variables_in
from hlow.frameworks.jax.program import LeafType, jax

_QUIET_CHANGES = 4  # A few shapes, such as those of a last batch and of a test set, are no cause for alarm.


def _is_spec(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def tracing_failure(error: BaseException) -> str:
    """JAX's reason, and the user's last line before it."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [
        f" (at {frame.f_code.co_filename}:{line})"
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("jax", "hlow", "numpy")
    ]
    return f"JAX cannot trace it with sizes that vary: {_first_line(error)}{''.join(places[-1:])}"


def _positional_names(function: Callable[..., Any]) -> list[str]:
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return []


def _leaf_names(function: Callable[..., Any], tree: Any) -> list[str]:
    """Such as `batch['tokens']`, for the leaves of a call's (args, kwargs)."""
    args, kwargs = tree.unflatten(range(tree.num_leaves))
    names, found = dict(enumerate(_positional_names(function))), {}
    for place, argument in (*enumerate(args), *kwargs.items()):
        for path, number in jax.tree.leaves_with_path(argument):
            found[number] = f"{names.get(place, place)}{jax.tree_util.keystr(path)}"
    return [found[number] for number in range(tree.num_leaves)]


def leaf_signature(function: Callable[..., Any], tree: Any) -> inspect.Signature:
    """JAX names a program's parameters after these, and so do the errors about their sizes."""
    names = [re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") for name in _leaf_names(function, tree)]
    if len(set(names)) < len(names) or not all(x.isidentifier() and not keyword.iskeyword(x) for x in names):
        names = [f"leaf{number}_{name}" for number, name in enumerate(names)]
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names])


class VaryingAxes:
    """The options `shapes`, `bounds` and `constraints`."""

    def __init__(self, function: Callable[..., Any], shapes: Any, bounds: Any, constraints: Any) -> None:
        shapes = (shapes,) if isinstance(shapes, str) else () if shapes is None else shapes
        if not isinstance(shapes, Mapping | tuple | list):
            raise HlowError(
                f"shapes takes a tuple with an entry for each argument, or a dict, not {shapes!r}"
            )
        self._function = function
        self.given: dict[Any, Any] = dict(shapes) if isinstance(shapes, Mapping) else dict(enumerate(shapes))
        for key in self.given:
            is_position = isinstance(key, int) and key >= 0
            if not is_position and not isinstance(key, str):
                raise HlowError(
                    f"the keys of shapes must be arguments' names or positions from 0, not {key!r}"
                )
        self._by_place = dict(self.given)
        for number, name in enumerate(_positional_names(function)):
            if number in self.given and name in self.given:
                raise HlowError(f"shapes gives the argument {name!r} twice")
            self._by_place[number] = self._by_place[name] = self.given.get(number, self.given.get(name))
        specs = jax.tree.leaves(list(self.given.values()))
        if others := [spec for spec in specs if not isinstance(spec, str)]:
            raise HlowError(f'a shape must be text such as "batch, _", or None, not {others[0]!r}')
        self._constraints = _constraints(variables_in(*specs), bounds, constraints)
        self._scope = jax.export.SymbolicScope()
        self._specs: dict[Any, list[tuple[int, str]]] = {}  # by a call's tree: leaves' numbers and shapes

    def _specs_of(self, tree: Any) -> list[tuple[int, str]]:
        args, kwargs = tree.unflatten(range(tree.num_leaves))
        found: list[tuple[int, str]] = []

        def note(spec: str | None, part: Any) -> None:
            found.extend((number, spec) for number in jax.tree.leaves(part) if spec is not None)

        for place, argument in (*enumerate(args), *kwargs.items()):
            try:
                if argument is not None:
                    jax.tree.map(note, self._by_place.get(place), argument, is_leaf=_is_spec)
            except (ValueError, TypeError) as error:
                raise HlowError(
                    f"shapes does not fit the tree of argument {place!r}: {_first_line(error)}"
                ) from None
        return found

    def generalised(self, tree: Any, types: tuple[LeafType, ...]) -> tuple[LeafType, ...]:
        """With a formula, as text, for each size that varies."""
        if tree not in self._specs:
            self._specs[tree] = self._specs_of(tree)
        general = list(types)
        for number, spec in self._specs[tree]:
            shape = types[number].shape
            try:
                dims = jax.export.symbolic_shape(spec, scope=self._scope, like=shape)
                if len(dims) != len(shape):
                    raise ValueError(f"it has {len(dims)} dimensions")
            except (ValueError, IndexError) as error:
                raise HlowError(
                    f"the shape {spec!r} does not fit argument {_leaf_names(self._function, tree)[number]}, "
                    f"which is {list(shape)}: {_first_line(error)}"
                ) from None
            formulas = tuple(x if isinstance(x, int) else str(x) for x in dims)
            general[number] = types[number]._replace(shape=formulas)
        return tuple(general)

    def check(self, tree: Any, general: Sequence[LeafType], types: Sequence[LeafType]) -> None:
        """For a call that gets a program of fixed shapes, which knows nothing of the options."""
        names = _leaf_names(self._function, tree)
        check_sizes(names, [x.shape for x in general], [x.shape for x in types], self._constraints)

    def symbolic(self, general: Sequence[LeafType]) -> list[LeafType]:
        """With JAX's symbolic sizes. A call that omits an argument omits the constraints on its sizes."""
        texts = [", ".join(map(str, leaf.shape)) for leaf in general]
        present = variables_in(*texts)
        scope = jax.export.SymbolicScope([x for x in self._constraints if variables_in(x) <= present])
        return [
            x._replace(shape=jax.export.symbolic_shape(text, scope=scope)) for x, text in zip(general, texts)
        ]


def _constraints(variables: set[str], bounds: Any, constraints: Any) -> list[str]:
    found = list(constraints or ()) if isinstance(constraints, list | tuple | None) else [constraints]
    if not isinstance(bounds, Mapping | None):
        raise HlowError(f"bounds must map the names of sizes to numbers, not be {bounds!r}")
    for name, bound in (bounds or {}).items():
        if not hasattr(bound, "__index__") or operator.index(bound) < 1:
            raise HlowError(f"the bound of {name} must be a positive whole number, not {bound!r}")
        found.append(f"{name} <= {operator.index(bound)}")
    for constraint in found:
        if not isinstance(constraint, str):
            raise HlowError(f'a constraint must be text such as "length >= 2", not {constraint!r}')
        if unknown := variables_in(constraint) - variables:
            raise HlowError(f"{constraint!r} names the size {min(unknown)}, which is not in shapes")
    try:
        jax.export.SymbolicScope(found)
    except (ValueError, NotImplementedError) as error:
        raise HlowError(f"JAX cannot take the constraints {found}: {_first_line(error)}") from None
    return found


class RecompilationAlarm:
    """Says once why a function is compiled on call after call."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._has_warned = False
        self._last: dict[Any, tuple[Any, Sequence[LeafType]]] = {}  # by a call's tree
        self._changes: Counter[str] = Counter()

    def warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"hlow.jit compiles {self._name} again and again, because {cause}"
            # The user's call lies beyond `dispatch`, and warnings are filtered by their place.
            warnings.warn(message, RecompilationWarning, stacklevel=_depth_of_caller())

    def note_compilation(self, tree: Any, static: Any, types: Sequence[LeafType]) -> None:
        last, self._last[tree] = self._last.get(tree), (static, types)
        for subject, cause in self._differences(tree, *last, static, types) if last else ():
            self._changes[subject] += 1
            if self._changes[subject] >= _QUIET_CHANGES:
                self.warn(cause)

    def _differences(
        self, tree: Any, old_static: Any, old: Sequence[LeafType], static: Any, new: Sequence[LeafType]
    ) -> Iterable[tuple[str, str]]:
        for (place, _, before), (_, _, after) in zip(old_static, static):
            if before != after:
                yield f"static {place}", f"its static argument {place!r} keeps changing"
        for name, a, b in zip(_leaf_names(self._function, tree), old, new):
            if a.shape != b.shape and len(a.shape) == len(b.shape):
                sizes = enumerate(zip(a.shape, b.shape))
                spec = ", ".join(
                    f"n{axis}" if x != y else x if isinstance(x, str) else "_" for axis, (x, y) in sizes
                )
                advice = f'To compile once, name the axes that vary in the option shapes, as in "{spec}"'
                yield name, f"the shape of argument {name} keeps changing. {advice}"


def _depth_of_caller() -> int:
    depth, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        depth, frame = depth + 1, frame.f_back
    return depth
