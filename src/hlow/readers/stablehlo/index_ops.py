"""The ops of MLIR's own dialects with which importers compute shapes. Scalars are tensors of rank 0."""

from __future__ import annotations

import math
from functools import reduce

from hlow.hlo import build, dtypes, ops
from hlow.hlo.formulas.expression import Term, where
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Node
from hlow.hlo.limits import MAX_RANK
from hlow.readers.stablehlo.dynamic_ops import size_along
from hlow.readers.stablehlo.region_ops import run_region
from hlow.readers.stablehlo.shape_ops import broadcast_size
from hlow.readers.stablehlo.translate import OpSite, checked, handles


def _vector(site: OpSite, scalars: list[Node]) -> Node:
    require(not any(x.dims for x in scalars), "its elements must be scalars")
    parts = [build.reshape(build.convert(x, site.result.dtype), [1]) for x in scalars]
    return build.concatenate(parts, 0) if parts else build.full([0], 0, site.result.dtype)


def _extents(shape: Node) -> list[Term]:
    require(shape.rank == 1 and shape.dims[0] <= MAX_RANK, f"{shape.shape} is not a shape")
    return [Term(shape).at(0, axis).to(dtypes.S64) for axis in range(shape.dims[0])]


def _constant_index(site: OpSite, index: Node) -> int:
    match site.known(index):
        case (int(number),):
            return number
    raise ShapeError("its index must be a constant")


@handles("shape.shape_of")
def _shape_of(site: OpSite) -> Node:
    (x,) = site.arrays(1)
    return _vector(site, [size_along(site, x, axis) for axis in range(x.rank)])


@handles("shape.const_shape")
def _const_shape(site: OpSite) -> Node:
    return _vector(site, [build.constant(size, dtypes.S64) for size in site.attrs.integers("shape", "0")])


@handles("tensor.dim")
def _dim(site: OpSite) -> Node:
    x, axis = site.arrays(2)
    return build.convert(size_along(site, x, _constant_index(site, axis)), dtypes.S64)


@handles("tensor.from_elements")
def _from_elements(site: OpSite) -> Node:
    return checked(ops.RESHAPE, site.result, _vector(site, site.arrays(len(site.operands))))


@handles("tensor.extract", "shape.get_extent")
def _extract(site: OpSite) -> Node:
    x, *indices = site.arrays()
    if None in (known := [site.known(index) for index in indices]):
        return build.reshape(build.make(ops.DYNAMIC_SLICE, x, *indices, sizes=(1,) * x.rank), ())
    starts = [start for each in known for start in each or ()]
    return build.reshape(build.slice_(x, starts, [start + 1 for start in starts]), ())


@handles("shape.num_elements")
def _num_elements(site: OpSite) -> Node:
    return math.prod(_extents(*site.arrays(1)), start=Term(build.constant(1, dtypes.S64))).node


@handles("shape.broadcast")
def _broadcast(site: OpSite) -> Node:
    shapes = list(map(_extents, site.arrays()))
    columns = [[each[-n] for each in shapes if len(each) >= n] for n in range(max(map(len, shapes)), 0, -1)]
    return _vector(site, [reduce(lambda a, b: _broadcast_extent(site, a, b), each).node for each in columns])


def _broadcast_extent(site: OpSite, a: Term, b: Term) -> Term:
    first, second = site.known(a.node), site.known(b.node)
    if first is None or second is None:
        return where(a.equals(1), b, a)
    return Term(build.constant(broadcast_size(*first, *second), dtypes.S64))


@handles("shape.cstr_broadcastable", "shape.assuming_all")
def _witness(site: OpSite) -> Node:
    """The ops that it guards check their own sizes."""
    return build.constant(True, dtypes.PRED)


@handles("shape.assuming")
def _assuming(site: OpSite) -> list[Node]:
    return run_region(site, [])
