"""Cholesky, LU and QR, and the solutions, inverses and determinants that come from them."""

from __future__ import annotations

from typing import Any

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.formulas.expression import Term, apply, iota, where
from hlow.hlo.formulas.lapack_calls import row_origins
from hlow.hlo.sizes import minimum
from hlow.readers.aten.arrays import expand, literal, reduce
from hlow.readers.aten.indexing import gather_along
from hlow.readers.aten.matrices import (
    INFO,
    adjoint,
    batched,
    diagonal,
    eye,
    lapack,
    like,
    substituted,
    transposed,
    triangle,
    with_unit_diagonal,
)
from hlow.readers.aten.pointwise import sign
from hlow.readers.aten.symbols import memory_order
from hlow.readers.aten.table import OpCall, rule

NOT_POSITIVE_DEFINITE, SINGULAR = "a matrix is not positive-definite", "a matrix is singular"


def _steps(a: Term) -> int:
    return minimum(*a.dims[-2:])


def _over_rows(op: Any, x: Term) -> Term:
    return reduce(op, x, [len(x.dims) - 1])


@rule("linalg_solve_triangular")
def _solve_triangular(call: OpCall, a: Term, b: Term, upper: bool, left: bool, unit: bool) -> Term:
    return substituted(a, expand(b, call.dims), upper, left, unit)


@rule("triangular_solve")
def _solve_and_copy(call: OpCall, b: Term, a: Term, upper: bool, transpose: bool, unit: bool) -> list[Term]:
    form = "TRANSPOSE" if transpose else "NO_TRANSPOSE"
    return [substituted(a, expand(b, call.dims), upper, unit=unit, form=form), batched(a, call.dims[:-2])]


@rule("linalg_cholesky_ex")
def _cholesky(call: OpCall, a: Term, upper: bool, check_errors: bool) -> list[Term]:
    factor, info = lapack("potrf", [a], [like(a), INFO], uplo="U" if upper else "L")
    # Some LAPACKs go on past a NaN, where torch's stops.
    roots, order = diagonal(factor), a.dims[-1]
    bad_steps = where(roots.differs(roots), iota(roots.dims, -1, dtypes.S32), order)
    first_nan = _over_rows(ops.MINIMUM, bad_steps)
    info = where(info.equals(0) & (first_nan < order), first_nan + 1, info)
    if check_errors:
        call.require(info.equals(0), NOT_POSITIVE_DEFINITE)
    return [triangle(factor, upper), info]


rule("cholesky")(lambda call, a, upper: _cholesky(call, a, upper, True)[0])


@rule("cholesky_solve")
def _cholesky_solve(call: OpCall, b: Term, factor: Term, upper: bool) -> Term:
    first, second = ("ADJOINT", "NO_TRANSPOSE") if upper else ("NO_TRANSPOSE", "ADJOINT")
    return substituted(
        factor, substituted(factor, expand(b, call.dims), upper, form=first), upper, form=second
    )


@rule("cholesky_inverse")
def _cholesky_inverse(call: OpCall, factor: Term, upper: bool) -> Term:
    call.require(diagonal(factor).differs(0), SINGULAR)
    return _cholesky_solve(call, eye(factor.dims, factor.dtype), factor, upper)


@rule("linalg_lu_factor_ex")
def _lu(call: OpCall, a: Term, pivot: bool = True, check_errors: bool = False) -> list[Term]:
    if not pivot:
        raise HlowError("LU without pivoting is not implemented on the CPU")
    factors, pivots, info = lapack("getrf", [a], [like(a), (dtypes.S32, (_steps(a),)), INFO])
    if check_errors:
        call.require(info.equals(0), SINGULAR)
    return [factors, pivots, info]


def _check_pivots(call: OpCall, pivots: Term, height: int) -> None:
    call.require((pivots >= 1) & (pivots <= height), "a pivot must lie between 1 and the number of rows")


def _unpacked(factors: Term, pivots: Term) -> list[Term]:
    height, steps = factors.dims[-2], _steps(factors)
    origins = Term(row_origins((pivots - 1).node, height)).repeated(-2, height)
    return [
        origins.equals(iota(origins.dims, -2, dtypes.S32)),
        with_unit_diagonal(triangle(factors.sliced(-1, 0, steps), upper=False)),
        triangle(factors.sliced(-2, 0, steps), upper=True),
    ]


@rule("lu_unpack")
def _unpack(call: OpCall, factors: Term, pivots: Term, with_data: bool, with_pivots: bool) -> list[Term]:
    if with_pivots:
        _check_pivots(call, pivots, factors.dims[-2])
    return _unpacked(factors, pivots)


rule("linalg_lu")(lambda call, a, pivot: _unpacked(*_lu(call, a, pivot)[:2]))


def _solved(factors: Term, pivots: Term, b: Term, left: bool = True, of_adjoint: bool = False) -> Term:
    """`b` has the whole batch."""
    if 0 in b.dims:
        return b
    if not left:
        return adjoint(_solved(factors, pivots, adjoint(b), of_adjoint=not of_adjoint))
    rows = Term(row_origins((pivots - 1).node, b.dims[-2], inverse=of_adjoint))
    rows, axis = expand(rows.repeated(-1, 1), b.dims), len(b.dims) - 2
    if of_adjoint:
        half = substituted(factors, b, upper=True, form="ADJOINT")
        return gather_along(substituted(factors, half, upper=False, unit=True, form="ADJOINT"), axis, rows)
    half = substituted(factors, gather_along(b, axis, rows), upper=False, unit=True)
    return substituted(factors, half, upper=True)


@rule("linalg_lu_solve")
def _lu_solve(call: OpCall, factors: Term, pivots: Term, b: Term, left: bool, of_adjoint: bool) -> Term:
    _check_pivots(call, pivots, factors.dims[-2])
    return _solved(factors, pivots, expand(b, call.dims), left, of_adjoint)


@rule("_linalg_solve_ex")
def _solve(call: OpCall, a: Term, b: Term, left: bool, check_errors: bool) -> list[Term]:
    factors, pivots, info = _lu(call, a, check_errors=check_errors)
    is_vector = len(b.dims) == 1 or b.dims == a.dims[:-1]
    b = expand(b, call.dims)
    return [_solved(factors, pivots, b.repeated(-1, 1) if is_vector else b, left), factors, pivots, info]


@rule("linalg_inv_ex")
def _inverse(call: OpCall, a: Term, check_errors: bool) -> list[Term]:
    factors, pivots, info = _lu(call, a, check_errors=check_errors)
    return [_solved(factors, pivots, eye(a.dims, a.dtype)), info]


def _for_determinant(call: OpCall, a: Term) -> tuple[Term, Term, Term]:
    """The sign of the permutation, the factors and the pivots."""
    # torch factors the transpose where that saves it a copy, and its gradients count on that.
    is_contiguous = memory_order(a.dims, call.strides()) == tuple(range(len(a.dims)))
    is_transposed = is_contiguous and not a.dtype.is_complex
    factors, pivots, _ = _lu(call, transposed(a) if is_transposed else a)
    is_odd = _over_rows(ops.XOR, pivots.differs(iota(pivots.dims, -1, dtypes.S32) + 1))
    return (1 - 2 * is_odd.to(dtypes.S32)).to(a.dtype), factors, pivots


@rule("_linalg_det")
def _determinant(call: OpCall, a: Term) -> list[Term]:
    parity, factors, pivots = _for_determinant(call, a)
    return [parity * _over_rows(ops.MULTIPLY, diagonal(factors)), factors, pivots]


@rule("_linalg_slogdet")
def _log_determinant(call: OpCall, a: Term) -> list[Term]:
    parity, factors, pivots = _for_determinant(call, a)
    terms = diagonal(factors)
    direction = parity * _over_rows(ops.MULTIPLY, sign(terms))
    return [direction, _over_rows(ops.ADD, apply(ops.LOG, abs(terms))), factors, pivots]


@rule("geqrf")
def _reflectors(call: OpCall, a: Term) -> list[Term]:
    return lapack("geqrf", [a], [like(a), (a.dtype, (_steps(a),))])


@rule("linalg_householder_product")
def _householder_product(call: OpCall, reflectors: Term, scales: Term) -> Term:
    if scales.dims[-1] == 0:
        return eye(reflectors.dims, reflectors.dtype)
    return lapack("orgqr", [reflectors, scales], [like(reflectors)])[0]


@rule("linalg_qr")
def _qr(call: OpCall, a: Term, mode: str) -> list[Term]:
    packed, scales = _reflectors(call, a)
    width = a.dims[-2] if mode == "complete" else _steps(a)
    edges = [*[Padding()] * (len(a.dims) - 1), Padding(0, width - a.dims[-1])]
    reflectors = Term(build.pad(packed.node, literal(0, a.dtype).node, edges))
    return [_householder_product(call, reflectors, scales), triangle(packed.sliced(-2, 0, width), upper=True)]


@rule("ormqr")
def _times_q(call: OpCall, reflectors: Term, scales: Term, c: Term, left: bool, transpose: bool) -> Term:
    if scales.dims[-1] == 0:
        return c
    return lapack("ormqr", [reflectors, scales, c], [like(c)], -1, left=left, transpose=transpose)[0]
