"""Schedules an FFT of one to three dimensions as sweeps along each, in the result's memory where it can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal, NamedTuple

from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.schedule.base import Schedule, Tasks, Workspace
from hlow.schedule.library import fft_tables
from hlow.target.machine import Machine

# A panel is read once for each pass, so it should stay near L2.
_LARGEST_PANEL_BYTES = 1 << 20
# Below these, a line folded into a matrix has too few rows or columns to fill the lanes.
_SHORTEST_LONG_LINE, _LEAST_HEIGHT = 256, 8
_CHUNK_REALS = 8192
# Fewer panels than this leave cores idle. It decides bits, so it may not follow the number of cores.
_FEW_PANELS = 64
_LEAST_REARRANGED = 64  # elements of each line in a piece: a few lines of the cache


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


@dataclass(frozen=True)
class Rearrange:
    """Copies outer * lines complex lines to another layout. A piece is a chunk of each of `lines` lines."""

    source: Lines
    target: Lines
    length: int
    lines: int
    tasks: Tasks
    chunk_length: int


Step = Sweep | Fold | Weigh | Rearrange


@dataclass(frozen=True)
class FourierTransform(Schedule):
    lanes: int
    steps: tuple[Step, ...]


def schedule(node: Node, machine: Machine) -> Schedule:
    (x,), kind = node.operands, node.attrs["kind"]
    *heights, length = node.attrs["lengths"]
    inverse, real = kind.startswith("I"), "R" in kind
    lines = math.prod(x.dims[:-1])
    leading = lines // math.prod(heights), *heights
    operand = Lines("operand", x.dims[-1] * (2 if x.dtype.is_complex else 1))
    result = Lines("result", node.dims[-1] * (2 if node.dtype.is_complex else 1))
    scale = 1 / math.prod(node.attrs["lengths"]) if inverse else 1
    rows = Transforms(operand, result, length, lines, inverse=inverse, real=real, scale=scale)

    steps = _Steps(machine, node.dtype.real.itemsize)
    rows_come_last = kind == "IRFFT" and heights  # Columns are transformed while they are complex.
    if not rows_come_last:
        steps.rows(rows)
        steps.columns(result, result, (*leading, node.dims[-1]), inverse)
    elif length % 2 or steps.is_long(rows):
        spectrum = steps.temporary("spectrum", lines, x.dims[-1])
        steps.columns(operand, spectrum, (*leading, x.dims[-1]), inverse)
        steps.rows(replace(rows, source=spectrum))
    else:
        # The result has room for all frequencies but the last.
        last = steps.temporary("last frequency", lines, 1)
        steps.columns(operand._replace(offset=length), last, (*leading, 1), inverse)
        steps.columns(operand, result, (*leading, length // 2), inverse)
        steps.sweep(replace(rows, source=result, last_frequency=last))
    return FourierTransform(steps.lanes, tuple(steps.steps), workspaces=tuple(steps.workspaces))


class _Steps:
    """Collects the steps of one FFT, and the workspaces between them."""

    def __init__(self, machine: Machine, real_bytes: int) -> None:
        self.machine, self.real_bytes = machine, real_bytes
        self.lanes = machine.lanes(real_bytes)
        self.steps: list[Step] = []
        self.workspaces: list[Workspace] = []

    def temporary(self, name: str, lines: int, length: int) -> Lines:
        if any(each.name == name for each in self.workspaces):
            name = f"{name} {len(self.workspaces)}"
        self.workspaces.append(Workspace(name, 2 * lines * length * self.real_bytes))
        return Lines(self.workspaces[-1], 2 * length)

    def rows(self, rows: Transforms) -> None:
        if self.is_long(rows):
            self._long_rows(rows)
        else:
            self.sweep(rows)

    def columns(self, source: Lines, target: Lines, dims: Sequence[int], inverse: bool) -> None:
        """Transforms all but the last dimension of (batch, *lengths, width). Target rows have no gaps."""
        for axis in reversed(range(1, len(dims) - 1)):
            length, rows = dims[axis], math.prod(dims[axis + 1 : -1])
            before, after = (_columns_of(lines, length, rows) for lines in (source, target))
            work = Transforms(before, after, length, rows * dims[-1], math.prod(dims[:axis]), inverse)
            if self._is_too_long_to_sweep(length, work.lines * work.outer):
                self._long_columns(work)
            else:
                self.sweep(work)
            source = target

    def sweep(self, work: Transforms) -> None:
        outer_fills_more_lanes = work.lines < min(work.outer, self.lanes // 2)
        if outer_fills_more_lanes and not work.twisted:
            source, target = work.source.swapped(), work.target.swapped()
            work = replace(work, source=source, target=target, lines=work.outer, outer=work.lines)
        length = work.complex_length
        lanes, slots = self._panel_lanes(length), _panel_slots(length)
        tasks = Tasks.sharing(work.outer * ceil_div(work.lines, lanes), 3 * slots * slots.bit_length())
        padded = None if fft_tables.is_smooth(length) else fft_tables.convolution_length(length)
        radices = tuple(fft_tables.radices(padded or length, self.machine.vector_registers))
        self.steps.append(Sweep(work, tasks, lanes, slots, radices, padded, *_moves(work, lanes)))

    def _panel_lanes(self, length: int) -> int:
        lanes = self.lanes
        while lanes > 1 and 2 * _panel_slots(length) * lanes * self.real_bytes > _LARGEST_PANEL_BYTES:
            lanes //= 2
        return lanes

    def _is_too_long_to_sweep(self, length: int, lines: int) -> bool:
        """Whether there would be few panels, of one lane each. More passes over memory then cost less."""
        return self._panel_lanes(length) == 1 < self.lanes and lines < _FEW_PANELS

    def is_long(self, rows: Transforms) -> bool:
        """Whether contiguous lines are better folded into matrices, which gives the lanes more to do."""
        is_odd_and_real = rows.real and rows.length % 2
        if rows.complex_length < _SHORTEST_LONG_LINE or is_odd_and_real:
            return False
        leaves_lanes_idle = 2 * rows.lines <= self.lanes
        return leaves_lanes_idle or self._panel_lanes(rows.complex_length) < self.lanes

    def _long_rows(self, rows: Transforms) -> None:
        """The source and the target must be apart."""
        if rows.real:
            pairs = self.temporary("pairs", rows.lines, rows.complex_length)
            halved = replace(rows, real=False, length=rows.complex_length)
            if rows.inverse:
                self._fold(replace(halved, target=pairs))
                self._long_rows(replace(halved, source=pairs))
            else:
                self._long_rows(replace(halved, target=pairs, scale=rows.scale / 2))
                self._fold(replace(halved, source=pairs))
            return
        height = fft_tables.four_step_height(rows.length)
        width = rows.length // height
        # A large prime factor makes each row a convolution, where one of the whole line divides better.
        has_large_factor = not fft_tables.is_smooth(width)
        is_lopsided = has_large_factor and self._is_too_long_to_sweep(width, rows.lines * height)
        if height < _LEAST_HEIGHT or is_lopsided:
            self._bluestein(rows)
        else:
            self._four_step(rows)

    def _long_columns(self, work: Transforms) -> None:
        """Makes them rows, and then columns again."""
        lines = work.outer * work.lines
        before, after = (self.temporary(name, lines, work.length) for name in ("columns", "their spectra"))

        def rearrange(source: Lines, target: Lines) -> None:
            chunk = max(_CHUNK_REALS // (2 * work.lines), _LEAST_REARRANGED)
            tasks = Tasks.sharing(work.outer * ceil_div(work.length, chunk), 2 * chunk * work.lines)
            self.steps.append(Rearrange(source, target, work.length, work.lines, tasks, chunk))

        outer_stride = work.lines * before.line_stride
        rearrange(work.source, before._replace(outer_stride=outer_stride))
        self._long_rows(Transforms(before, after, work.length, lines, inverse=work.inverse))
        rearrange(after._replace(outer_stride=outer_stride), work.target)

    def _four_step(self, work: Transforms) -> None:
        """Sees a line as a matrix: transforms its columns, twists and transposes, and does so again."""
        height = fft_tables.four_step_height(work.length)
        width = work.length // height

        def matrix(lines: Lines, line_stride: int, step: int) -> Lines:
            return Lines(lines.buffer, line_stride, step, lines.line_stride, lines.offset)

        source = matrix(work.source, 2, 2 * width)
        rows = matrix(work.target, 2 * height, 2)
        columns = matrix(work.target, 2, 2 * height)
        self.sweep(Transforms(source, rows, height, width, work.lines, work.inverse, twisted=True))
        self.sweep(Transforms(columns, columns, width, height, work.lines, work.inverse, scale=work.scale))

    def _bluestein(self, work: Transforms) -> None:
        lines, padded = work.lines, fft_tables.convolution_length(work.length, self.lanes)
        signal = self.temporary("signal", lines, padded)
        frequencies = self.temporary("frequencies", lines, padded)

        def weigh(source: Lines, target: Lines, length: int, table: Literal["chirp", "spectrum"]) -> None:
            tasks, lengths = _chunk_tasks(lines, 2 * length), (work.length, padded)
            step = Weigh(source, target, length, work.inverse, tasks, _CHUNK_REALS, table, lengths)
            self.steps.append(step)

        weigh(work.source, signal, padded, "chirp")
        self._four_step(Transforms(signal, frequencies, padded, lines))
        weigh(frequencies, frequencies, padded, "spectrum")
        self._four_step(Transforms(frequencies, signal, padded, lines, inverse=True, scale=work.scale))
        weigh(signal, work.target, work.length, "chirp")

    def _fold(self, work: Transforms) -> None:
        tasks = _chunk_tasks(work.lines, 2 * work.length - 2)  # The first frequency is apart.
        self.steps.append(Fold(work.source, work.target, work.length, work.inverse, tasks, _CHUNK_REALS))


def _columns_of(lines: Lines, length: int, rows_apart: int) -> Lines:
    step = rows_apart * lines.line_stride
    return lines._replace(line_stride=2, step=step, outer_stride=length * step)


def _panel_slots(length: int) -> int:
    return length + 1 if fft_tables.is_smooth(length) else 2 * fft_tables.convolution_length(length)


def _chunk_tasks(lines: int, reals: int) -> Tasks:
    chunks = ceil_div(reals, _CHUNK_REALS)
    return Tasks.sharing(lines * chunks, reals / chunks)


def _moves(work: Transforms, lanes: int) -> tuple[Move, Move | None, Move]:
    """For the source, its last frequency if that is apart, and the target."""

    def move(lines: Lines, reals: int) -> Move:
        if lines.step == 2 and 1 < lanes <= reals:
            return Move.ALONG
        is_side_by_side = lines.line_stride == 2 and not work.real
        return Move.ACROSS if is_side_by_side and 1 < lanes <= work.lines else Move.SCATTERED

    signal = work.length if work.real else 2 * work.length
    spectrum = 2 * (work.length // 2 + 1) if work.real else signal
    reals_in, reals_out = (spectrum, signal) if work.inverse else (signal, spectrum)
    if work.last_frequency:
        return move(work.source, reals_in - 2), move(work.last_frequency, 2), move(work.target, reals_out)
    return move(work.source, reals_in), None, move(work.target, reals_out)
