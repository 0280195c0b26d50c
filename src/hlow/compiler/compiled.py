"""A compiled program with all that calling it takes, in a form that can be stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from hlow.backends.artifact import Artifact
from hlow.backends.interface import Backend, Signature
from hlow.compiler.varying.ladder import Ladder, Ranges
from hlow.hlo.ir import Implicit
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Applied, Symbol
from hlow.hlo.symbolic import Interface
from hlow.readers.state import StateArray


class Compiled(NamedTuple):
    signature: Signature
    donated: list[int]
    artifact: Artifact
    # None unless the program is split. It then holds code for this host's CPU, which runs these instructions.
    fallbacks: list[str] | None = None
    implicit: Implicit = Implicit()  # `signature` includes them


class Outline(NamedTuple):
    """All that a call needs to know of a function whose sizes vary, which then need not be parsed."""

    signature: Signature
    donated: list[int]
    ladder: Ladder


class Variant(NamedTuple):
    """Such a function, for some ranges of its sizes."""

    interface: Interface
    compiled: Compiled


# For `artifact.unpack`.
COMPILED_CLASSES = (
    Compiled,
    Signature,
    ArrayShape,
    Implicit,
    Outline,
    Ladder,
    Variant,
    Interface,
    Symbol,
    Applied,
)


class Function(NamedTuple):
    source: object  # a Source or a Module, whose last parameters and results are its state
    state: tuple[str, ...] = ()  # the names of those arrays, in order
    compiled: Compiled | None = None  # None if its sizes vary
    donated: tuple[int, ...] = ()  # what the user donates; state is donated besides
    outline: Outline | None = None  # if its sizes vary, as with the next two
    variants: dict[Ranges, Variant] | None = None  # those built so far, which its runner adds to
    varying: Any = None  # the `Variants` that builds them


class Program(NamedTuple):
    """Compiled functions over one copy of the weights and the state, with all that compiling again takes."""

    functions: dict[str, Function]  # The name is "" if the user gave a lone function.
    state: tuple[StateArray, ...]
    bounds: dict[str, int]  # of the sizes that vary, by name
    backend: Backend
    settings: dict[str, Any]  # the back end's
    relaxed: bool = False
