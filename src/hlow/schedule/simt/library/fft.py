"""How an FFT of any length breaks down into transforms that fit in a block's shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.schedule.base import Schedule, Workspace
from hlow.schedule.library import fft_tables
from hlow.schedule.simt.launch import THREADS, LaunchSchedule, power_above, power_below
from hlow.target.gpu import Gpu

BANKS = 32  # of shared memory. One slot is left empty after each run of this many.
_BLOCK_ELEMENTS = 2048  # that a block takes when it may choose
_REGISTERS = 32  # enough for radix 8
_FEWEST_THREADS, _ELEMENTS_FOR_A_THREAD = 32, 8


@dataclass(frozen=True, kw_only=True)
class InBlock(LaunchSchedule):
    """Each block transforms a `group` of whole lines."""

    lines: int
    length: int
    radices: tuple[int, ...]
    group: int
    pitch: int  # of a line in shared memory
    # Neighbouring threads take successive lines, and not one line, as those are the neighbours in memory.
    loads_across: bool = False
    stores_across: bool = False


@dataclass(frozen=True)
class FourStep:
    """A line is a matrix, whose columns and then rows are transformed."""

    length: int
    workspace: str
    columns: Transform
    rows: Transform


@dataclass(frozen=True)
class Bluestein:
    """A length with a large prime factor is a convolution, by longer transforms."""

    length: int
    workspace: str
    forward: Transform
    backward: Transform


Transform = InBlock | FourStep | Bluestein


@dataclass(frozen=True, kw_only=True)
class GridFft(Schedule):
    last_axis: Transform
    other_axes: tuple[Transform, ...]
    # The workspace for the outcome along the other axes, if they go first, as the last one leaves reals.
    spectrum: str | None


class _Decomposer:
    def __init__(self, node: Node, gpu: Gpu) -> None:
        self.gpu, self.number_bytes = gpu, 2 * node.dtype.real.itemsize
        # The most numbers in a block, once each plane is rounded up and the empty slots are left out.
        self.capacity = (gpu.shared_bytes - 64) // self.number_bytes * BANKS // (BANKS + 1)
        self.workspaces: list[Workspace] = []

    def workspace(self, name: str, numbers: int) -> str:
        self.workspaces.append(Workspace(f"{name}{len(self.workspaces)}", numbers * self.number_bytes))
        return self.workspaces[-1].name

    def transform(self, lines: int, length: int, loads_across: bool, stores_across: bool) -> Transform:
        if not fft_tables.is_smooth(length):
            padded = fft_tables.convolution_length(length)
            products = self.workspace("products", lines * padded)
            forward = self.transform(lines, padded, loads_across, False)
            backward = self.transform(lines, padded, False, stores_across)
            return Bluestein(length, products, forward, backward)
        pitch = length | 1  # Successive lines then start in different banks.
        if pitch > self.capacity:
            height = fft_tables.four_step_height(length)
            width = length // height
            matrices = self.workspace("matrices", lines * length)
            columns = self.transform(lines * width, height, True, True)
            rows = self.transform(lines * height, width, False, True)
            return FourStep(length, matrices, columns, rows)
        # Across lines, a larger group means longer runs of neighbours in memory.
        room = self.capacity if loads_across or stores_across else min(self.capacity, _BLOCK_ELEMENTS)
        group = min(power_below(room // pitch), lines)
        useful = power_above(group * length) // _ELEMENTS_FOR_A_THREAD
        return InBlock(
            blocks=ceil_div(lines, group),
            threads=min(max(useful, _FEWEST_THREADS), THREADS, self.gpu.max_threads),
            lines=lines,
            length=length,
            radices=tuple(fft_tables.radices(length, _REGISTERS)),
            group=group,
            pitch=pitch,
            loads_across=loads_across,
            stores_across=stores_across,
        )


def schedule(node: Node, gpu: Gpu) -> GridFft:
    decomposer, lengths = _Decomposer(node, gpu), node.attrs["lengths"]
    ends_in_reals = node.attrs["kind"] == "IRFFT"
    dims = node.operands[0].dims if ends_in_reals else node.dims
    size = math.prod(dims)
    spectrum = decomposer.workspace("spectrum", size) if ends_in_reals and len(lengths) > 1 else None
    last_axis = decomposer.transform(math.prod(dims[:-1]), lengths[-1], False, False)
    other_axes = []
    for axis in range(-len(lengths), -1):
        is_strided = math.prod(dims[axis + 1 :]) > 1
        other_axes.append(decomposer.transform(size // dims[axis], dims[axis], is_strided, is_strided))
    workspaces = tuple(decomposer.workspaces)
    return GridFft(
        workspaces=workspaces, last_axis=last_axis, other_axes=tuple(other_axes), spectrum=spectrum
    )
