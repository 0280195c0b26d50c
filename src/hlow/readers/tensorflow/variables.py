"""What a function captures: live variables, or else weights and state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from hlow.hlo import build
from hlow.hlo.ir import Computation, Module
from hlow.hlo.rewrite import bind_parameters
from hlow.hlo.weights import snapshot
from hlow.readers.state import StateArray
from hlow.readers.tensorflow.bridge import Traced


def value_of(capture: Any) -> Any:
    return np.asarray(tf.convert_to_tensor(capture))


def updated_by(model: Traced, module: Module) -> list[Any]:
    """The variables whose new values are the module's last results."""
    return [model.captures[alias.parameter - len(model.names)] for alias in module.aliases]


class Snapshot:
    """Each capture of some functions as it is now: state if any function assigns to it, or weights."""

    def __init__(self, captures: Iterable[Any], updated: Iterable[Any]) -> None:
        self._state: dict[int, StateArray] = {}
        names: set[str] = set()
        for variable in {id(each): each for each in updated}.values():
            name = stem = variable.name.removesuffix(":0")
            copies = 0
            while name in names:
                copies += 1
                name = f"{stem}_{copies}"
            names.add(name)
            self._state[id(variable)] = StateArray.of(name, value_of(variable))
        distinct = {id(each): each for each in captures if id(each) not in self._state}
        self._weights = {key: snapshot(value_of(each)) for key, each in distinct.items()}

    def state_of(self, model: Traced) -> tuple[StateArray, ...]:
        return tuple(self._state[id(each)] for each in model.captures if id(each) in self._state)

    def bound(self, model: Traced, module: Module) -> Module:
        """The module with its weights in it, and with its state as its last parameters and results."""
        entry, captures = module.entry, dict(enumerate(map(id, model.captures), len(model.names)))
        results, count = build.elements(entry.root), len(model.function.outputs)
        updates = dict(zip((alias.parameter for alias in module.aliases), results[count:]))
        state = [updates.get(n, entry.parameters[n]) for n, key in captures.items() if key in self._state]
        root = build.one_or_tuple(results[:count] + state)
        module = replace(
            module, entry=Computation(entry.name, entry.parameters, root, entry.effects), aliases=()
        )
        return bind_parameters(
            module, {n: self._weights[key] for n, key in captures.items() if key in self._weights}
        )


class Captures:
    """A concrete function's live variables and tensors: its last parameters, and its last results."""

    def __init__(self, model: Traced, updated: Sequence[Any], frozen: Any) -> None:
        self.argument_count, self.result_count = len(model.names), len(model.function.outputs)
        self._values, self._updated, self._frozen = model.captures, updated, frozen

    def read(self) -> list[Any]:
        return list(map(value_of, self._values))

    def write(self, results: Sequence[Any]) -> None:
        for variable, result in zip(self._updated, results[self.result_count :]):
            variable.assign(np.asarray(result))

    def snapshot(self) -> Any:
        """A source that has the variables' present values as its weights and state."""
        return self._frozen(Snapshot(self._values, self._updated))
