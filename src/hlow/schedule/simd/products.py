"""A dot or convolution within one tile: its two factors as they are read, and its axes by their roles."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlow.hlo import dtypes, ops
from hlow.hlo.shapes import ArrayShape
from hlow.nests.ir import Apply, Array, Constant, Expr, Load, Nest, Packed, Reduction, WidenedPair, reachable
from hlow.nests.products import Roles, product_of
from hlow.schedule.simd.axes import Axis, Loops
from hlow.target.machine import Machine, allows_unaligned
from hlow.target.matrix_units import MatrixUnit

_MATRICES_IN_CACHE = 32


@dataclass(frozen=True)
class TileProduct:
    reduction: Reduction = field(compare=False)
    left: Expr = field(compare=False)  # already flipped, if the unit wants that
    right: Expr = field(compare=False)
    unit: MatrixUnit
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    outer_columns: tuple[Axis, ...]
    column: Axis  # adjacent in the result
    depths: tuple[Axis, ...]


def tile_product(nest: Nest, loops: Loops, machine: Machine) -> TileProduct | None:
    """None unless the result's minor axis is a column, which the left factor ignores."""
    (reduction,), product = nest.reductions, product_of(nest)
    left, right = (_as_one_load(factor, loops, machine) for factor in product.args)
    if not (parallel := [axis for axis in loops.axes if axis.role == "parallel"]):
        return None
    column = parallel[-1]
    if not nest.is_matmul and column.variable not in loops.variables_of(right):  # as in matrix @ vector
        left, right = right, left
    is_minor = loops.address(reduction.arrays[0], reduction.indices).stride(column.variable) == 1
    if not is_minor or column.variable in loops.variables_of(left):
        return None
    others = {axis.variable: axis for axis in loops.axes if axis is not column}
    reduced = [variable for variable, axis in others.items() if axis.role == "reduced"]
    roles = Roles.sort(list(others), reduced, loops.variables_of(left), loops.variables_of(right))
    batch, rows, columns, depths = (tuple(others[variable] for variable in role) for role in roles)
    if product.unit.flips_left:
        left = Apply(ops.XOR, {}, left.dtype, [left, Constant(product.unit.top_bits, left.dtype)])
    return TileProduct(reduction, left, right, product.unit, batch, rows, columns, column, depths)


def main_load(factor: Expr) -> Load | None:
    """The load from the largest array. Any others are scales, or the later parts of a word."""
    loads = [expr for expr in reachable([factor]) if isinstance(expr, Load)]
    # Codes of one or two bits may take no more room than their scales, but have more elements.
    return max(loads, key=lambda load: (load.array.shape.nbytes, load.array.shape.size), default=None)


def far_load(factor: Expr, machine: Machine) -> Load | None:
    """A model has many matrices, so even a small one has left the second cache by its next turn."""
    load = main_load(factor)
    return load if load and load.array.shape.nbytes > machine.l2_bytes // _MATRICES_IN_CACHE else None


def _as_one_load(factor: Expr, loops: Loops, machine: Machine) -> Expr:
    """Parts that lie side by side in memory are a word already, or need only widening."""
    if not isinstance(factor, Packed) or not allows_unaligned(machine):
        return factor
    count = len(factor.args)
    loads = [x for x in factor.args if isinstance(x, Load) and not x.tests and x.dtype.bits >= 8]
    starts = {(load.array, loops.flatten(load.array, load.indices) - n) for n, load in enumerate(loads)}
    if len(loads) < count or len(starts) > 1:
        return factor
    ((array, start),) = starts
    if any(number % count for number in (start.offset, *start.terms.values())):
        return factor
    is_word = array.shape.dtype.bits == factor.part.bits
    shape = ArrayShape(factor.dtype if is_word else dtypes.U16, (array.shape.size // count,))
    load = Load(Array(array.name, shape, array.origin, memory=array), (start // count,), tests=())
    return load if is_word else WidenedPair(load, array.shape.dtype)
