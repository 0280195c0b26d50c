"""What a rewrite offers for a contraction, and the rough cycles on one core by which offers are compared."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from hlow.hlo import build, dtypes
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node
from hlow.hlo.iteration import iteration
from hlow.hlo.shapes import ArrayShape
from hlow.passes.layout.matmuls import unit_of
from hlow.target.gpu import Gpu
from hlow.target.machine import Machine
from hlow.target.matrix_units import MULTIPLY_ADD, MatrixUnit

_MULTIPROCESSOR_LANES = 64  # With two instructions a cycle, these make the 128 multiply-adds of a recent GPU.
_MEMORY_BYTES_A_CYCLE = 8  # for one core, from beyond its own caches


class Offer(NamedTuple):
    rewrite: str  # in words, for `hlow explain`
    cycles: float
    make: Callable[[], Node]  # It may transform large weights, so only the best offer's is called.


def _products_per_cycle(unit: MatrixUnit, machine: Machine) -> float:
    if isinstance(machine, Gpu):
        return unit.per_cycle * (unit.rows * unit.warp_columns * unit.warp_depth or _MULTIPROCESSOR_LANES)
    return unit.per_cycle * unit.rows * unit.parts * unit.lanes(machine)


def product_cycles(contraction: Node, machine: Machine) -> float:
    """At the peak of the unit that it will run on."""
    products = math.prod(iteration(contraction).sizes)
    return products / _products_per_cycle(unit_of(contraction, machine), machine)


def map_cycles(elements: int, instructions: float, machine: Machine) -> float:
    """Of so many vector instructions, loads and stores among them, on each of these 32-bit elements."""
    return elements * instructions / _products_per_cycle(MULTIPLY_ADD[dtypes.F32.name], machine)


def memory_cycles(nbytes: int) -> float:
    return nbytes / _MEMORY_BYTES_A_CYCLE


def stand_in(x: Node, dtype: DType) -> Node:
    """A factor of this shape and type, for asking what a contraction of it would cost."""
    return build.parameter(0, ArrayShape(dtype, x.dims))
