"""Copies the part of a convolution's input that one tile's windows reach, with its padding, into scratch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from hlow.codegen.simd.axes import Axis, Loops
from hlow.codegen.simd.loops import NestEmitter
from hlow.codegen.simd.points import Site
from hlow.hlo.shapes import row_major_strides
from hlow.kernel import formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, Value
from hlow.nests.index import Atom, Index, Var
from hlow.nests.ir import Array, Nest, Product


def _span(index: Index, sizes: Mapping[Atom, int], extent: int) -> int:
    last = sum(step * (sizes[v] - 1 if v in sizes else v.high) for v, step in index.terms.items())
    return min(last + 1, extent)


def halo_bytes(nest: Nest, sizes: Mapping[Var, int]) -> int:
    """The size of the copy for a tile of these sizes."""
    if not nest.halo:
        return 0
    load = nest.halo[1]
    box = (
        _span(index, dict(sizes.items()), extent)
        for index, extent in zip(load.indices, load.array.shape.dims)
    )
    return math.prod(box) * load.dtype.itemsize


def _reach(b: Builder, index: Index, parts: Mapping[Atom, Axis], extent: int) -> tuple[Value | int, int]:
    """Where the index starts within the tile, and how far it goes. A last tile reaches back to match."""
    size = _span(index, {v: part.size for v, part in parts.items()}, extent)
    if size == extent:
        return 0, extent
    starts = [b.coerce(parts[v].start, I64) * step for v, step in index.terms.items() if v in parts]
    return b.op("smin", sum(starts, b.constant(index.offset)), extent - size), size


def with_halo_copied(
    b: Builder,
    nest: Nest,
    parts: Mapping[Var, Axis],
    pointers: dict[Array, Value],
    scratch: Callable[[int], Value],
) -> Nest:
    """Emits the copy, and returns the nest that reads it."""
    assert nest.halo
    (fill, load), (reduction,) = nest.halo, nest.reductions
    array, element = load.array, formats.storage_type(load.dtype)
    box = [
        _reach(b, index, dict(parts.items()), extent) for index, extent in zip(load.indices, array.shape.dims)
    ]
    array.strides = row_major_strides(tuple(size for _, size in box))
    pointer = scratch(math.prod(size for _, size in box) * element.nbytes)
    for (start, _), stride in zip(box, array.strides):
        pointer = b.offset(pointer, start * -stride, element)
    pointers[array] = pointer
    wide = (reach for reach, extent in zip(box, array.shape.dims) if extent > 1)
    axes = {v: Axis(v, start, start + size, size) for v, (start, size) in zip(fill.variables, wide)}
    loops = Loops(b, fill, axes)
    NestEmitter(Site(b, loops, pointers, b.mark()), fill, loops.axes).emit({})
    assert reduction.product
    product = Product(load, reduction.product.args[1], reduction.product.unit)
    return replace(nest, reductions=[replace(reduction, values=[product])])
