"""NumPy-like steps that many rules share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import DotDims, IndexingDims
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, apply, widened
from hlow.hlo.inference.arrays import ShapeError
from hlow.hlo.ir import Op
from hlow.hlo.sizes import NeedsFixedSize, Size, greatest, least

Dims = tuple[int, ...]
_LARGEST_E4M3 = 448


class Number:
    """One of Python's numbers, known only at run time. It is no tensor, and promotes as a number does."""

    __array_ufunc__ = None

    def __init__(self, term: Term) -> None:
        self.term = term

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NeedsFixedSize("an argument that is known only at run time is needed as a number")

    __bool__ = __index__ = __float__ = __array__ = __neg__ = __abs__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse
    __mod__ = __rmod__ = __pow__ = __rpow__ = _refuse


Operand = Term | float


def is_run_time(number: Any) -> bool:
    return isinstance(number, Size | Number)


def example_of(number: Any) -> Any:
    """A Python number of the same type."""
    if isinstance(number, Number):
        return True if number.term.dtype is dtypes.PRED else 1.0 if number.term.dtype.is_float else 1
    return 1 if isinstance(number, Size) else number


def literal(value: Any, dtype: DType) -> Term:
    """Wraps integers and overflows floats, as torch's casts do."""
    if is_run_time(value):
        return cast(value.term if isinstance(value, Number) else Term(build.constant(value)), dtype)
    if dtype is dtypes.F8E4M3FN:
        value = np.clip(value, -_LARGEST_E4M3, _LARGEST_E4M3)
    with np.errstate(all="ignore"):
        return Term(build.constant(np.asarray(value).astype(dtype.numpy), dtype))


def unreshaped(x: Term) -> Term:
    return Term(x.node.operands[0]) if x.node.op is ops.RESHAPE else x


def respelt(x: Term, dims: Sequence[int]) -> Term:
    """torch's guards can make two formulas one size, as they do `n` and `2 * (n // 2)` for an even n."""
    for size, wanted in zip(x.dims, dims, strict=True):
        if size != wanted and not isinstance(size - wanted, Size):
            raise ShapeError(f"{x.node.shape} does not have the dimensions {list(dims)}")
    return Term(build.slice_(x.node, [0] * len(dims), dims)) if x.dims != tuple(dims) else x


def reshape(x: Term, dims: Iterable[int]) -> Term:
    dims = tuple(dims)
    if isinstance(math.prod(x.dims) - math.prod(dims), Size):
        first = _common_length(x.dims, dims)
        last = _common_length(x.dims[first:][::-1], dims[first:][::-1])
        had, wanted = (
            (*d[:first], math.prod(d[first : len(d) - last]), *d[len(d) - last :]) for d in (x.dims, dims)
        )
        x = respelt(reshape(x, had), wanted)
    return unreshaped(x).reshaped(dims)


def _common_length(a: Dims, b: Dims) -> int:
    return next((place for place, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def fitted(x: Term, dims: Sequence[int]) -> Term:
    """A result as torch has it: with its dimensions merged or split, or else spelt otherwise."""
    is_respelt = len(x.dims) == len(dims) and isinstance(math.prod(x.dims) - math.prod(dims), Size)
    return respelt(x, dims) if is_respelt else reshape(x, dims)


def permute(x: Term, order: Iterable[int]) -> Term:
    return Term(build.transpose(x.node, order))


def move_axis(x: Term, source: int, destination: int) -> Term:
    order = list(range(len(x.dims)))
    order.insert(destination % len(order), order.pop(source))
    return permute(x, order)


def along(x: Term, dims: Sequence[int], axes: Iterable[int]) -> Term:
    """x lying along these axes, and repeated along the others."""
    axes = tuple(axes)
    return Term(build.broadcast(respelt(x, [dims[axis] for axis in axes]).node, dims, axes))


def expand(x: Term, dims: Sequence[int]) -> Term:
    """NumPy's broadcasting."""
    if x.dims == tuple(dims):
        return x
    if math.prod(x.dims) == math.prod(dims):
        return reshape(x, dims)
    axes = [axis for axis, size in enumerate(x.dims, len(dims) - len(x.dims)) if size != 1]
    x = reshape(x, (size for size in x.dims if size != 1))
    return along(x, dims, axes)


def broadcast_dims(*shapes: Sequence[int]) -> Dims:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def cast(x: Operand, dtype: DType) -> Term:
    if not isinstance(x, Term):
        return literal(x, dtype)
    if x.dtype.is_complex and dtype is dtypes.PRED:
        return x.differs(0)
    if dtype is dtypes.F8E4M3FN and x.dtype is not dtype:  # torch saturates
        x = apply(ops.CLAMP, -_LARGEST_E4M3, x.to(dtypes.F32), _LARGEST_E4M3)
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        x = x.to(dtypes.S32)  # so that it wraps; HLO would saturate
    return x.to(dtype)


def filled(x: Operand, dims: Sequence[int], dtype: DType) -> Term:
    return expand(cast(x, dtype), dims)


def wide(x: Term) -> Term:
    return x.to(widened(x.dtype))


def axis_of(x: Term, dim: int) -> int:
    return dim % max(len(x.dims), 1)


def at_least_1d(x: Term) -> Term:
    return x if x.dims else x.reshaped([1])


def other_axes(x: Term, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(x.dims)) if axis not in axes]


def identity(op: Op, dtype: DType) -> Any:
    if op not in (ops.MAXIMUM, ops.MINIMUM):
        return int(op in (ops.MULTIPLY, ops.AND))
    low, high = dtype.bounds
    return low if op is ops.MAXIMUM else high


def reduce(op: Op, x: Term, axes: Iterable[int]) -> Term:
    axes = sorted(axes)
    return Term(build.reduce(op, x.node, identity(op, x.dtype), axes)) if axes else x


def unreduced(total: Term, x: Term, axes: Sequence[int]) -> Term:
    """A reduction of x over these axes, broadcast back."""
    return along(total, x.dims, other_axes(x, axes))


def contract(x: Term, y: Term, x_axis: int, y_axis: int, batch_rank: int = 0) -> Term:
    """A product whose sums are not yet rounded to a narrow type."""
    batch = tuple(range(batch_rank))
    x_axis, y_axis = x_axis % len(x.dims), y_axis % len(y.dims)
    shared = {**dict(zip(batch, x.dims)), y_axis: x.dims[x_axis]}
    y = respelt(y, [shared.get(axis, size) for axis, size in enumerate(y.dims)])
    dims = DotDims((x_axis,), (y_axis,), batch, batch)
    return Term(build.dot(x.node, y.node, dims, widened(x.dtype)))


def take(x: Term, axis: int, indices: Term) -> Term:
    """As `numpy.take`, with indices clamped."""
    count = len(indices.dims)
    window = (*range(axis), *range(axis + count, len(x.dims) + count - 1))
    sizes = (*x.dims[:axis], 1, *x.dims[axis + 1 :])
    dims = IndexingDims(window, (axis,), (axis,), count)
    return Term(build.make(ops.GATHER, x.node, indices.node, dims=dims, sizes=sizes))


def each_axis(values: Sequence[int] | int, count: int) -> Dims:
    """torch lets one number stand for all spatial axes."""
    values = (values,) if isinstance(values, int | Size) else tuple(values)
    return values * count if len(values) == 1 else values


def fixed_padding(high: int, stride: int) -> int:
    """Padding that varies only with how a stride rounds is fixed at its most. The caller cuts the result."""
    return greatest(high) if greatest(high) - least(high) < stride else high
