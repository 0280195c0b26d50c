"""Where a matmul's factors lie in memory, and the copy that packs a block of one for the register tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hlow.codegen.simd.axes import Axis
from hlow.codegen.simd.loops import NestEmitter
from hlow.codegen.simd.points import Environment, Place, Point, Site, corner
from hlow.codegen.simd.strided import SHORT_STEP
from hlow.codegen.simd.transpose import SHORTEST_SIDE
from hlow.hlo import dtypes
from hlow.hlo.shapes import ArrayShape
from hlow.kernel import formats
from hlow.kernel.ir import Value
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.nests.ir import Array, Expr, Load, Nest, Packed, Store, WidenedPair, reachable
from hlow.target.machine import allows_unaligned


def main_load(factor: Expr) -> Load | None:
    """The load from the largest array. Any others are scales, or the later parts of a lane."""
    loads = [expr for expr in reachable([factor]) if isinstance(expr, Load)]
    return max(loads, key=lambda load: load.array.shape.nbytes, default=None)


def _untested_load(array: Array, indices: Sequence[Index]) -> Load:
    load = Load(array, tuple(indices))
    load.tests = ()
    return load


def as_plain_load(site: Site, factor: Expr) -> Expr:
    """Parts that lie side by side in memory are packed already, so one load reads them all."""
    if not isinstance(factor, Packed) or not allows_unaligned(site.b.machine):
        return factor
    count = len(factor.args)
    loads = [
        x for x in factor.args if isinstance(x, Load) and not x.tests and x.dtype.bits in (8, 32 // count)
    ]
    places = {(load.array, load.array.address(load.indices) - n) for n, load in enumerate(loads)}
    if len(loads) < count or len(places) > 1:
        return factor
    ((array, address),) = places
    if any(number % count for number in (address.offset, *address.terms.values())):
        return factor
    is_full = array.shape.dtype.bits * count == 32
    shape = ArrayShape(factor.dtype if is_full else dtypes.U16, (array.shape.size // count,))
    words = Array(array.name, shape, array.origin)
    site.pointers[words] = site.pointers[array]
    load = _untested_load(words, [address // count])
    return load if is_full else WidenedPair(load, array.shape.dtype)


def locate(site: Site, array: Array, address: Index, axes: Sequence[Axis], environment: Environment) -> Value:
    """The pointer at the first point of the axes."""
    point = Point(site, Place({**environment, **corner(axes)}))
    return point.locate(site.pointers[array], address, formats.storage_type(array.shape.dtype))[0]


def _crosswise_axis(site: Site, factor: Expr, axes: Sequence[Axis]) -> Axis | None:
    """The axis that a computed factor's memory runs along, if that is not the last."""
    if isinstance(factor, Load) or not (load := main_load(factor)):
        return None
    address = site.loops.address(load.array, load.indices)
    steps = {axis: address.stride(axis.variable) for axis in axes if axis.size >= SHORTEST_SIDE}
    near = [axis for axis, step in steps.items() if step and 0 < step <= SHORT_STEP]
    return near[-1] if near and steps.get(axes[-1]) and axes[-1] not in near else None


def _copy(site: Site, x: Expr, axes: Sequence[Axis], array: Array, start: Value, outer: Environment) -> Load:
    indices = tuple(ix.of(axis.variable) for axis in axes)
    site.pointers[array] = start
    site.pointers[array] = locate(site, array, array.address(indices) * -1, axes, {})
    free = [replace(axis, role="parallel") for axis in axes]
    NestEmitter(site, Nest([], stores=[Store(array, indices, x)]), free).emit(outer)
    return _untested_load(array, indices)


def pack(
    site: Site,
    factor: Expr,
    axes: Sequence[Axis],
    target: tuple[Array, Value],
    outer: Environment,
    scratch: Callable[[int], Value],
) -> None:
    """Leaves in `site.pointers` the target's pointer that the axes' variables count from."""
    if along := _crosswise_axis(site, factor, axes):  # Compute it as it lies, then transpose that.
        order = [*(axis for axis in axes if axis is not along), along]
        shape = ArrayShape(factor.dtype, tuple(axis.size for axis in order))
        factor = _copy(site, factor, order, Array("t", shape), scratch(shape.nbytes), outer)
        site = replace(site, since=site.b.mark())
    _copy(site, factor, axes, *target, outer)
