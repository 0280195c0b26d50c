"""The launches that an FFT is made of."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from hlow.schedule.base import Workspace
from hlow.schedule.simd.library.tasks import Tasks


class Lines(NamedTuple):
    """Where lines lie, counted in reals. `step` goes from one pair of reals to the next."""

    buffer: Literal["operand", "result"] | Workspace
    line_stride: int
    step: int = 2
    outer_stride: int = 0
    offset: int = 0

    def swapped(self) -> Lines:
        return self._replace(line_stride=self.outer_stride, outer_stride=self.line_stride)

    def __str__(self) -> str:
        name = self.buffer if isinstance(self.buffer, str) else self.buffer.name
        outer = f"{self.outer_stride} * outer + " if self.outer_stride else ""
        offset = f" + {self.offset}" if self.offset else ""
        return f"{name}[{outer}{self.line_stride} * line + {self.step} * pair{offset}]"


@dataclass(frozen=True)
class Transforms:
    """Unscaled transforms of outer * lines lines, times `scale`. Source and target may be the same."""

    source: Lines
    target: Lines
    length: int
    lines: int
    outer: int = 1
    inverse: bool = False
    real: bool = False  # whether one side is real, and the other holds length // 2 + 1 frequencies
    scale: float = 1
    twisted: bool = False  # whether frequency k of line n turns by k * n / (length * lines)
    last_frequency: Lines | None = None  # where the source's last element lies, if apart from the rest

    @property
    def complex_length(self) -> int:
        return self.length // 2 if self.real and self.length % 2 == 0 else self.length


class Move(Enum):
    """How lines get into a panel or out of it."""

    ALONG = auto()  # vectors along contiguous lines, which are then transposed
    ACROSS = auto()  # vectors across lines that lie side by side
    SCATTERED = auto()  # a real at a time


@dataclass(frozen=True)
class Sweep:
    """Each piece of work moves a panel of lines to scratch, one in each lane, and back."""

    transforms: Transforms
    tasks: Tasks
    lanes: int
    slots: int  # the panel's room for complex numbers, in each lane
    radices: tuple[int, ...]  # one for each pass
    bluestein_length: int | None  # if the passes are over a convolution
    move_in: Move
    move_last_frequency: Move | None
    move_out: Move


@dataclass(frozen=True)
class VectorPass:
    """Goes over contiguous complex lines in vectors. A piece is a chunk of a line."""

    source: Lines
    target: Lines
    length: int
    inverse: bool
    tasks: Tasks
    chunk_reals: int


@dataclass(frozen=True)
class Fold(VectorPass):
    """Goes between the spectrum of reals and that of their pairs as complex numbers."""


@dataclass(frozen=True)
class Weigh(VectorPass):
    """Multiplies each line by one of `fft_tables.bluestein`'s tables, and pads it with zeros."""

    table: Literal["chirp", "spectrum"]
    bluestein_lengths: tuple[int, int]  # of the transform, and of its convolution
