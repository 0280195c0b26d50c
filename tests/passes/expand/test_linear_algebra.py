import itertools

import numpy as np
import pytest
import scipy.linalg
from support.expansion import check_against_reference, expanded, module_of, ops_in, run_expanded

from hlow.hlo import build, ops
from hlow.hlo.dtypes import BF16, C128, F32, F64, S32
from hlow.hlo.shapes import ArrayShape, TupleShape
from hlow.passes.expand.tiny_lapack import MAX_ORDER

TOLERANCES = {BF16: 1e-2, F32: 1e-5, F64: 1e-12, C128: 1e-12}
CASES = [(F64, 1), (F32, 3), (F64, MAX_ORDER), (BF16, 2), (F64, MAX_ORDER + 1), (C128, 3)]


def matrices(seed, dims, dtype):
    re, im = np.random.default_rng(seed).normal(size=(2, *dims))
    return (re + 1j * im if dtype.is_complex else re).astype(dtype.numpy)


def dominant(order, dtype):
    """Either triangle is that of a positive definite matrix, but not of the same one."""
    diagonal = np.eye(order, dtype=bool)
    return np.where(diagonal, 3.0 * order, matrices(0, (2, order, order), dtype)).astype(dtype.numpy)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize(("dtype", "order"), CASES, ids=str)
def test_cholesky(dtype, order, lower):
    def body(a):
        return build.make(ops.CHOLESKY, a, lower=lower)

    a = dominant(order, dtype)
    check_against_reference(body, a, tolerance=TOLERANCES[dtype])
    tiny = order <= MAX_ORDER and not dtype.is_complex
    assert (ops.CUSTOM_CALL in ops_in(expanded(module_of(body, a)))) != tiny
    a[1, -1, -1] = -1
    good, bad = run_expanded(body, a)
    assert np.isfinite(good).all() and np.isnan(bad).all()


@pytest.mark.parametrize(("dtype", "order"), CASES, ids=str)
def test_triangular_solve(dtype, order):
    flags, transposes = [False, True], ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]
    for left, lower, unit, transpose in itertools.product(flags, flags, flags, transposes):
        attrs = {"left_side": left, "lower": lower, "unit_diagonal": unit, "transpose_a": transpose}
        b = matrices(1, (2, order, 5) if left else (2, 5, order), dtype)
        check_against_reference(
            lambda a, b, attrs=attrs: build.make(ops.TRIANGULAR_SOLVE, a, b, **attrs),
            dominant(order, dtype),
            b,
            tolerance=TOLERANCES[dtype],
        )


def lapack(routine, a, *extra_dims, config=""):
    shape = TupleShape((ArrayShape(F64, a.shape), *(ArrayShape(S32, dims) for dims in extra_dims)))

    def body(a):
        return build.make(
            ops.CUSTOM_CALL, a, shape=shape, target=f"lapack_d{routine}_ffi", backend_config=config
        )

    assert ops.CUSTOM_CALL not in ops_in(expanded(module_of(body, a)))
    return run_expanded(body, a)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 2), (3, 3), (4, 4), (4, 2), (2, 4)])
def test_tiny_getrf_pivots_as_lapack_does(rows, columns):
    a = matrices(2, (20, rows, columns), F64)
    a[0], a[1, :, 0], a[2, :, -1], a[3, :, 0] = 0, 0, 0, (-1) ** np.arange(rows)
    got = lapack("getrf", a, (20, min(rows, columns)), (20,))
    for matrix, factors, pivots, info in zip(a, *got):
        want_factors, want_pivots, want_info = scipy.linalg.lapack.dgetrf(matrix)
        np.testing.assert_allclose(factors, want_factors, atol=1e-12)
        assert (pivots.tolist(), info) == ((want_pivots + 1).tolist(), want_info)


@pytest.mark.parametrize("uplo", "LU")
def test_tiny_potrf_keeps_the_other_triangle_and_names_the_failed_minor(uplo):
    a = dominant(3, F64)
    a[1, 1, 1] = 0
    factors, info = lapack("potrf", a, (2,), config=f"{{uplo = {ord(uplo)} : ui8}}")
    np.testing.assert_allclose(
        factors[0], scipy.linalg.lapack.dpotrf(a[0], lower=uplo == "L", clean=False)[0]
    )
    assert info.tolist() == [0, 2]
