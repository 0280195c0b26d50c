"""Ops that move elements. In HLO a view is a value like any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from hlow.hlo import build, dtypes
from hlow.hlo.attributes import Padding
from hlow.hlo.formulas.expression import Term, concatenate, iota, where
from hlow.readers.aten.arrays import (
    along,
    at_least_1d,
    axis_of,
    cast,
    expand,
    filled,
    literal,
    move_axis,
    permute,
    reshape,
    respelt,
    take,
)
from hlow.readers.aten.slices import strided_part
from hlow.readers.aten.table import OpCall, rule


@rule("""
    alias alias_copy detach detach_copy clone lift_fresh_copy view view_copy unsqueeze
    _to_copy prims::convert_element_type
""")
def _same_elements(call: OpCall, x: Term, *_: Any) -> Term:
    return reshape(cast(x, call.dtype), call.dims)


@rule("squeeze squeeze.dim squeeze.dims")
def _squeeze(call: OpCall, x: Term, dims: Sequence[int] | int | None = None) -> Term:
    for dim in range(len(x.dims)) if dims is None else [dims] if isinstance(dims, int) else dims:
        call.scope.assume(at_least_1d(x).dims[dim] - 2)  # torch took it not to be 1.
    return x


def _changes_width(x: Any, dtype: Any) -> bool:
    old = x.meta["val"].dtype
    return bool(
        old.itemsize != dtype.itemsize or torch.bool in (old, dtype) or old.is_complex or dtype.is_complex
    )


@rule("view.dtype", unless=_changes_width)
def _same_bits(call: OpCall, x: Term, *_: Any) -> Term:
    return x.viewed_as(call.dtype)


rule("expand")(lambda call, x, *_: expand(x, call.dims))
rule("copy")(lambda call, old, new, *_: filled(new, call.dims, call.dtype))
rule("permute permute_copy")(lambda call, x, order: permute(x, (axis_of(x, dim) for dim in order)))
rule("t")(lambda call, x: permute(x, reversed(range(len(x.dims)))))
rule("flip")(lambda call, x, dims: Term(build.reverse(x.node, sorted(axis_of(x, d) for d in dims if x.dims))))


@rule("transpose.int")
def _swap(call: OpCall, x: Term, first: int, second: int) -> Term:
    a, b = axis_of(x, first), axis_of(x, second)
    return permute(x, ({a: b, b: a}.get(axis, axis) for axis in range(len(x.dims))))


@rule("cat")
def _cat(call: OpCall, parts: Sequence[Term], dim: int) -> Term:
    axis, others = dim % len(call.dims), list(enumerate(call.dims))
    parts = [respelt(x, [x.dims[d] if d == axis else n for d, n in others]) for x in parts if 0 not in x.dims]
    return concatenate((x.to(call.dtype) for x in parts), axis)


@rule("repeat")
def _repeat(call: OpCall, x: Term, counts: Sequence[int]) -> Term:
    sizes = (1,) * (len(counts) - len(x.dims)) + x.dims
    dims = [n for pair in zip(counts, sizes) for n in pair]
    return along(x.reshaped(sizes), dims, range(1, len(dims), 2))


@rule("constant_pad_nd")
def _pad(call: OpCall, x: Term, amounts: Sequence[int], value: float) -> Term:
    edges = [Padding(*pair) for pair in zip(amounts[::2], amounts[1::2])]
    edges += [Padding()] * (len(x.dims) - len(edges))
    return Term(build.pad(x.node, literal(value, x.dtype).node, reversed(edges)))


def _matrices_last(x: Term, first: int, second: int) -> list[int]:
    pair = [axis_of(x, first), axis_of(x, second)]
    return [axis for axis in range(len(x.dims)) if axis not in pair] + pair


@rule("diagonal")
def _diagonal(call: OpCall, x: Term, offset: int, first: int, second: int) -> Term:
    x = permute(x, _matrices_last(x, first, second))
    *batch, rows, columns = x.dims
    start = offset if offset > 0 else -offset * columns
    flat = x.reshaped([*batch, rows * columns])
    return strided_part(flat, len(batch), start, call.dims[-1], columns + 1)


@rule("diagonal_scatter")
def _replace_diagonal(call: OpCall, x: Term, part: Term, offset: int, first: int, second: int) -> Term:
    if part.dims[-1] == 0:
        return x
    *batch, row, column = _matrices_last(x, first, second)
    axis = row if offset >= 0 else column
    edges = [Padding()] * len(batch) + [Padding(0, x.dims[axis] - part.dims[-1])]
    padded = Term(build.pad(part.to(x.dtype).node, literal(0, x.dtype).node, edges))
    inside = (iota(x.dims, row, dtypes.S64) + offset).equals(iota(x.dims, column, dtypes.S64))
    return where(inside, along(padded, x.dims, [*batch, axis]), x)


@rule("unfold", unless=lambda x, *_: not x.meta["val"].ndim)
def _windows(call: OpCall, x: Term, dim: int, size: int, step: int) -> Term:
    axis = axis_of(x, dim)
    grid = (call.dims[axis], size)
    places = iota(grid, 0, dtypes.S64) * step + iota(grid, 1, dtypes.S64)
    return move_axis(take(x, axis, places), axis + 1, -1)
