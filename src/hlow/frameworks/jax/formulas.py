"""Sizes and constraints in JAX's notation, such as "2*t + 1" and "t >= 3", checked against real shapes."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence

from hlow.errors import HlowError
from hlow.frameworks.jax.program import jax

_VARIABLE = re.compile(r"\b(?!_\b)[A-Za-z_]\w*\b(?!\s*\()")
_RELATIONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq}


def variables_in(*texts: str) -> set[str]:
    return {name for text in texts for name in _VARIABLE.findall(text)}


def check_sizes(
    names: Sequence[str],
    declared: Sequence[Sequence[int | str]],
    shapes: Sequence[Sequence[int]],
    constraints: Sequence[str],
) -> None:
    """Unlike JAX's own check, this lets a size be 0. It skips what speaks of a size that no shape gives."""
    dims = [
        (number, formula, size)
        for number, pair in enumerate(zip(declared, shapes))
        for formula, size in zip(*pair)
        if isinstance(formula, str)
    ]
    values = _solved([(formula, size) for _, formula, size in dims])
    for number, formula, size in dims:
        if variables_in(formula) <= values.keys() and _value(formula, values) != size:
            raise HlowError(
                f"argument {names[number]} is [{', '.join(map(str, declared[number]))}] with "
                f"{_listed(formula, values)}, but its shape is {list(shapes[number])}"
            )
    for constraint in (x for x in constraints if variables_in(x) <= values.keys()):
        left, relation, right = re.split("([<>=]=)", constraint, maxsplit=1)
        if not _RELATIONS[relation](_value(left, values), _value(right, values)):
            raise HlowError(f"the arguments have {_listed(constraint, values)}, which breaks {constraint}")


def _solved(dims: Sequence[tuple[str, int]]) -> dict[str, int]:
    """As in JAX, a variable comes from a dimension that is linear in it and has no other unknown."""
    values: dict[str, int] = {}
    while True:
        count = len(values)
        for formula, size in dims:
            if len(unknown := variables_in(formula) - values.keys()) == 1:
                (name,) = unknown
                at_0, at_1, at_2 = (_value(formula, values | {name: x}) for x in range(3))
                is_linear = "(" not in formula and at_2 - at_1 == at_1 - at_0 != 0
                if is_linear:
                    values[name] = max((size - at_0) // (at_1 - at_0), 0)
        if len(values) == count:
            return values


def _value(formula: str, values: Mapping[str, int]) -> int:
    (value,) = jax.export.symbolic_shape(_VARIABLE.sub(lambda name: str(values[name[0]]), formula))
    return value


def _listed(text: str, values: Mapping[str, int]) -> str:
    return " and ".join(f"{name} = {values[name]}" for name in sorted(variables_in(text)))
