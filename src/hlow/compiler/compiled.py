"""A compiled program with all that calling it takes, in a form that can be stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from hlow.backends.artifact import Artifact
from hlow.backends.interface import Backend, Signature
from hlow.hlo.ir import Implicit
from hlow.hlo.shapes import ArrayShape
from hlow.readers.state import StateArray


class Compiled(NamedTuple):
    signature: Signature
    donated: list[int]
    artifact: Artifact
    # None unless the program is split. It then holds code for this host's CPU, which runs these instructions.
    fallbacks: list[str] | None = None
    implicit: Implicit = Implicit()  # `signature` includes them


COMPILED_CLASSES = Compiled, Signature, ArrayShape, Implicit  # for `artifact.unpack`


class Origin(NamedTuple):
    """A compiled program, with all that it takes to compile it again."""

    source: object  # a Source or a Module
    backend: Backend
    settings: dict[str, Any]  # the back end's
    compiled: Compiled


class Function(NamedTuple):
    source: object  # a Source or a Module, whose last parameters and results are its state
    state: tuple[str, ...] = ()  # the names of those arrays, in order
    compiled: Compiled | None = None  # None if its sizes vary
    donated: tuple[int, ...] = ()  # what the user donates; state is donated besides
    # If its sizes vary: what its runner has built so far, which the runner adds to. Keys and values are saved,
    # so their classes are in `COMPILED_CLASSES`.
    variants: dict[Any, Any] | None = None
    build_a_variant: Callable[[], object] | None = None  # a useful one, for a file that would have none


class Program(NamedTuple):
    """Compiled functions over one copy of the weights and the state, with all that it takes to compile again."""

    functions: dict[str, Function]  # The name is "" if the user gave a lone function.
    state: tuple[StateArray, ...]
    bounds: dict[str, int]  # of the sizes that vary, by name
    backend: Backend
    settings: dict[str, Any]  # the back end's
