"""The three transforms that `torch.fft`, `stft` and `istft` come down to."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.hlo import build, dtypes, ops
from hlow.hlo.formulas.expression import Term, apply
from hlow.hlo.shapes import argsort
from hlow.readers.aten.arrays import axis_of, other_axes, permute
from hlow.readers.aten.complex_numbers import by_parts
from hlow.readers.aten.table import OpCall, rule

_MOST_AXES = 3  # of one HLO transform
_BY_ROOT, _BY_LENGTH = 1, 2  # torch's normalisations. 0 is none.


def _along(kind: str, x: Term, axes: Sequence[int], dims: Sequence[int]) -> Term:
    """`dims` are those of the whole signal, of which a real transform keeps half along its last axis."""
    if len(axes) > _MOST_AXES:
        leading, last = axes[:-_MOST_AXES], axes[-_MOST_AXES:]
        if kind == "IRFFT":
            return _along(kind, _along("IFFT", x, leading, dims), last, dims)
        return _along(kind.removeprefix("R"), _along(kind, x, last, dims), leading, dims)
    order = [*other_axes(x, axes), *axes]
    result = build.make(
        ops.FFT, permute(x, order).node, kind=kind, lengths=tuple(dims[axis] for axis in axes)
    )
    return permute(Term(result), argsort(order))


def _transform(kind: str, x: Term, axes: Sequence[int], dims: Sequence[int], normalisation: int) -> Term:
    if not axes:
        return x
    result = _along(kind, x, [axis_of(x, axis) for axis in axes], dims)
    is_inverse = kind.startswith("I")  # HLO divides these by the length.
    if normalisation == (_BY_LENGTH if is_inverse else 0):
        return result
    length = Term(build.constant(math.prod(dims[axis] for axis in axes), dtypes.F64))
    factor = apply(ops.SQRT, length) if normalisation == _BY_ROOT else length
    factor = (factor if is_inverse else 1 / factor).to(result.dtype.real).filling(result.dims)
    return by_parts(lambda part: part * factor, result)


@rule("_fft_c2c")
def _complex(call: OpCall, x: Term, axes: Sequence[int], normalisation: int, forward: bool) -> Term:
    return _transform("FFT" if forward else "IFFT", x, sorted(axes), x.dims, normalisation)


@rule("_fft_r2c")
def _from_real(call: OpCall, x: Term, axes: Sequence[int], normalisation: int, one_sided: bool) -> Term:
    if one_sided:
        return _transform("RFFT", x, axes, x.dims, normalisation)
    return _complex(call, x.to(call.dtype), axes, normalisation, True)


@rule("_fft_c2r")
def _to_real(call: OpCall, x: Term, axes: Sequence[int], normalisation: int, length: int) -> Term:
    half = x.sliced(axes[-1], 0, call.dims[axes[-1]] // 2 + 1)
    return _transform("IRFFT", half, axes, call.dims, normalisation)
