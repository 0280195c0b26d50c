"""Eigenvalues and singular values, and the pseudo-inverse. A vector's sign is LAPACK's choice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas.expression import Term, apply, where
from hlow.hlo.sizes import maximum, minimum
from hlow.readers.aten.arrays import filled, reduce
from hlow.readers.aten.complex_numbers import by_parts
from hlow.readers.aten.matrices import INFO, adjoint, for_each_matrix, lapack, like, product, triangle
from hlow.readers.aten.table import OpCall, rule


def _converged(call: OpCall, a: Term, results: Sequence[Term], info: Term) -> list[Term]:
    """As in torch, a NaN is an error, and an infinity gives NaN."""
    largest = reduce(ops.MAXIMUM, abs(a), [len(a.dims) - 2, len(a.dims) - 1])
    complaint = "it failed to converge, as a matrix is ill-conditioned or holds NaN"
    call.require(info.equals(0) | largest.equals(math.inf), complaint)
    return [where(for_each_matrix(info.equals(0), x.dims), x, math.nan) for x in results]


@rule("_linalg_eigh")
def _hermitian(call: OpCall, a: Term, side: str, with_vectors: bool) -> list[Term]:
    a, mode = triangle(a, upper=side.upper() == "U"), "V" if with_vectors else "N"
    results = [like(a), (a.dtype.real, a.dims[-1:]), INFO]
    vectors, values, info = lapack("syevd", [a], results, mode=mode, uplo=side.upper())
    return _converged(call, a, [values, vectors], info)


@rule("linalg_eig")
def _general(call: OpCall, a: Term, with_vectors: bool = True) -> list[Term]:
    parts = [(a.dtype, a.dims[-1:])] * (1 if a.dtype.is_complex else 2)
    results = [*parts, *[(call.dtype, a.dims[-2:])] * 2, INFO]
    wanted = {"compute_left": "N", "compute_right": "V" if with_vectors else "N"}
    *values, _, vectors, info = lapack("geev", [a], results, None, **wanted)
    call.require(info.equals(0), "it failed to converge, or a matrix holds an infinity or NaN")
    return [values[0] if a.dtype.is_complex else apply(ops.COMPLEX, *values), vectors]


rule("_linalg_eigvals")(lambda call, a: _general(call, a, with_vectors=False)[0])


@rule("_linalg_svd")
def _singular(call: OpCall, a: Term, full: bool, with_vectors: bool, *_: Any) -> list[Term]:
    height, width = a.dims[-2:]
    rank = minimum(height, width)
    mode = "N" if not with_vectors else "A" if full else "S"
    columns, rows = {"N": (1, 1), "A": (height, width), "S": (rank, rank)}[mode]
    results = [like(a), (a.dtype.real, (rank,)), (a.dtype, (height, columns)), (a.dtype, (rows, width)), INFO]
    _spent, values, left, right, info = lapack("gesdd", [a], results, mode=mode)
    return _converged(call, a, [left, values, right], info)


@rule("linalg_pinv.atol_rtol_tensor")
def _pseudo_inverse(call: OpCall, a: Term, atol: Term | None, rtol: Term | None, hermitian: bool) -> Term:
    if hermitian:
        values, left = _hermitian(call, a, "L", True)
        right = adjoint(left)
    else:
        left, values, right = _singular(call, a, False, True)
    batch = a.dims[:-2]
    absolute = filled(atol or 0, batch, dtypes.F64)
    usual = absolute.like(maximum(*a.dims[-2:])) * float(values.limits.eps)
    relative = filled(rtol, batch, dtypes.F64) if rtol else where(absolute > 0, 0, usual)
    sizes = abs(values).to(dtypes.F64)
    least = apply(ops.MAXIMUM, absolute, relative * reduce(ops.MAXIMUM, sizes, [len(batch)]))
    inverses = where(sizes > for_each_matrix(least, sizes.dims), 1 / values, 0).repeated(-2, a.dims[-1])
    return product(by_parts(lambda part: part * inverses, adjoint(right)), adjoint(left))
