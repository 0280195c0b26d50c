"""Chooses the axis that a nest's vectors run along, and how long they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlow.hlo.combiners import plain_ops
from hlow.hlo.dtypes import PRED
from hlow.nests.ir import Apply, Choose, Expr, Load, Nest, work
from hlow.schedule.simd.axes import Axis, Loops, volume
from hlow.target.machine import Machine

SHORT_STEP = 4  # Lanes this far apart come from whole vectors and shuffles; others are gathered.
_LIGHT_WORK, _MODERATE_WORK = 16, 64
_ROUNDING_WORK = 5  # to a narrow float, each instruction waiting for the last
_TRIP_WORK = 2  # to count and to branch
_PREFIX_WORK, _ADDING_LANES_WORK = 10, 6  # in shuffles and additions across the lanes
_STORE_COST = 1.5  # times that of a load with the same step
_MOST_COMPONENTS = 4
_HEAVY_WORK = 600
_TINY_WORK = 1024  # Such a nest waits on its loads and shuffles, which take longest in the widest vectors.
_LONG_NEST = 1 << 13  # elements; a shorter one does not repay compiling its body several times over


class Vectors(NamedTuple):
    axis: Axis | None
    lanes: int = 1  # of one register
    # A vector spans this many registers. Their chains of dependent instructions interleave, which hides
    # the latency of accumulators and polynomials.
    registers: int = 1
    components: Axis | None = None


def body_work(nest: Nest) -> int:
    combining = sum(len(each.combiner.nodes) - 2 * len(each.values) for each in nest.reductions)
    return work(nest.expressions) + len(nest.stores) + combining


def longest_loaded_step(machine: Machine, itemsize: int, lanes: int) -> int:
    """Of lanes that whole vectors and shuffles bring. AVX-512 picks words from two vectors in one cycle."""
    if not machine.has("avx512f") or itemsize < 4:
        return min(SHORT_STEP, lanes // 2)
    return min(lanes, machine.lanes(itemsize)) * 3 // 4


def _access_cost(step: int | None, lanes: int, longest: int = 0) -> float:
    if step in (0, 1):
        return 0
    return 2 * abs(step) if step and abs(step) <= max(longest, SHORT_STEP) else 2.5 * lanes


def _varying(nest: Nest) -> list[Expr]:
    """The values, as opposed to indices, that change within the nest."""
    found = [store.value for store in nest.stores] + [v for each in nest.reductions for v in each.values]
    seen = set(found)
    for expr in found:
        fresh = [arg for arg in expr.args if arg not in seen]
        seen.update(fresh)
        found += fresh
    return [expr for expr in found if expr.args or any(index.terms for index in expr.indices)]


def _can_vectorise(nest: Nest, axis: Axis) -> bool:
    reductions = nest.reductions
    if axis.role == "serial":
        return nest.is_running and reductions[0].can_reorder and bool(plain_ops(reductions[0].combiner))
    return axis.role == "parallel" or all(reduction.can_reorder for reduction in reductions)


def _registers(nest: Nest, axis: Axis, lanes: int, work: int, machine: Machine) -> int:
    if axis.role == "serial" or work <= _LIGHT_WORK and not nest.reductions:
        return 1
    # Each further register is another copy of the body to compile.
    if nest.size >= _LONG_NEST:
        wanted = 4 if work <= _HEAVY_WORK else 2
    else:
        wanted = 4 if work <= _LIGHT_WORK else 2 if work <= _MODERATE_WORK else 1
    # A sum fills all its registers, and a map more than half.
    filled = axis.size // lanes if axis.role == "reduced" else 2 * math.ceil(axis.size / lanes) - 1
    totals = [value for reduction in nest.reductions for value in reduction.values]
    most = min(wanted, filled, machine.vector_registers // max(2 * len(totals), 1))
    if any(value.dtype is PRED for value in totals):
        most = min(most, machine.vector_bytes // lanes)  # LLVM carries a longer mask round a loop bit by bit.
    return 1 << max(most, 1).bit_length() - 1


def _components(nest: Nest, loops: Loops, axes: Sequence[Axis], vector: Axis) -> Axis | None:
    """A short axis that fills the gaps between the vector's lanes in every store, as in f32[N,3]."""
    last = axes[-1]
    is_map = not nest.reductions and not nest.serial and not any(store.tests for store in nest.stores)
    if not is_map or last is vector or not last.is_whole or last.size > _MOST_COMPONENTS:
        return None
    forms = [loops.address_of(store) for store in nest.stores]
    fills = all(
        form.stride(last.variable) == 1 and form.stride(vector.variable) == last.size for form in forms
    )
    return last if fills else None


def choose_vectors(nest: Nest, loops: Loops, axes: Sequence[Axis], machine: Machine) -> Vectors:
    expressions = nest.expressions
    reads = [loops.address_of(e) for e in expressions if isinstance(e, Load)]
    writes = [loops.address_of(store) for store in nest.stores]
    totals = [loops.address(array, each.indices) for each in nest.reductions for array in each.arrays]
    if nest.is_running:
        writes, totals = totals, []
    chain = volume(axis for axis in axes if axis.role == "reduced")
    work = body_work(nest)
    arithmetic = work - sum(isinstance(expr, Load | Choose) for expr in expressions)
    arithmetic += _ROUNDING_WORK * sum(isinstance(x, Apply) and x.dtype.is_narrow_float for x in expressions)
    types = [array.shape.dtype for array, _ in nest.writes()] + [e.dtype for e in _varying(nest)]
    widest = max(4 if dtype.is_narrow_float else dtype.itemsize for dtype in types)  # in registers
    is_plain = work <= _LIGHT_WORK and not any(isinstance(expr, Choose) or expr.tests for expr in expressions)
    is_plain_integer = is_plain and all(dtype.is_integer for dtype in types)
    work += _TRIP_WORK * (volume(axes) >= _LONG_NEST // 8)  # A short nest is unrolled.
    is_tiny = nest.size * work <= _TINY_WORK
    least, best = float(work), Vectors(None)
    for axis in axes:
        is_integer = is_plain_integer and all(form.stride(axis.variable) in (0, 1) for form in reads + writes)
        lanes = min(machine.lanes(widest, is_integer), 1 << (axis.size - 1).bit_length())
        if is_tiny and machine.vector_bytes > 32:
            lanes = min(lanes, 32 // widest)
        if lanes == 1 or not _can_vectorise(nest, axis):
            continue
        longest = longest_loaded_step(machine, widest, lanes)
        loading = sum(_access_cost(form.stride(axis.variable), lanes, longest) for form in reads)
        storing, finishing = (
            sum(_access_cost(form.stride(axis.variable), lanes) for form in forms)
            for forms in (writes, totals)
        )
        components = _components(nest, loops, axes, axis)
        if components:
            storing = 2 * len(writes)
        for_a_vector = work + loading + _STORE_COST * (storing + finishing / chain)
        if axis.role == "serial":
            for_a_vector += _PREFIX_WORK
        cost = for_a_vector * (math.ceil(axis.size / lanes) / axis.size)  # for each point, as `least` is
        if axis.role == "reduced":
            cost += _ADDING_LANES_WORK * len(totals) / chain
        if cost <= least:
            registers = _registers(nest, axis, lanes, arithmetic, machine)
            best = Vectors(axis, lanes, min(registers, 2) if components else registers, components)
            least = cost
    return best
