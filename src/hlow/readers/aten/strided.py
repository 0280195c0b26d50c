"""`as_strided`, where it is known to reach only its operand's own elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hlow.hlo import dtypes
from hlow.hlo.formulas.expression import Term, iota
from hlow.hlo.shapes import argsort
from hlow.hlo.sizes import NeedsFixedSize
from hlow.readers.aten.arrays import Dims, filled, permute, reshape, take
from hlow.readers.aten.indexing import scatter_along
from hlow.readers.aten.symbols import Symbols, memory_order
from hlow.readers.aten.table import OpCall, rule

# In an input's `meta`: it is no part of a larger tensor at any call, as in an exported program.
STANDS_ALONE = "hlow_stands_alone"


def _may_reach_others(x: fx.Node, dims: Any, strides: Any, start: Any) -> bool:
    """An offset counts from the start of the storage, and torch does not guard where an input lies in it."""
    value = x.meta["val"]
    try:
        if Symbols([x]).order(value) is None:
            return True
    except NeedsFixedSize:
        return True
    is_made_here = x.op == "call_function" and x.target is not torch.ops.aten.as_strided.default
    is_whole = statically_known_true(value.untyped_storage().nbytes() == value.numel() * value.element_size())
    if is_whole and (is_made_here or x.meta.get(STANDS_ALONE)):
        return False
    dims, strides = fx.map_arg((dims, strides), lambda size: size.meta["val"])
    last = sum((size - 1) * stride for size, stride in zip(dims, strides))
    return start is not None or not statically_known_true(last < value.numel())


def _storage(call: OpCall, x: Term) -> tuple[Term, tuple[int, ...]]:
    order = memory_order(x.dims, call.strides())
    assert order is not None
    return permute(x, order), order


def _offsets(dims: Dims, strides: Sequence[int], start: int | None) -> Term:
    total = filled(0 if start is None else start, dims, dtypes.S64)
    for axis, stride in enumerate(strides):
        total += iota(dims, axis, dtypes.S64) * stride
    return total


def _flat(x: Term) -> Term:
    return reshape(x, [math.prod(x.dims)])


@rule("as_strided as_strided_copy", unless=_may_reach_others)
def _as_strided(call: OpCall, x: Term, dims: Dims, strides: Sequence[int], start: int | None) -> Term:
    storage, order = _storage(call, x)[0], memory_order(dims, strides)
    if order is not None and math.prod(dims) == math.prod(x.dims):
        return permute(reshape(storage, (dims[axis] for axis in order)), argsort(order))
    return take(_flat(storage), 0, _offsets(call.dims, strides, start))


@rule("as_strided_scatter", unless=lambda x, part, *view: _may_reach_others(x, *view))
def _strided_put(
    call: OpCall, x: Term, part: Term, dims: Dims, strides: Sequence[int], start: int | None
) -> Term:
    storage, order = _storage(call, x)
    flat = scatter_along(
        None, _flat(storage), 0, _flat(_offsets(part.dims, strides, start)), _flat(part.to(x.dtype))
    )
    return permute(reshape(flat, storage.dims), argsort(order))
