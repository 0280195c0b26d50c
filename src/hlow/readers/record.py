"""A program as it was given, before it is parsed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from hlow.errors import HlowError
from hlow.hlo.shapes import ArrayShape
from hlow.readers.state import StateArray

Form = Literal["hlo", "stablehlo", "bytecode", "proto", "saved", "functions", "each-size"]


class Source(NamedTuple):
    form: Form
    content: Any  # text, with its lines numbered as in the original; bytes; or functions' sources, by name
    origin: str
    constants: tuple[Any, ...] = ()  # the values of leading parameters that the caller does not pass
    captures: Any = None  # of a TensorFlow function, whose trailing parameters they supply
    state: tuple[StateArray, ...] = ()  # its last parameters and results
    shares_weights: bool = False  # with other functions


class EachSize(NamedTuple):
    """The content of a program that its framework lowers only for given shapes."""

    name: str
    parameter_names: tuple[str, ...]
    parameters: tuple[ArrayShape, ...]  # with a symbol for each size that varies
    results: tuple[ArrayShape, ...]
    cause: str
    advice: str  # on how to fix the sizes
    for_shapes: Callable[[Sequence[tuple[int, ...]]], Source]

    def refusal(self) -> HlowError:
        return HlowError(
            f"{self.name} is compiled for each size, because {self.cause}. For one program, {self.advice}"
        )
